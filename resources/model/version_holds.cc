#include "resources/model/version_holds.h"

#include <algorithm>

namespace tensoryard {

void VersionHolds::Hold(const VersionPtr& version, int64_t reader) {
  const MutexLock lock(mu_);
  if (const auto found = std::ranges::find(held_, version, &Held::version); found != held_.end()) {
    std::rotate(found, found + 1, held_.end());
  } else {
    if (held_.size() == kMaxVersions) held_.erase(held_.begin());
    held_.push_back({version});
  }
  held_.back().until = Now() + kPatience;
  if (held_.back().readers.size() < kMaxReaders) held_.back().readers.insert(reader);
}

void VersionHolds::Release(int64_t stamp, int64_t reader) {
  const MutexLock lock(mu_);
  for (Held& held : held_) {
    if (held.version->stamp == stamp) held.readers.erase(reader);
  }
  std::erase_if(held_, [](const Held& held) { return held.readers.empty(); });
}

VersionPtr VersionHolds::Find(int64_t stamp) const {
  const MutexLock lock(mu_);
  for (const Held& held : held_) {
    if (held.version->stamp == stamp) return held.version;
  }
  return nullptr;
}

Instant VersionHolds::NextExpiry() const {
  const MutexLock lock(mu_);
  return held_.empty() ? kNever : held_.front().until;
}

void VersionHolds::Expire() {
  const MutexLock lock(mu_);
  std::erase_if(held_, [now = Now()](const Held& held) { return held.until <= now; });
}

}  // namespace tensoryard
