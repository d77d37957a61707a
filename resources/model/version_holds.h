// Keeps the versions of a model that readers are in the middle of.
#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/mutex.h"
#include "base/timer.h"
#include "resources/model/model_version.h"

namespace tensoryard {

// A version is *held* from a reader's first page to its last, or until no reader has asked for it
// for kPatience. Holds are not stored. Thread-safe.
class VersionHolds {
 public:
  static constexpr std::chrono::minutes kPatience{2};
  // Beyond this many, the version that was read longest ago is let go. Otherwise readers alone
  // could fill the memory.
  static constexpr size_t kMaxVersions = 16;

  void Hold(const VersionPtr& version, int64_t reader);
  void Release(int64_t stamp, int64_t reader);
  // Null unless the version is held.
  VersionPtr Find(int64_t stamp) const;

  Instant NextExpiry() const;
  void Expire();

 private:
  static constexpr size_t kMaxReaders = 1 << 14;

  struct Held {
    VersionPtr version;
    absl::flat_hash_set<int64_t> readers;
    Instant until;
  };

  mutable Mutex mu_;
  std::vector<Held> held_ ABSL_GUARDED_BY(mu_);  // By `until`.
};

}  // namespace tensoryard
