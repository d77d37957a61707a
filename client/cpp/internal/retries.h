// The retry rule: when a call is sent again, and after what pauses.
#pragma once

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/clock.h"

namespace tensoryard::client {

// Runs `attempt`, which may move the deadline, until it returns anything but UNAVAILABLE or
// `deadline` passes. Between attempts it waits until `probe` returns OK. Probing instead of
// resending keeps a request's retry age accurate, and avoids sending a large request in vain.
//
// `probe` returns FAILED_PRECONDITION for a daemon that answers but does not serve yet.
inline absl::Status RetryThroughOutages(absl::Time deadline, bool is_cluster,
                                        absl::FunctionRef<absl::Status(absl::Time&)> attempt,
                                        absl::FunctionRef<absl::Status(absl::Time)> probe) {
  // Without pauses, a proxy would refuse and log probes as fast as they are sent. A cluster's probe
  // paces itself.
  const absl::Duration longest_pause = absl::Milliseconds(is_cluster ? 2 : 100);
  while (true) {
    absl::Status status = attempt(deadline);
    if (!absl::IsUnavailable(status)) return status;
    absl::Duration pause = std::min(absl::Milliseconds(10), longest_pause);
    for (bool is_back = false; !is_back; pause = std::min(2 * pause, longest_pause)) {
      absl::SleepFor(std::min(pause, deadline - absl::Now()));
      absl::Status probed = probe(deadline);
      if (absl::IsUnauthenticated(probed)) return probed;
      is_back = probed.ok();
      if (absl::IsFailedPrecondition(probed)) status = absl::UnavailableError(probed.message());
      if (absl::Now() >= deadline) return status;
    }
  }
}

}  // namespace tensoryard::client
