#include "resources/table/table.h"

#include <utility>

#include "resources/table/rows/memory_row_store.h"
#include "resources/table/table_effect.h"
#include "tensor/strided.h"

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

}  // namespace

absl::StatusOr<std::shared_ptr<Table>> Table::Create(Handle handle, TableSpec spec,
                                                     MemoryBudget& budget, bool is_draft) {
  const std::string name = handle.ToString();
  return Annotate(Make(std::move(handle), std::move(spec), {&budget}, is_draft), name);
}

absl::StatusOr<std::shared_ptr<Table>> Table::Make(Handle handle, TableSpec spec,
                                                   const Allocator& allocator, bool is_draft) {
  TY_RETURN_IF_ERROR(spec.Check());
  TY_RETURN_IF_ERROR(allocator.Reserve(sizeof(MemoryRowStore)).status());
  const bool filled = is_draft || spec.type != TableSpec::Type::kStatic;
  return std::shared_ptr<Table>(
      new Table(std::move(handle), std::move(spec), *allocator.budget, filled));
}

Table::Table(Handle handle, TableSpec spec, MemoryBudget& budget, bool filled)
    : Resource(std::move(handle)),
      spec_(std::move(spec)),
      key_format_(spec_.key_dtype, spec_.key_width()),
      began_filled_(filled),
      budget_(budget),
      store_(std::make_unique<MemoryRowStore>(spec_, &budget)),
      filled_(filled) {
  if (spec_.settings.time_to_live > 0) sweep_.emplace(spec_.settings.time_to_live);
  if (spec_.settings.admit_after > 1) sightings_ = std::make_unique<Sightings>(budget);
}

int64_t Table::size() const {
  const ReaderLock lock(mu_);
  return store_->size();
}

int64_t Table::Cost(const Tensor& keys) const {
  constexpr int64_t kProbeBytes = 128;  // Two cache lines.
  return std::max(keys.HeldBytes(),
                  SaturatingProduct(keys.size(), spec_.row_bytes() + kProbeBytes));
}

ResourceInfo Table::Describe() const {
  const ReaderLock lock(mu_);
  ResourceInfo info = {.spec = spec_.ToAttrs(), .size = store_->size(), .bytes = store_->bytes()};
  if (sightings_) info.bytes += sightings_->bytes();
  if (const int64_t width = spec_.optimizer_slot_width(); width > 0)
    info.state["optimizer_slot_width"] = width;
  if (spec_.settings.is_capped()) info.state["evicted"] = evicted_;
  if (sweep_) info.state["expired"] = expired_;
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

absl::Status Table::CheckRows(const Rows& rows) const {
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(rows.keys, &rows.values));
  if (!rows.optimizer_slots) return absl::OkStatus();
  const Tensor& given = *rows.optimizer_slots;
  const int64_t width = spec_.optimizer_slot_width();
  if (width == 0) return Reject("its rows have no slots, got %s", given.spec());
  const Shape shape = Concat(batch, {width});
  if (given.dtype() == DType::kFloat32 && given.shape() == shape) return absl::OkStatus();
  return Reject("slots must be %s for keys %s, got %s", SpecString(DType::kFloat32, shape),
                rows.keys.spec(), given.spec());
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
    TY_ASSIGN_OR_RETURN(const std::optional<Rows> page, Named(read(kMaxInlineBytes, for_page)));
    if (!page) return absl::OkStatus();
    if (CheckNoConflict(*store_, *page).value_or(1) > 0) break;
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

absl::StatusOr<Tensor> Table::Find(const Tensor& keys, const Tensor& default_value,
                                   const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(keys));
  const Shape shape = Concat(batch, spec_.value_shape);
  const bool one_row = default_value.shape() == spec_.value_shape;
  const bool each_key = !one_row && default_value.shape() == shape;
  if (default_value.dtype() != spec_.value_dtype ||
      !(one_row || each_key || default_value.rank() == 0)) {
    return Reject("the default must be a scalar, %s or %s, got %s",
                  SpecString(spec_.value_dtype, spec_.value_shape),
                  SpecString(spec_.value_dtype, shape), default_value.spec());
  }
  TY_ASSIGN_OR_RETURN(Tensor values, Named(Tensor::Allocate(spec_.value_dtype, shape, allocator)));
  Tensor defaults = default_value;
  if (!one_row && !each_key && NumElements(batch) > 0) {
    TY_ASSIGN_OR_RETURN(defaults, Named(Broadcast(default_value, spec_.value_shape, allocator)));
  }
  const ReaderLock lock(mu_);
  TY_RETURN_IF_ERROR(CheckFilled(absl::StatusCode::kFailedPrecondition));
  TY_RETURN_IF_ERROR(
      Named(store_->Find(keys, defaults.data(), each_key ? spec_.row_bytes() : 0, values)));
  return Named(std::move(values).OwnText(allocator));
}

