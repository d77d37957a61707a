#include "resources/table/table.h"

#include <utility>

#include "resources/table/table_effect.h"
#include "tensor/strided.h"

namespace tensoryard {
namespace {

// A table whose holes take more than this share of its room is compacted.
constexpr double kShareOfHoles = 1.0 / 16;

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
  TY_RETURN_IF_ERROR(Annotate(spec.Check(), handle.ToString()));
  TY_RETURN_IF_ERROR(Annotate(budget.Reserve(sizeof(RowStore)).status(), handle.ToString()));
  const bool filled = is_draft || spec.type != TableSpec::Type::kStatic;
  return std::shared_ptr<Table>(new Table(std::move(handle), std::move(spec), budget, filled));
}

Table::Table(Handle handle, TableSpec spec, MemoryBudget& budget, bool filled)
    : Resource(std::move(handle)),
      spec_(std::move(spec)),
      key_format_(spec_.key_dtype, spec_.key_width()),
      slots_(OptimizerSlotsFor(spec_.settings, spec_.value_width())),
      began_filled_(filled),
      budget_(budget),
      store_(NewStore()),
      filled_(filled) {
  if (spec_.settings.time_to_live > 0) sweep_.emplace(spec_.settings.time_to_live);
  if (spec_.settings.admit_after > 1) sightings_ = std::make_unique<Sightings>(budget);
}

std::unique_ptr<RowStore> Table::NewStore() const {
  return std::make_unique<RowStore>(spec_.key_dtype, spec_.key_width(), spec_.value_dtype,
                                    spec_.value_width(), slots_, spec_.settings.tracks_use(),
                                    &budget_, spec_.edition);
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
  if (slots_.width > 0) info.state["optimizer_slot_width"] = slots_.width;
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
  if (!rows.slots) return absl::OkStatus();
  if (slots_.width == 0) return Reject("its rows have no slots, got %s", rows.slots->spec());
  const Shape shape = Concat(batch, {slots_.width});
  if (rows.slots->dtype() == DType::kFloat32 && rows.slots->shape() == shape)
    return absl::OkStatus();
  return Reject("slots must be %s for keys %s, got %s", SpecString(DType::kFloat32, shape),
                rows.keys.spec(), rows.slots->spec());
}

absl::Status Table::CheckMutable() const {
  if (!is_static()) return absl::OkStatus();
  return Fail(absl::StatusCode::kUnimplemented,
              "a static table has no inserts or removals; create a mutable one");
}

absl::Status Table::CheckFilled(absl::StatusCode code) const {
  return filled_ ? absl::OkStatus() : Fail(code, "this static table has not been initialized");
}

absl::Status Table::CheckNoConflict(const RowStore& store, const Rows& rows) const {
  const int64_t conflict = store.FindConflict(rows.keys, rows.values);
  if (conflict < 0) return absl::OkStatus();
  return Fail(absl::StatusCode::kFailedPrecondition,
              "a static table takes one value for each key, but key %s has two",
              spec_.KeyString(rows.keys, conflict));
}

absl::Status Table::CheckRefill(const RowStore& store) const {
  if (!is_static() || !filled_ || store_->HasSameRows(store)) return absl::OkStatus();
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
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(keys, nullptr));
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
  store_->Find(keys, defaults.data(), each_key ? spec_.row_bytes() : 0, values);
  return Named(std::move(values).OwnText(allocator));
}

absl::StatusOr<Tensor> Table::Contains(const Tensor& keys, const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(keys, nullptr));
  TY_ASSIGN_OR_RETURN(Tensor found, Named(Tensor::Allocate(DType::kBool, batch, allocator)));
  const ReaderLock lock(mu_);
  TY_RETURN_IF_ERROR(CheckFilled(absl::StatusCode::kFailedPrecondition));
  store_->Contains(keys, found);
  return found;
}

