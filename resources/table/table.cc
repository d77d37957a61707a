#include "resources/table/table.h"

#include <utility>

#include "resources/table/table_effect.h"
#include "tensor/strided.h"

namespace tensoryard {
namespace {

// For what stays after `passing_bytes`, which are counted now, have gone. Until then those may lie
// in half of the spare room. Reserving nothing never fails.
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
      began_filled_(filled),
      budget_(budget),
      store_(NewStore()),
      filled_(filled) {}

std::unique_ptr<RowStore> Table::NewStore() const {
  return std::make_unique<RowStore>(spec_.key_dtype, spec_.key_width(), spec_.value_dtype,
                                    spec_.value_width(), &budget_);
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
  return {.spec = spec_.ToAttrs(), .size = store_->size(), .bytes = store_->bytes()};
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
  if (spec_.type != other.spec_.type || spec_.reserved_keys != other.spec_.reserved_keys) {
    return Fail(absl::StatusCode::kAborted, "it was created as another type during the import");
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

absl::StatusOr<Table::Page> Table::Scan(Cursor cursor, int64_t max_bytes,
                                        const Allocator& allocator) const {
  const ReaderLock lock(mu_);
  TY_RETURN_IF_ERROR(CheckFilled(absl::StatusCode::kAborted));
  if (cursor.row != 0 && cursor.contents != store_->id()) {
    return Fail(absl::StatusCode::kAborted,
                "an import replaced its rows, or the daemon restarted, during this export");
  }
  if (cursor.row < 0) return Reject("the cursor does not come from a scan");
  return ReadPage(cursor.row, max_bytes, allocator);
}

absl::StatusOr<Table::Page> Table::ReadPage(int64_t row, int64_t max_bytes,
                                            const Allocator& allocator) const {
  const RowStore::Range range = store_->NextRange(row, max_bytes);
  const auto allocate = [&](DType dtype, Dims shape) {
    return Named(Tensor::Allocate(dtype, Concat({range.live_count}, shape), allocator));
  };
  TY_ASSIGN_OR_RETURN(Tensor keys, allocate(spec_.key_dtype, spec_.key_shape));
  TY_ASSIGN_OR_RETURN(Tensor values, allocate(spec_.value_dtype, spec_.value_shape));
  store_->CopyRange(range, keys, values);
  Page page{.next = {store_->id(), range.end}, .last = range.end >= store_->end_of_rows()};
  TY_ASSIGN_OR_RETURN(page.rows.keys, Named(std::move(keys).OwnText(allocator)));
  TY_ASSIGN_OR_RETURN(page.rows.values, Named(std::move(values).OwnText(allocator)));
  return page;
}

absl::Status Table::PlanUpsert(const Rows& rows, WritePlan& plan) {
  const int64_t count = rows.keys.size() / spec_.key_width();
  if (count == 0) return absl::OkStatus();
  // The rest of the group adds far fewer rows than lie between kMaxRows and 2^32.
  if (size() + count > RowStore::kMaxRows) {
    return Fail(absl::StatusCode::kResourceExhausted, "a table holds at most %d rows",
                RowStore::kMaxRows);
  }
  auto effect = std::make_unique<TableEffect>(TableEffect::kUpsert, rows);
  absl::StatusOr<Reservation> room =
      plan.allocator().Reserve(RowStore::GrowthBound(count, rows.keys, rows.values));
  if (!room.ok()) {
    if (!plan.pending().empty()) return plan.Postpone();
    const ReaderLock lock(mu_);
    room = ReserveBeyond(plan.allocator(), rows.keys.HeldBytes() + rows.values.HeldBytes(),
                         store_->Growth(rows.keys, rows.values));
  }
  TY_ASSIGN_OR_RETURN(effect->room, Named(std::move(room)));
  plan.Add(shared_from_this(), std::move(effect));
  return absl::OkStatus();
}

absl::StatusOr<Write> Table::Insert(const Tensor& keys, const Tensor& values) {
  TY_RETURN_IF_ERROR(CheckMutable());
  return ImportPage(keys, values);
}

absl::StatusOr<Write> Table::ImportPage(const Tensor& keys, const Tensor& values) {
  TY_RETURN_IF_ERROR(CheckArguments(keys, &values).status());
  return MakeWrite(
      std::max(Cost(keys), values.HeldBytes()), [this, rows = Rows{keys, values}](WritePlan& plan) {
        if (is_static()) {
          if (!plan.pending().empty()) return plan.Postpone();
          TY_RETURN_IF_ERROR(BuildStore(rows, plan).status());  // Finds conflicts within the page.
          const ReaderLock lock(mu_);
          TY_RETURN_IF_ERROR(CheckNoConflict(*store_, rows));
        }
        return PlanUpsert(rows, plan);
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
  const int64_t bound =
      RowStore::GrowthBound(rows.keys.size() / spec_.key_width(), rows.keys, rows.values);
  TY_ASSIGN_OR_RETURN(const Reservation room, Named(plan.allocator().Reserve(bound)));
  std::unique_ptr<RowStore> store = NewStore();
  store->Upsert(rows.keys, rows.values);
  if (is_static()) TY_RETURN_IF_ERROR(CheckNoConflict(*store, rows));
  return store;
}

absl::StatusOr<Write> Table::Import(const Tensor& keys, const Tensor& values) {
  TY_RETURN_IF_ERROR(CheckArguments(keys, &values).status());
  const int64_t cost = std::max({Cost(keys), values.HeldBytes(), Describe().bytes});
  return MakeWrite(cost, [this, rows = Rows{keys, values}](WritePlan& plan) {
    if (is_static() && !plan.pending().empty()) return plan.Postpone();
    TY_ASSIGN_OR_RETURN(std::unique_ptr<RowStore> store, BuildStore(rows, plan));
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

void Table::Apply(Effect& applied) {
  auto& effect = static_cast<TableEffect&>(applied);
  switch (effect.type) {
    case TableEffect::kUpsert:
      return store_->Upsert(effect.rows.keys, effect.rows.values);
    case TableEffect::kErase:
      return store_->Erase(effect.rows.keys);
    case TableEffect::kReplace:
      store_.swap(effect.store);
      filled_ = true;
  }
}

}  // namespace tensoryard
