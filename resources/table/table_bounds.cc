// How a table keeps within its cap and its rows' time to live.
#include <utility>

#include "absl/strings/str_cat.h"
#include "resources/table/table.h"
#include "resources/table/table_effect.h"

namespace tensoryard {

RowStore::Load Table::Excess(RowStore::Load load) const {
  const TableSettings& settings = spec_.settings;
  return {settings.max_rows > 0 ? std::max<int64_t>(load.rows - settings.max_rows, 0) : 0,
          settings.max_bytes > 0 ? std::max<int64_t>(load.bytes - settings.max_bytes, 0) : 0};
}

absl::Status Table::CheckWithinCap(RowStore::Load load, absl::string_view what) const {
  const RowStore::Load excess = Excess(load);
  if (excess.rows == 0 && excess.bytes == 0) return absl::OkStatus();
  const TableSettings& settings = spec_.settings;
  return Fail(absl::StatusCode::kResourceExhausted, "its %s, but %s %d row%s of %d bytes in all",
              excess.rows > 0 ? absl::StrCat("max_rows is ", settings.max_rows)
                              : absl::StrCat("max_bytes is ", settings.max_bytes),
              what, load.rows, load.rows == 1 ? "" : "s", load.bytes);
}

absl::StatusOr<std::unique_ptr<Table::TableEffect>> Table::MakeRoom(
    const Rows& rows, const Tensor* used_keys, const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const RowStore::Load load,
                      Named(store_->LoadAfter(rows.keys, rows.values, allocator)));
  if (used_keys == nullptr) TY_RETURN_IF_ERROR(CheckWithinCap(load, "the import has"));
  const RowStore::Load excess = Excess(load);
  if (excess.rows == 0 && excess.bytes == 0) return nullptr;
  TY_ASSIGN_OR_RETURN(const Reservation memory,
                      Named(allocator.Reserve(used_keys->size() * sizeof(RowNumber))));
  std::vector<RowNumber> kept = store_->Locate(*used_keys);
  TY_ASSIGN_OR_RETURN(const auto victims, Named(ChooseVictims(*store_, spec_.settings.eviction,
                                                              excess, kept, allocator)));
  if (victims) return Removal(*victims, &Table::evicted_, allocator);

  std::ranges::sort(kept);
  kept.erase(std::unique(kept.begin(), kept.end()), kept.end());
  std::erase(kept, KeyIndex::kNoRow);
  RowStore::Load own = {load.rows - store_->size() + std::ssize(kept),
                        load.bytes - store_->load().bytes};
  for (const RowNumber row : kept) own.bytes += store_->BytesOf(row);
  return CheckWithinCap(own, "this call alone needs");
}

absl::StatusOr<std::unique_ptr<Table::TableEffect>> Table::Removal(
    absl::Span<const RowNumber> rows, int64_t Table::*counter, const Allocator& allocator) const {
  std::vector<const std::byte*> keys;
  for (const RowNumber row : rows) keys.push_back(store_->KeyAt(row));
  TY_ASSIGN_OR_RETURN(Tensor copies,
                      Named(Collect(spec_.key_dtype, spec_.key_shape, keys, allocator)));
  auto effect = std::make_unique<TableEffect>(TableEffect::kErase, Rows{std::move(copies)});
  effect->counter = counter;
  return effect;
}

std::shared_ptr<void> Table::HoldExpiry() {
  if (!sweep_) return nullptr;
  sweep_->Hold();
  return {&*sweep_, [self = shared_from_this()](ExpirySweep* sweep) { sweep->Release(); }};
}

absl::Status Table::PlanUpkeep(WritePlan& plan) {
  const ReaderLock lock(mu_);
  const std::vector<RowNumber> expired = sweep_->Step(*store_);
  if (expired.empty()) return absl::OkStatus();
  TY_ASSIGN_OR_RETURN(auto removal, Removal(expired, &Table::expired_, plan.allocator()));
  plan.Add(shared_from_this(), std::move(removal));
  return absl::OkStatus();
}

}  // namespace tensoryard