absl::StatusOr<Tensor> Table::Contains(const Tensor& keys, const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(keys));
  TY_ASSIGN_OR_RETURN(Tensor found, Named(Tensor::Allocate(DType::kBool, batch, allocator)));
  const ReaderLock lock(mu_);
  TY_RETURN_IF_ERROR(CheckFilled(absl::StatusCode::kFailedPrecondition));
  TY_RETURN_IF_ERROR(Named(store_->Contains(keys, found)));
  return found;
}

absl::StatusOr<std::pair<Table::Rows, int64_t>> Table::Peek(const Tensor& keys, int64_t max_bytes,
                                                            const Allocator& allocator) const {
  constexpr int64_t kBytesPerKey = 2 * sizeof(std::byte*);  // For the two vectors below.
  const int64_t row_bytes = spec_.row_bytes();
  const int64_t most = std::min(keys.shape()[0], max_bytes / (row_bytes + 2 * kBytesPerKey) + 1);
  TY_ASSIGN_OR_RETURN(const Reservation memory, Named(allocator.Reserve(most * kBytesPerKey)));
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(const RowStore::Fetched fetched,
                      Named(store_->Fetch(keys.Rows(0, most), /*counts_as_use=*/false, allocator)));
  std::vector<const std::byte*> found_keys;
  std::vector<const std::byte*> found_rows;
  int64_t taken = 0;
  for (; taken < most; ++taken) {
    const std::byte* key = key_format_.At(keys, taken);
    const std::byte* row = fetched.rows[taken].values;
    if (row == nullptr) continue;
    max_bytes -= key_format_.BytesOf(key) + row_bytes +
                 TextBytes(spec_.value_dtype, row, spec_.value_width());
    if (max_bytes < 0 && taken > 0) break;
    found_keys.push_back(key);
    found_rows.push_back(row);
  }
  Rows rows;
  TY_ASSIGN_OR_RETURN(rows.keys,
                      Named(Collect(spec_.key_dtype, spec_.key_shape, found_keys, allocator)));
  TY_ASSIGN_OR_RETURN(rows.values,
                      Named(Collect(spec_.value_dtype, spec_.value_shape, found_rows, allocator)));
  return std::pair(std::move(rows), taken);
}

absl::StatusOr<Table::Page> Table::Scan(Cursor cursor, int64_t max_bytes,
                                        const Allocator& allocator,
                                        bool with_optimizer_slots) const {
  const ReaderLock lock(mu_);
  TY_RETURN_IF_ERROR(CheckFilled(absl::StatusCode::kAborted));
  return Named(store_->Scan(cursor, max_bytes, with_optimizer_slots, allocator));
}

void Table::PlanOverwrite(Rows rows, RowStore::Hints hints, WritePlan& plan) {
  auto effect = std::make_unique<TableEffect>(TableEffect::kUpsert, std::move(rows));
  effect->hints = std::move(hints);
  plan.Add(shared_from_this(), std::move(effect));
}

void Table::PlanErase(Tensor keys, int64_t Table::*counter, WritePlan& plan) {
  auto effect = std::make_unique<TableEffect>(TableEffect::kErase, Rows{std::move(keys)});
  effect->counter = counter;
  plan.Add(shared_from_this(), std::move(effect));
}

absl::Status Table::PlanStore(Rows rows, const Tensor* used_keys, WritePlan& plan) {
  Tensor evicted;
  if (spec_.settings.is_capped() && rows.keys.size() > 0) {
    if (!plan.pending(*this).empty() && !plan.is_transaction()) return plan.Postpone();
    TY_ASSIGN_OR_RETURN(evicted, MakeRoom(rows, used_keys, plan));
  }
  return PlanUpsert(std::move(rows), std::move(evicted), plan);
}