absl::StatusOr<std::pair<Table::Rows, int64_t>> Table::Peek(const Tensor& keys, int64_t max_bytes,
                                                            const Allocator& allocator) const {
  constexpr int64_t kBytesPerKey = 32;  // For this function's temporary vectors.
  const int64_t most =
      std::min(keys.shape()[0], max_bytes / (spec_.row_bytes() + kBytesPerKey) + 1);
  TY_ASSIGN_OR_RETURN(const Reservation memory, Named(allocator.Reserve(most * kBytesPerKey)));
  const ReaderLock lock(mu_);
  std::vector<const std::byte*> found_keys;
  std::vector<const std::byte*> found_rows;
  int64_t taken = 0;
  for (const RowNumber row : store_->Locate(keys.Rows(0, most))) {
    if (row != KeyIndex::kNoRow) {
      max_bytes -= store_->KeyBytesOf(row) + store_->ValueBytesOf(row);
      if (max_bytes < 0 && taken > 0) break;
      found_keys.push_back(store_->KeyAt(row));
      found_rows.push_back(store_->ValuesAt(row));
    }
    ++taken;
  }
  Rows rows;
  TY_ASSIGN_OR_RETURN(rows.keys,
                      Named(Collect(spec_.key_dtype, spec_.key_shape, found_keys, allocator)));
  TY_ASSIGN_OR_RETURN(rows.values,
                      Named(Collect(spec_.value_dtype, spec_.value_shape, found_rows, allocator)));
  return std::pair(std::move(rows), taken);
}

absl::StatusOr<Table::Page> Table::Scan(Cursor cursor, int64_t max_bytes,
                                        const Allocator& allocator, bool with_slots) const {
  const ReaderLock lock(mu_);
  TY_RETURN_IF_ERROR(CheckFilled(absl::StatusCode::kAborted));
  if (cursor.row != 0 && cursor.contents != store_->id()) {
    return Fail(absl::StatusCode::kAborted,
                "an import replaced its rows, or the daemon restarted, during this export, or it "
                "paused for over %d minutes while rows were removed",
                Scans::kLongestPause.count());
  }
  if (cursor.row < 0) return Reject("the cursor does not come from a scan");
  TY_ASSIGN_OR_RETURN(Page page, ReadPage(cursor.row, max_bytes, with_slots, allocator));
  scans_.NotePage(cursor.row, page.next.row, page.last);
  return page;
}

absl::StatusOr<Table::Page> Table::ReadPage(int64_t row, int64_t max_bytes, bool with_slots,
                                            const Allocator& allocator) const {
  const RowStore::Range range = store_->NextRange(row, max_bytes, with_slots);
  const auto allocate = [&](DType dtype, Dims shape) {
    return Named(Tensor::Allocate(dtype, Concat({range.live_count}, shape), allocator));
  };
  TY_ASSIGN_OR_RETURN(Tensor keys, allocate(spec_.key_dtype, spec_.key_shape));
  TY_ASSIGN_OR_RETURN(Tensor values, allocate(spec_.value_dtype, spec_.value_shape));
  Page page{.next = {store_->id(), range.end}, .last = range.end >= store_->end_of_rows()};
  if (with_slots) {
    TY_ASSIGN_OR_RETURN(page.rows.slots, allocate(DType::kFloat32, {slots_.width}));
  }
  store_->CopyRange(range, keys, values, page.rows.slots);
  TY_ASSIGN_OR_RETURN(page.rows.keys, Named(std::move(keys).OwnText(allocator)));
  TY_ASSIGN_OR_RETURN(page.rows.values, Named(std::move(values).OwnText(allocator)));
  return page;
}

absl::Status Table::PlanStore(Rows rows, const Tensor* used_keys, WritePlan& plan) {
  std::unique_ptr<TableEffect> eviction;
  if (spec_.settings.is_capped() && rows.keys.size() > 0) {
    if (!plan.pending(*this).empty()) return plan.Postpone();
    TY_ASSIGN_OR_RETURN(eviction, MakeRoom(rows, used_keys, Passing(plan.allocator())));
  }
  return PlanUpsert(std::move(rows), std::move(eviction), plan);
}

