#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "tensor/status.h"

namespace tensoryard {

// Files that an operator replaces while the daemon runs. They are compared by content, so it does
// not matter how they are replaced.
class WatchedFiles {
 public:
  using Contents = std::vector<std::string>;  // Of each path.

  virtual ~WatchedFiles() = default;

  // Reads them for the first time.
  absl::Status Load();
  // Takes up a change once two calls in a row have seen it, since a file may be half written, and
  // then gives true. Bad files are logged, and leave the last good ones in force. For one thread.
  bool Poll();
  // Whether the files are bad now. Thread-safe.
  bool is_stale() const { return is_stale_; }

 protected:
  // `what` is for the log.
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

// What such files mean now. T has `static absl::StatusOr<T> Parse(const Contents&)`.
template <typename T>
class Watched final : public WatchedFiles {
 public:
  Watched(std::string what, std::vector<std::string> paths)
      : WatchedFiles(std::move(what), std::move(paths)) {}

  // Thread-safe.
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
