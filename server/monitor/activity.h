#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <map>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "kernels/executor.h"

namespace tensoryard {

// Counts calls and ops since the daemon started, and logs the slow ops. Thread-safe.
class Activity final : public OpObserver {
 public:
  // The upper ends of the latency buckets, in seconds. One more has the rest.
  static constexpr std::array kLatencyBounds = {1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4,
                                                1e-3, 2.5e-3, 5e-3, 0.01, 0.025,  0.05,
                                                0.1,  0.25,   1.0,  10.0, 60.0};
  static constexpr size_t kCodes = 17;
  static constexpr int kMaxSlowLinesPerSecond = 10;

  template <typename Number>
  struct Counts {
    std::array<Number, kCodes> by_code = {};
    std::array<Number, kLatencyBounds.size() + 1> by_latency = {};
    Number nanoseconds = 0;
  };
  using CallCounts = std::map<std::pair<absl::string_view, absl::StatusCode>, uint64_t>;

  // An op is slow from `slow` on, unless that is 0 or the op waits by its nature.
  explicit Activity(std::chrono::nanoseconds slow);

  void OnOp(const OpCall& call, const absl::Status& status, std::chrono::nanoseconds took) override;
  // `method` must be a literal.
  void OnCall(absl::string_view method, absl::StatusCode admission);
  // For one that ends with an error, whether or not it was let in.
  void OnCallError(absl::string_view method, absl::StatusCode code);
  // For a request of which no op has run, since it was malformed or too large.
  void OnBadRequest() { ++bad_requests_; }

  // Of those that have run, by name.
  std::vector<std::pair<const OpDef*, Counts<uint64_t>>> ops() const;
  CallCounts calls() const;
  CallCounts call_errors() const;
  uint64_t slow_ops() const { return slow_ops_; }
  uint64_t bad_requests() const { return bad_requests_; }

 private:
  void LogSlow(const OpCall& call, const absl::Status& status, double seconds);

  const std::chrono::nanoseconds slow_;
  absl::node_hash_map<const OpDef*, Counts<std::atomic<uint64_t>>> ops_;  // Its keys are fixed.
  std::atomic<uint64_t> slow_ops_ = 0;
  std::atomic<uint64_t> bad_requests_ = 0;

  mutable Mutex mu_;
  CallCounts calls_ ABSL_GUARDED_BY(mu_);
  CallCounts call_errors_ ABSL_GUARDED_BY(mu_);
  Instant second_start_ ABSL_GUARDED_BY(mu_);
  int slow_lines_ ABSL_GUARDED_BY(mu_) = 0;  // Since then.
};

}  // namespace tensoryard