absl::Status Table::PlanUpsert(Rows rows, Tensor evicted, WritePlan& plan) {
  const int64_t count = key_format_.Count(rows.keys);
  if (count == 0) return absl::OkStatus();
  // Ignoring pending effects is safe: a group adds far fewer rows than 2^32 - kMaxRows.
  if (store_->size() + count > RowStore::kMaxRows) {
    return Fail(absl::StatusCode::kResourceExhausted, "a table holds at most %d rows",
                RowStore::kMaxRows);
  }
  absl::StatusOr<Reservation> room = plan.allocator().Reserve(store_->GrowthBound(rows));
  if (!room.ok() && !plan.pending(*this).empty() && !plan.is_transaction()) return plan.Postpone();
  if (!room.ok() && plan.pending(*this).empty()) {
    room = ReserveBeyond(plan.allocator(), rows.keys.HeldBytes() + rows.values.HeldBytes(),
                         store_->Growth(rows, key_format_.Count(evicted)));
  }
  auto effect = std::make_unique<TableEffect>(TableEffect::kUpsert, std::move(rows));
  TY_ASSIGN_OR_RETURN(effect->room, Named(std::move(room)));
  if (evicted.size() > 0) PlanErase(std::move(evicted), &Table::evicted_, plan);
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

absl::StatusOr<Write> Table::Insert(const Tensor& keys, const Tensor& values) {
  TY_RETURN_IF_ERROR(CheckMutable());
  TY_RETURN_IF_ERROR(CheckArguments(keys, &values).status());
  return MakeWrite(std::max(Cost(keys), values.HeldBytes()),
                   [this, rows = Rows{keys, values}](WritePlan& plan) {
                     const ReaderLock lock(mu_);
                     return PlanStore(rows, &rows.keys, plan);
                   });
}

absl::StatusOr<Write> Table::ImportPage(const Tensor& keys, const Tensor& values,
                                        const std::optional<Tensor>& optimizer_slots) {
  const Rows rows = {keys, values, optimizer_slots};
  TY_RETURN_IF_ERROR(CheckRows(rows));
  return MakeWrite(std::max(Cost(keys), values.HeldBytes()), [this, rows](WritePlan& plan) {
    if (is_static()) {
      if (!plan.pending(*this).empty()) return plan.Postpone();
      TY_RETURN_IF_ERROR(BuildStore(rows, plan).status());  // Finds conflicts within the page.
    }
    const ReaderLock lock(mu_);
    if (is_static()) TY_RETURN_IF_ERROR(CheckNoConflict(*store_, rows).status());
    return PlanStore(rows, nullptr, plan);
  });
}

absl::StatusOr<Write> Table::Remove(const Tensor& keys) {
  TY_RETURN_IF_ERROR(CheckMutable());
  TY_RETURN_IF_ERROR(CheckArguments(keys).status());
  return MakeWrite(Cost(keys), [this, keys](WritePlan& plan) {
    PlanErase(keys, nullptr, plan);
    return absl::OkStatus();
  });
}

absl::StatusOr<std::unique_ptr<RowStore>> Table::BuildStore(const Rows& rows,
                                                            WritePlan& plan) const {
  std::unique_ptr<RowStore> store = std::make_unique<MemoryRowStore>(spec_, &budget_);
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
  return MakeWrite(cost, [this, rows = Rows{keys, values}](WritePlan& plan) {
    if (is_static() && !plan.pending(*this).empty()) return plan.Postpone();
    TY_ASSIGN_OR_RETURN(std::unique_ptr<RowStore> store, BuildStore(rows, plan));
    TY_RETURN_IF_ERROR(CheckWithinCap(store->load(), "the import has"));
    {
      const ReaderLock lock(mu_);
      TY_RETURN_IF_ERROR(CheckRefill(*store));
      if (is_static() && filled_) return absl::OkStatus();
    }
    plan.Add(shared_from_this(),
             std::make_unique<TableEffect>(TableEffect::kReplace, rows, std::move(store)));
    return absl::OkStatus();
  });
}

std::optional<Resource::KeyChange> Table::KeysOf(const Effect& any) const {
  const auto& effect = static_cast<const TableEffect&>(any);
  if (effect.type == TableEffect::kReplace) return std::nullopt;
  const Tensor& keys = effect.rows.keys;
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
      if (effect.counter != nullptr) this->*effect.counter += key_format_.Count(effect.rows.keys);
      store_->Erase(effect.rows.keys);
      break;
    case TableEffect::kReplace:
      store_.swap(effect.store);
      filled_ = true;
  }
  needs_compaction_ = store_->needs_compaction();
}

}  // namespace tensoryard
