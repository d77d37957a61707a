#include "storage/disk_tier.h"

#include <filesystem>
#include <list>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard::storage {
namespace {

// Enough reads at once to fill an SSD's queue.
constexpr int kLeastTierThreads = 16;

// A process has one tier for each daemon, and tests run several daemons in one.
struct Tiers {
  Mutex mu;
  std::list<DiskTier*> all ABSL_GUARDED_BY(mu);
};

Tiers& AllTiers() {
  static auto* tiers = new Tiers();
  return *tiers;
}

}  // namespace

DiskTier::DiskTier(const DataFolder& folder, const DiskRoom& room, const MemoryBudget& budget,
                   bool is_read_only)
    : folder_(folder), room_(room), budget_(budget), is_read_only_(is_read_only) {
  std::error_code error;
  for (std::filesystem::directory_iterator each(folder.tier_path(), error);
       !error && each != std::filesystem::end(each); each.increment(error)) {
    if (uint64_t id = 0; absl::SimpleHexAtoi(each->path().filename().string(), &id))
      closed_.insert(id);
  }
  Tiers& tiers = AllTiers();
  const MutexLock lock(tiers.mu);
  tiers.all.push_back(this);
}

DiskTier::~DiskTier() {
  Stop();
  delete pool_;
  Tiers& tiers = AllTiers();
  const MutexLock lock(tiers.mu);
  tiers.all.remove(this);
}

DiskTier* DiskTier::Of(const MemoryBudget& budget) {
  Tiers& tiers = AllTiers();
  const MutexLock lock(tiers.mu);
  for (DiskTier* tier : tiers.all) {
    if (tier->budget_.Contains(budget)) return tier;
  }
  return nullptr;
}

std::string DiskTier::PathOf(uint64_t id) const {
  return absl::StrFormat("%s/%016x", folder_.tier_path(), id);
}

ThreadPool& DiskTier::pool() {
  std::call_once(pool_made_, [this] {
    pool_ = new ThreadPool(std::max(kLeastTierThreads, MachineThreadCount()));
  });
  return *pool_;
}

void DiskTier::OnSyncJournal(std::function<absl::Status()> sync) {
  const WriterLock lock(sync_mu_);
  sync_journal_ = std::move(sync);
}

absl::Status DiskTier::SyncJournal() {
  const ReaderLock lock(sync_mu_);
  return sync_journal_ ? sync_journal_() : absl::UnavailableError("the daemon is stopping");
}

void DiskTier::Stop() {
  is_stopping_ = true;
  OnSyncJournal(nullptr);
}

void DiskTier::NoteOpen(uint64_t id) {
  const MutexLock lock(mu_);
  closed_.erase(id);
}

void DiskTier::NoteClosed(uint64_t id) {
  const MutexLock lock(mu_);
  closed_.insert(id);
}

int64_t DiskTier::ClosedBytes() {
  const MutexLock lock(mu_);
  int64_t bytes = 0;
  for (const uint64_t id : closed_) bytes += BytesUnder(PathOf(id));
  return bytes;
}

absl::Status DiskTier::Reclaim(const std::set<uint64_t>& kept) {
  const std::set<uint64_t> closed = [this] {
    const MutexLock lock(mu_);
    return closed_;
  }();
  for (const uint64_t id : closed) {
    if (kept.contains(id)) continue;
    std::error_code error;
    std::filesystem::remove_all(PathOf(id), error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot remove " + Printable(PathOf(id)));
    const MutexLock lock(mu_);
    closed_.erase(id);
  }
  return absl::OkStatus();
}

}  // namespace tensoryard::storage
