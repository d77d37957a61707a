#pragma once

#include <condition_variable>
#include <functional>
#include <thread>

#include "resources/commit/effect.h"
#include "tensor/status.h"

namespace tensoryard::cluster {

// Runs the rare work that waits for etcd or for other daemons, each job on a new thread. In a fixed
// pool, waiting jobs could starve the jobs that they wait for. The destructor blocks until all jobs
// have ended. Thread-safe.
class Workers {
 public:
  ~Workers() {
    const MutexLock lock(mu_);
    while (count_ > 0) ended_.wait(mu_);
  }

  // Runs `work` and passes its result, a Status or a StatusOr, to `done`. If no thread can be
  // started or kMaxCount are running, calls `done` at once with UNAVAILABLE.
  template <typename Result>
  void Run(std::function<Result()> work, Callback<Result> done) {
    if (!Enter())
      return done(absl::UnavailableError("too many calls are waiting for other daemons"));
    try {
      std::thread([this, work = std::move(work), done]() mutable {
        Result result = std::exchange(work, nullptr)();
        std::exchange(done, nullptr)(std::move(result));
        Leave();
      }).detach();
    } catch (const std::system_error& error) {
      Leave();
      done(Error(absl::StatusCode::kUnavailable, "the system has no thread: %s", error.what()));
    }
  }

 private:
  static constexpr int kMaxCount = 256;

  bool Enter() {
    const MutexLock lock(mu_);
    if (count_ == kMaxCount) return false;
    ++count_;
    return true;
  }
  void Leave() {
    const MutexLock lock(mu_);
    --count_;
    ended_.notify_all();
  }

  Mutex mu_;
  std::condition_variable_any ended_;
  int count_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace tensoryard::cluster
