// The counters of calls and ops behind the metrics and the status page.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <map>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "kernels/executor.h"
#include "server/monitor/failure_log.h"

namespace tensoryard {

// Counts calls and ops since the daemon started, keeps the latest failures, and logs the slow ops.
// Thread-safe.
class Activity final : public OpObserver {
 public:
  // The upper bounds of the latency histogram's bins, in seconds. A final bin holds slower ops.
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

  // An op that takes at least `slow` counts as slow, unless it is declared with Waits. A `slow` of
  // 0 turns this off.
  explicit Activity(std::chrono::nanoseconds slow);

  void OnOp(const OpCall& call, const Sender& sender, const absl::Status& status,
            std::chrono::nanoseconds took) override;
  // Counts a call, admitted or not. `method` is kept, so it must be a string literal.
  void OnCall(absl::string_view method, absl::StatusCode admission);
  // Counts a call that ended with an error, whether or not it was admitted. `sender.op` is its
  // method, as in OnCall.
  void OnCallError(const Sender& sender, const absl::Status& status);
  // Counts a request that was refused before any op ran, because it was malformed or too large.
  void OnBadRequest(const Sender& sender, const absl::Status& status);

  // Returns the counts of the ops that have run at least once, sorted by name.
  std::vector<std::pair<const OpDef*, Counts<uint64_t>>> ops() const;
  CallCounts calls() const;
  CallCounts call_errors() const;
  const FailureLog& failures() const { return failures_; }
  uint64_t slow_ops() const { return slow_ops_; }
  uint64_t bad_requests() const { return bad_requests_; }

 private:
  void LogSlow(const OpCall& call, const absl::Status& status, double seconds);

  const std::chrono::nanoseconds slow_;
  // Needs no lock: the constructor adds all keys.
  absl::node_hash_map<const OpDef*, Counts<std::atomic<uint64_t>>> ops_;
  std::atomic<uint64_t> slow_ops_ = 0;
  std::atomic<uint64_t> bad_requests_ = 0;
  FailureLog failures_;

  mutable Mutex mu_;
  CallCounts calls_ ABSL_GUARDED_BY(mu_);
  CallCounts call_errors_ ABSL_GUARDED_BY(mu_);
  Instant second_start_ ABSL_GUARDED_BY(mu_);
  int slow_lines_ ABSL_GUARDED_BY(mu_) = 0;  // Slow ops since second_start_.
};

}  // namespace tensoryard
