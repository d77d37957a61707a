// Reloads the token file and the TLS files while the daemon runs.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "tensor/status.h"

namespace tensoryard {

// A group of files that an operator may replace while the daemon runs. Changes are detected by
// comparing contents, so overwriting, renaming and swapping a symlink all work.
class WatchedFiles {
 public:
  using Contents = std::vector<std::string>;  // One string for each path.

  virtual ~WatchedFiles() = default;

  // Reads and parses the files for the first time. Fails if they are unreadable or invalid.
  absl::Status Load();
  // Rereads the files, and returns true if it adopts a new version. Two polls in a row must see
  // identical contents first, since a file may be half written. An invalid version is logged, and
  // the last good one stays in force. Call from one thread only.
  bool Poll();
  // Whether the files on disk are invalid, so that an older version is in force. Thread-safe.
  bool is_stale() const { return is_stale_; }

 protected:
  // `what` names the files in log lines and errors.
  WatchedFiles(std::string what, std::vector<std::string> paths)
      : what_(std::move(what)), paths_(std::move(paths)) {}

 private:
  virtual absl::Status Adopt(const Contents& contents) = 0;
  absl::StatusOr<Contents> Read() const;

  const std::string what_;
  const std::vector<std::string> paths_;
  absl::StatusOr<Contents> seen_;
  absl::StatusOr<Contents> judged_;
  std::atomic<bool> is_stale_ = false;
};

// Watched files and the T parsed from their last good version. T must have `static
// absl::StatusOr<T> Parse(const Contents&)`.
template <typename T>
class Watched final : public WatchedFiles {
 public:
  Watched(std::string what, std::vector<std::string> paths)
      : WatchedFiles(std::move(what), std::move(paths)) {}

  // Returns the version in force. Thread-safe.
  std::shared_ptr<const T> current() const {
    const MutexLock lock(mu_);
    return current_;
  }

 private:
  absl::Status Adopt(const Contents& contents) override {
    TY_ASSIGN_OR_RETURN(T parsed, T::Parse(contents));
    const MutexLock lock(mu_);
    current_ = std::make_shared<const T>(std::move(parsed));
    return absl::OkStatus();
  }

  mutable Mutex mu_;
  std::shared_ptr<const T> current_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
