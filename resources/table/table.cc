#include "resources/table/table.h"

#include <utility>

#include "resources/table/quantization.h"
#include "resources/table/rows/tiered_row_store.h"
#include "resources/table/table_effect.h"

namespace tensoryard {
namespace {

// Reserves `bytes` for rows that will stay in the table. The request's own tensors,
// `passing_bytes`, are charged now but will soon be freed. So if the rows fit the limit without
// them, the reservation may use that much spare room, up to half of it. Reserving 0 bytes never
// fails.
absl::StatusOr<Reservation> ReserveBeyond(Allocator allocator, int64_t passing_bytes,
                                          int64_t bytes) {
  const MemoryBudget& budget = *allocator.budget;
  if (bytes == 0) return Reservation();
  if (budget.spare() > 0 && budget.used() - passing_bytes + bytes <= budget.limit()) {
    const double share = static_cast<double>(passing_bytes) / static_cast<double>(budget.spare());
    allocator.share_of_spare = std::min(share, 0.5);
  }
  return allocator.Reserve(bytes);
}

TableSpec WithFixedSettings(TableSpec spec) {
  spec.settings = spec.settings.Fixed();
  return spec;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Table>> Table::Create(Handle handle, const TableSpec& spec,
                                                     MemoryBudget& budget, bool is_draft) {
  const std::string name = handle.ToString();
  return Annotate(Make(std::move(handle), spec, {&budget}, is_draft), name);
}

absl::StatusOr<std::shared_ptr<Table>> Table::Make(Handle handle, const TableSpec& spec,
                                                   const Allocator& allocator, bool is_draft) {
  TY_RETURN_IF_ERROR(spec.Check());
  TY_RETURN_IF_ERROR(CheckHasTier(spec.settings, *allocator.budget));
  TY_RETURN_IF_ERROR(allocator.Reserve(sizeof(MemoryRowStore)).status());
  const bool filled = is_draft || spec.type != TableSpec::Type::kStatic;
  return std::shared_ptr<Table>(new Table(std::move(handle), spec, *allocator.budget, filled));
}

Table::Table(Handle handle, const TableSpec& spec, MemoryBudget& budget, bool filled)
    : Resource(std::move(handle)),
      spec_(WithFixedSettings(spec)),
      stored_spec_(spec_.Stored()),
      key_format_(spec_.key_dtype, spec_.key_width()),
      began_filled_(filled),
      budget_(budget),
      store_(std::make_shared<MemoryRowStore>(stored_spec_, &budget)),
      filled_(filled) {
  Adopt(spec.settings);
}

TableSpec Table::CurrentSpec() const {
  TableSpec spec = spec_;
  const ReaderLock lock(mu_);
  spec.settings = settings_;
  return spec;
}

int64_t Table::size() const {
  const ReaderLock lock(mu_);
  return store_->size();
}

int64_t Table::Cost(const Tensor& keys) const {
  return std::max(keys.HeldBytes(),
                  SaturatingProduct(keys.size(), spec_.row_bytes() + RowStore::kProbeBytes));
}

bool Table::MayRunAhead() const {
  const ReaderLock lock(mu_);
  return !settings_.tracks_use() && sightings_ == nullptr;
}

ResourceInfo Table::Describe() const {
  ResourceInfo info = {.spec = CurrentSpec().ToAttrs()};
  const ReaderLock lock(mu_);
  info.size = store_->size();
  info.bytes = store_->bytes();
  if (sightings_) info.bytes += sightings_->bytes();
  if (const int64_t width = spec_.optimizer_slot_width(); width > 0)
    info.state["optimizer_slot_width"] = width;
  info.state["hits"] = counters_.hits.load();
  info.state["misses"] = counters_.misses.load();
  if (settings_.is_capped()) info.state["evicted"] = counters_.evicted.load();
  if (settings_.max_bytes > 0) info.state["capped_bytes"] = store_->load().bytes;
  if (is_tiered_) {
    const auto& tiered = static_cast<const TieredRowStore&>(*store_);
    info.state["disk_bytes"] = tiered.disk_bytes();
    info.state["disk_reads"] = tiered.disk_reads();
  }
  if (sweep_) info.state["expired"] = counters_.expired.load();
  for (const auto& [name, value] : settings_.original) info.state["original_" + name] = value;
  return info;
}

absl::StatusOr<Shape> Table::CheckArguments(const Tensor& keys, const Tensor* values) const {
  TY_ASSIGN_OR_RETURN(Shape batch, Named(values == nullptr ? spec_.BatchShape(keys)
                                                           : spec_.BatchShape(keys, *values)));
  const int64_t count = spec_.reserved_keys.empty() ? 0 : NumElements(batch);
  for (int64_t i = 0; i < count; ++i) {
    if (spec_.IsReserved(keys, i)) {
      return Reject("key %s is reserved as the empty_key or deleted_key", spec_.KeyString(keys, i));
    }
  }
  return batch;
}

absl::StatusOr<Table::Rows> Table::ToStored(Rows rows, const Allocator& allocator) const {
  if (!spec_.is_quantized()) return rows;
  TY_ASSIGN_OR_RETURN(rows.values,
                      Named(Quantize(spec_, rows.keys, rows.values, allocator.ForTemporaries())));
  return rows;
}

absl::StatusOr<Table::Rows> Table::CheckRows(Rows rows, const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(rows.keys));
  TY_RETURN_IF_ERROR(Named(stored_spec_.BatchShape(rows.keys, rows.values).status()));
  if (!rows.optimizer_slots) return rows;
  const Tensor given = *rows.optimizer_slots;
  const int64_t width = spec_.optimizer_slot_width();
  if (width == 0) return Reject("its rows have no slots, got %s", given.spec());
  const Shape shape = Concat(batch, {width});
  const bool lacks_count = spec_.counts_steps() && given.shape() == Concat(batch, {width - 1});
  if (given.dtype() != DType::kFloat32 || (given.shape() != shape && !lacks_count)) {
    return Reject("slots must be %s for keys %s, got %s", SpecString(DType::kFloat32, shape),
                  rows.keys.spec(), given.spec());
  }
  if (!lacks_count) return rows;
  TY_ASSIGN_OR_RETURN(rows.optimizer_slots,
                      Named(Tensor::Zeros(DType::kFloat32, shape, allocator)));
  for (int64_t i = 0; i < NumElements(batch); ++i) {
    std::copy_n(given.values<float>().data() + i * (width - 1), width - 1,
                rows.optimizer_slots->mutable_values<float>().data() + i * width);
  }
  return rows;
}

absl::Status Table::CheckMutable() const {
  if (!is_static()) return absl::OkStatus();
  return Fail(absl::StatusCode::kUnimplemented,
              "a static table has no inserts or removals; create a mutable one");
}

absl::Status Table::CheckFilled(absl::StatusCode code) const {
  return filled_ ? absl::OkStatus() : Fail(code, "this static table has not been initialized");
}

absl::StatusOr<int64_t> Table::CheckNoConflict(const RowStore& store, const Rows& rows) const {
  // The fetch needs little memory, and briefly. It must not fail an import whose rows fit.
  const Allocator allocator = {.budget = &budget_, .overdraw = true};
  TY_ASSIGN_OR_RETURN(const RowStore::Fetched stored,
                      Named(store.Fetch(rows.keys, /*counts_as_use=*/false, allocator)));
  const int64_t width = spec_.value_width();
  const int64_t row_bytes = spec_.row_bytes();
  for (size_t i = 0; i < stored.rows.size(); ++i) {
    const std::byte* values = stored.rows[i].values;
    if (values == nullptr ||
        ElementsEqual(spec_.value_dtype, values, rows.values.data() + i * row_bytes, width))
      continue;
    return Fail(absl::StatusCode::kFailedPrecondition,
                "a static table takes one value for each key, but key %s has two",
                spec_.KeyString(rows.keys, i));
  }
  return stored.absent_count;
}

absl::Status Table::CheckRefill(const RowStore& store) const {
  if (!is_static() || !filled_) return absl::OkStatus();
  const Allocator for_page = {.budget = &budget_, .overdraw = true};
  for (const RowStore::PageReader read = store.ReadAll(); store.size() == store_->size();) {
    TY_ASSIGN_OR_RETURN(const auto page, Named(read(kMaxInlineBytes, for_page)));
    if (!page) return absl::OkStatus();
    if (CheckNoConflict(*store_, page->rows).value_or(1) > 0) break;
  }
  return Fail(absl::StatusCode::kFailedPrecondition,
              "this static table already holds %d rows, and the %d given are not the same",
              store_->size(), store.size());
}

absl::Status Table::CheckReplacement(const Resource& draft) const {
  const auto& other = static_cast<const Table&>(draft);
  TY_RETURN_IF_ERROR(Named(spec_.CheckSameLayout(other.spec_)));
  if (spec_.type != other.spec_.type || spec_.reserved_keys != other.spec_.reserved_keys ||
      spec_.settings != other.spec_.settings || spec_.is_sharded() != other.spec_.is_sharded()) {
    return Fail(absl::StatusCode::kAborted,
                "it was created with another type or other settings during the import");
  }
  const ReaderLock lock(mu_);
  const ReaderLock other_lock(other.mu_);
  return CheckRefill(*other.store_);
}

absl::Status Table::CheckImport(const Resource& draft) const {
  TY_RETURN_IF_ERROR(CheckReplacement(draft));
  if (CurrentSpec().settings == static_cast<const Table&>(draft).CurrentSpec().settings)
    return absl::OkStatus();
  return Fail(absl::StatusCode::kAborted,
              "it was altered, or created with other settings, during the import");
}

absl::Status Table::PlanOverwrite(Rows rows, RowStore::Hints hints, WritePlan& plan) {
  TY_RETURN_IF_ERROR(Named(store_->Pin(rows.keys, /*adds=*/false, plan.allocator(), hints)));
  auto effect = std::make_unique<TableEffect>(TableEffect::kUpsert, std::move(rows));
  effect->hints = std::move(hints);
  if (settings_.tracks_use()) PlanTick(plan);
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

void Table::PlanReplace(const Rows& rows, std::unique_ptr<RowStore> store, WritePlan& plan) {
  if (CurrentSpec().settings.tracks_use()) PlanTick(plan);
  plan.Add(shared_from_this(),
           std::make_unique<TableEffect>(TableEffect::kReplace, rows, std::move(store)));
}

absl::Status Table::PlanErase(Tensor keys, Counter counter, WritePlan& plan) {
  auto effect = std::make_unique<TableEffect>(TableEffect::kErase, Rows{std::move(keys)});
  TY_RETURN_IF_ERROR(
      Named(store_->Pin(effect->rows.keys, /*adds=*/false, plan.allocator(), effect->hints)));
  effect->counter = counter;
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

absl::Status Table::PlanStore(Rows rows, const Tensor* used_keys, WritePlan& plan,
                              RowStore::Hints hints) {
  Tensor evicted;
  if (settings_.is_capped() && rows.keys.size() > 0) {
    if (!plan.pending(*this).empty() && !plan.is_transaction()) return plan.Postpone();
    TY_ASSIGN_OR_RETURN(evicted, MakeRoom(rows, used_keys, plan));
  }
  return PlanUpsert(std::move(rows), std::move(evicted), plan, std::move(hints));
}

absl::Status Table::PlanUpsert(Rows rows, Tensor evicted, WritePlan& plan, RowStore::Hints hints) {
  const int64_t count = key_format_.Count(rows.keys);
  if (count == 0) return absl::OkStatus();
  // Ignoring pending effects is safe: a group adds far fewer rows than 2^32 - kMaxRows.
  if (!is_tiered_ && store_->size() + count > RowStore::kMaxRows) {
    return Fail(absl::StatusCode::kResourceExhausted, "a table holds at most %d rows",
                RowStore::kMaxRows);
  }
  // Replay must go on even if the disk takes no rows.
  const bool adds = !plan.allocator().overdraw;
  TY_RETURN_IF_ERROR(Named(store_->Pin(rows.keys, adds, plan.allocator(), hints)));
  absl::StatusOr<Reservation> room = plan.allocator().Reserve(store_->GrowthBound(rows));
  if (!room.ok() && !plan.pending(*this).empty() && !plan.is_transaction()) return plan.Postpone();
  if (!room.ok() && plan.pending(*this).empty()) {
    room = ReserveBeyond(plan.allocator(), rows.keys.HeldBytes() + rows.values.HeldBytes(),
                         store_->Growth(rows, key_format_.Count(evicted)));
  }
  auto effect = std::make_unique<TableEffect>(TableEffect::kUpsert, std::move(rows));
  TY_ASSIGN_OR_RETURN(effect->room, Named(std::move(room)));
  effect->hints = std::move(hints);
  if (evicted.size() > 0)
    TY_RETURN_IF_ERROR(PlanErase(std::move(evicted), &Counters::evicted, plan));
  if (settings_.tracks_use()) PlanTick(plan);
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

absl::StatusOr<Write> Table::Insert(const Tensor& keys, const Tensor& values) {
  TY_RETURN_IF_ERROR(CheckMutable());
  TY_RETURN_IF_ERROR(CheckArguments(keys, &values).status());
  return MakeWrite(std::max(Cost(keys), values.HeldBytes()),
                   [this, given = Rows{keys, values}](WritePlan& plan) {
                     TY_ASSIGN_OR_RETURN(const Rows rows, ToStored(given, plan.allocator()));
                     const ReaderLock lock(mu_);
                     return PlanStore(rows, &rows.keys, plan);
                   });
}

absl::StatusOr<Write> Table::ImportPage(const Tensor& keys, const Tensor& values,
                                        const std::optional<Tensor>& optimizer_slots,
                                        const std::optional<Tensor>& usage) {
  TY_RETURN_IF_ERROR(CheckArguments(keys, &values).status());
  const Rows given = {keys, values, optimizer_slots};
  return MakeWrite(std::max(Cost(keys), values.HeldBytes()), [this, given, usage](WritePlan& plan) {
    TY_ASSIGN_OR_RETURN(Rows rows, ToStored(given, plan.allocator()));
    TY_ASSIGN_OR_RETURN(rows, CheckRows(std::move(rows), plan.allocator()));
    if (is_static()) {
      if (!plan.pending(*this).empty()) return plan.Postpone();
      TY_RETURN_IF_ERROR(BuildStore(rows, plan).status());  // Finds conflicts within the page.
    }
    const ReaderLock lock(mu_);
    if (is_static()) TY_RETURN_IF_ERROR(CheckNoConflict(*store_, rows).status());
    TY_RETURN_IF_ERROR(PlanStore(rows, nullptr, plan));
    if (!usage || !settings_.tracks_use()) return absl::OkStatus();
    return PlanStoredUsage(TableEffect::Encode(TableUsage{rows.keys, *usage}), plan);
  });
}

absl::StatusOr<Write> Table::Remove(const Tensor& keys) {
  TY_RETURN_IF_ERROR(CheckMutable());
  TY_RETURN_IF_ERROR(CheckArguments(keys).status());
  return MakeWrite(Cost(keys), [this, keys](WritePlan& plan) {
    const ReaderLock lock(mu_);
    return PlanErase(keys, nullptr, plan);
  });
}

absl::StatusOr<std::unique_ptr<RowStore>> Table::BuildStore(const Rows& rows,
                                                            WritePlan& plan) const {
  std::unique_ptr<RowStore> store = std::make_unique<MemoryRowStore>(stored_spec_, &budget_);
  store->TrackUsage(CurrentSpec().settings, clock_);
  {
    TY_ASSIGN_OR_RETURN(const Reservation room,
                        Named(plan.allocator().Reserve(store->GrowthBound(rows))));
    store->Upsert(rows, {});
  }
  if (is_static()) TY_RETURN_IF_ERROR(CheckNoConflict(*store, rows).status());
  return store;
}

absl::StatusOr<Write> Table::Import(const Tensor& keys, const Tensor& values) {
  TY_RETURN_IF_ERROR(CheckArguments(keys, &values).status());
  const int64_t cost = std::max({Cost(keys), values.HeldBytes(), Describe().bytes});
  return MakeWrite(cost, [this, given = Rows{keys, values}](WritePlan& plan) {
    if (is_static() && !plan.pending(*this).empty()) return plan.Postpone();
    TY_ASSIGN_OR_RETURN(const Rows rows, ToStored(given, plan.allocator()));
    TY_ASSIGN_OR_RETURN(std::unique_ptr<RowStore> store, BuildStore(rows, plan));
    {
      const ReaderLock lock(mu_);
      TY_RETURN_IF_ERROR(Named(CheckImportFits(settings_, store->load())));
      TY_RETURN_IF_ERROR(CheckRefill(*store));
      if (is_static() && filled_) return absl::OkStatus();
    }
    PlanReplace(rows, std::move(store), plan);
    return absl::OkStatus();
  });
}

std::optional<Resource::KeyChange> Table::KeysOf(const Effect& any) const {
  const auto& effect = static_cast<const TableEffect&>(any);
  if (effect.type == TableEffect::kReplace) return std::nullopt;
  const Tensor& keys = effect.rows.keys;
  if (keys.size() == 0) return KeyChange{keys};
  return KeyChange{*keys.Reshape(Concat({key_format_.Count(keys)}, spec_.key_shape)),
                   effect.type == TableEffect::kErase};
}

bool Table::Compact() {
  if (!mu_.try_lock_briefly()) return false;
  const bool goes_on = store_->Compact();
  needs_compaction_ = store_->needs_compaction();
  mu_.unlock();
  return goes_on;
}

void Table::Apply(Effect& applied) {
  auto& effect = static_cast<TableEffect&>(applied);
  switch (effect.type) {
    case TableEffect::kUpsert:
      store_->Upsert(effect.rows, effect.hints);
      break;
    case TableEffect::kErase:
      if (effect.counter != nullptr) Count(effect.counter, key_format_.Count(effect.rows.keys));
      store_->Erase(effect.rows.keys);
      break;
    case TableEffect::kReplace:
      store_.swap(effect.store);
      store_->TrackUsage(settings_, clock_);  // They may have changed since the store was built.
      Tier(settings_.memory_bytes);
      filled_ = true;
      break;
    case TableEffect::kSettings:
      is_trimming_ |= effect.settings->max_rows != settings_.max_rows ||
                      effect.settings->max_bytes != settings_.max_bytes ||
                      effect.settings->cap_scope != settings_.cap_scope ||
                      effect.settings->expiry != settings_.expiry;
      Adopt(*effect.settings);
      break;
    case TableEffect::kUsage:
      journaled_time_ = std::max(journaled_time_, effect.usage->time);
      if (effect.is_own_usage) break;
      clock_.CatchUp(effect.usage->time);
      store_->SetUsage(*effect.usage);
  }
  if (sweep_ && store_->size() > 0) usage_saver_.ExpectTick(sweep_->precision());
  needs_compaction_ = store_->needs_compaction();
}

}  // namespace tensoryard
