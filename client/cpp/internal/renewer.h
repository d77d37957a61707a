// Keeps leases alive in the background.
#pragma once

#include <algorithm>
#include <functional>
#include <thread>

#include "absl/time/time.h"
#include "base/timer.h"

namespace tensoryard::client {

// Returns a thread that calls `renew` three times in each `term`, the length of a lease. Destroying
// the thread stops it.
inline std::jthread StartRenewing(absl::Duration term, std::function<void()> renew) {
  const auto period =
      absl::ToChronoMilliseconds(std::clamp(term / 3, absl::Milliseconds(1), absl::Hours(1)));
  return std::jthread([period, renew = std::move(renew)](const std::stop_token& stop) {
    while (SleepUnlessStopped(stop, period)) renew();
  });
}

}  // namespace tensoryard::client
