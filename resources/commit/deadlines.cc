#include "resources/commit/deadlines.h"

#include <algorithm>

#include "tensor/status.h"

namespace tensoryard {

using Seconds = std::chrono::duration<double>;

absl::StatusOr<Micros> DurationFromSeconds(absl::string_view what, double seconds) {
  if (!(seconds >= 0 && seconds <= Seconds(kLongestDuration).count())) {
    return Invalid("%s must be from 0 seconds to a year, got %g", what, seconds);
  }
  return std::max(std::chrono::round<Micros>(Seconds(seconds)), Micros(seconds > 0 ? 1 : 0));
}

absl::Status WaitedInVain(const Ticket& ticket, absl::StatusCode cause, absl::string_view awaited) {
  if (cause == absl::StatusCode::kAborted) {
    return Error(absl::StatusCode::kNotFound, "it was deleted during the wait for %s", awaited);
  }
  return Error(cause, "%s after waiting %.3g s for %s",
               cause == absl::StatusCode::kCancelled ? "cancelled" : "timed out",
               Seconds(Now() - ticket.since).count(), awaited);
}

}  // namespace tensoryard