absl::Status Table::PlanUpsert(Rows rows, std::unique_ptr<TableEffect> eviction, WritePlan& plan) {
  const int64_t count = key_format_.Count(rows.keys);
  if (count == 0) return absl::OkStatus();
  // Ignoring pending effects is safe: a group adds far fewer rows than 2^32 - kMaxRows.
  if (store_->size() + count > RowStore::kMaxRows) {
    return Fail(absl::StatusCode::kResourceExhausted, "a table holds at most %d rows",
                RowStore::kMaxRows);
  }
  absl::StatusOr<Reservation> room =
      plan.allocator().Reserve(store_->GrowthBound(rows.keys, rows.values));
  if (!room.ok()) {
    if (!plan.pending(*this).empty()) return plan.Postpone();
    const int64_t leaving = eviction ? key_format_.Count(eviction->rows.keys) : 0;
    room = ReserveBeyond(plan.allocator(), rows.keys.HeldBytes() + rows.values.HeldBytes(),
                         store_->Growth(rows.keys, rows.values, leaving));
  }
  auto effect = std::make_unique<TableEffect>(TableEffect::kUpsert, std::move(rows));
  TY_ASSIGN_OR_RETURN(effect->room, Named(std::move(room)));
  if (eviction) plan.Add(shared_from_this(), std::move(eviction));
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
                                        const std::optional<Tensor>& slots) {
  const Rows rows = {keys, values, slots};
  TY_RETURN_IF_ERROR(CheckRows(rows));
  return MakeWrite(std::max(Cost(keys), values.HeldBytes()), [this, rows](WritePlan& plan) {
    if (is_static()) {
      if (!plan.pending(*this).empty()) return plan.Postpone();
      TY_RETURN_IF_ERROR(BuildStore(rows, plan).status());  // Finds conflicts within the page.
    }
    const ReaderLock lock(mu_);
    if (is_static()) TY_RETURN_IF_ERROR(CheckNoConflict(*store_, rows));
    return PlanStore(rows, nullptr, plan);
  });
}

absl::StatusOr<Write> Table::Remove(const Tensor& keys) {
  TY_RETURN_IF_ERROR(CheckMutable());
  TY_RETURN_IF_ERROR(CheckArguments(keys, nullptr).status());
  return MakeWrite(Cost(keys), [this, keys](WritePlan& plan) {
    plan.Add(shared_from_this(), std::make_unique<TableEffect>(TableEffect::kErase, Rows{keys}));
    return absl::OkStatus();
  });
}

absl::StatusOr<std::unique_ptr<RowStore>> Table::BuildStore(const Rows& rows,
                                                            WritePlan& plan) const {
  std::unique_ptr<RowStore> store = NewStore();
  TY_ASSIGN_OR_RETURN(const Reservation room,
                      Named(plan.allocator().Reserve(store->GrowthBound(rows.keys, rows.values))));
  store->Upsert(rows.keys, rows.values, rows.slots);
  if (is_static()) TY_RETURN_IF_ERROR(CheckNoConflict(*store, rows));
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

bool Table::CloseHoles(int64_t most_rows) {
  const bool may_move = !scans_.AreUnderWay();
  const int64_t moved = store_->moved_rows();
  const bool holes_remain = store_->Compact(may_move ? most_rows : 0);
  if (store_->moved_rows() != moved) store_->ChangeId();
  return holes_remain && may_move;
}

bool Table::Compact() {
  if (!mu_.try_lock_briefly()) return false;
  const bool holes_remain =
      store_->HasHoles(0) &&
      CloseHoles(kMaxInlineBytes / (spec_.row_bytes() + spec_.slot_bytes() + 256) + 1);
  if (!holes_remain) store_->Pack(kMaxInlineBytes);
  const bool goes_on = holes_remain || store_->needs_packing();
  needs_compaction_ = goes_on || store_->HasHoles(0);
  mu_.unlock();
  return goes_on;
}

void Table::Apply(Effect& applied) {
  auto& effect = static_cast<TableEffect&>(applied);
  switch (effect.type) {
    case TableEffect::kUpsert:
      if (effect.moved_rows != store_->moved_rows()) effect.numbers.clear();
      store_->Upsert(effect.rows.keys, effect.rows.values, effect.rows.slots, effect.numbers);
      break;
    case TableEffect::kErase:
      if (effect.counter != nullptr) this->*effect.counter += key_format_.Count(effect.rows.keys);
      store_->Erase(effect.rows.keys);
      // Close holes at once only if they are over half of the store. A smaller share is likely to
      // be filled again, as after an eviction.
      if (store_->HasHoles(/*share=*/0.5)) CloseHoles(key_format_.Count(effect.rows.keys));
      if (store_->HasHoles(kShareOfHoles)) needs_compaction_ = true;
      break;
    case TableEffect::kReplace:
      store_.swap(effect.store);
      filled_ = true;
  }
  if (store_->needs_packing()) needs_compaction_ = true;
}

}  // namespace tensoryard
