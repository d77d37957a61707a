// What a table adds when it keeps its cold rows on disk.
#include <utility>

#include "base/thread_pool.h"
#include "resources/table/rows/tiered_row_store.h"
#include "resources/table/table.h"

namespace tensoryard {

absl::Status Table::CheckHasTier(const TableSettings& settings, const MemoryBudget& budget) {
  if (settings.memory_bytes == 0 || storage::DiskTier::Of(budget) != nullptr)
    return absl::OkStatus();
  return absl::FailedPreconditionError("memory_bytes needs a data folder");
}

void Table::Tier(int64_t memory_bytes) {
  if (memory_bytes > 0) memory_bytes_ = memory_bytes;
  if (memory_bytes_ == 0) return;
  if (!store_->is_tiered()) {
    store_ = std::make_shared<TieredRowStore>(
        *storage::DiskTier::Of(budget_), std::static_pointer_cast<MemoryRowStore>(store_), budget_);
  }
  static_cast<TieredRowStore&>(*store_).SetMemoryBytes(memory_bytes_);
  is_tiered_ = true;
}

std::shared_ptr<TieredRowStore> Table::TieredStore() const {
  if (!is_tiered_) return nullptr;
  const ReaderLock lock(mu_);
  return std::static_pointer_cast<TieredRowStore>(store_);
}

// A write to a capped table may have to look for rows to evict.
bool Table::MayWaitForDisk(bool has_rows) const { return is_tiered_ && (!has_rows || is_capped_); }

int64_t Table::CostOfScan(int64_t bytes) const {
  return is_tiered_ ? std::max(bytes, kMaxInlineBytes + 1) : bytes;
}

std::shared_ptr<void> Table::TryPin(const Tensor& keys) const {
  return CheckArguments(keys).ok() ? TieredStore()->TryPin(keys) : nullptr;
}

void Table::StartLoad(const Tensor& keys, const LoadOptions& options,
                      const LoadCallback& done) const {
  if (const absl::Status checked = CheckArguments(keys).status(); !checked.ok())
    return done(checked);
  TieredStore()->StartLoad(
      keys, options, [name = handle().ToString(), done](absl::StatusOr<std::shared_ptr<void>> pin) {
        done(pin.ok() ? std::move(pin) : Annotate(pin.status(), name));
      });
}

absl::StatusOr<bool> Table::TryPrefetch(const Tensor& keys, const Allocator& allocator) const {
  TY_RETURN_IF_ERROR(CheckArguments(keys).status());
  return !is_tiered_ || TieredStore()->TryPrefetch(keys, allocator);
}

int64_t Table::UnsavedBytes() const { return TieredStore()->dirty_bytes(); }

Resource::Saving Table::StartSave() const {
  const ReaderLock lock(mu_);
  return {version(),
          [store = std::static_pointer_cast<TieredRowStore>(store_),
           now = clock_.now()](const auto& on_write) -> absl::StatusOr<DiskRows> {
            TY_ASSIGN_OR_RETURN(DiskRows saved, store->Save(on_write));
            saved.service_nanos = now.count();
            return saved;
          }};
}

absl::Status Table::OpenDiskRows(const DiskRows& saved) {
  if (!is_tiered_) return Resource::OpenDiskRows(saved);
  const WriterLock lock(mu_);
  TY_ASSIGN_OR_RETURN(store_, Named(TieredRowStore::Open(*storage::DiskTier::Of(budget_),
                                                         stored_spec_, budget_, saved)));
  clock_.CatchUp(ServiceTime(saved.service_nanos));
  Adopt(TableSettings(settings_));
  return absl::OkStatus();
}

}  // namespace tensoryard
