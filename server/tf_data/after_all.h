// Waits for several callbacks without a thread.
#pragma once

#include <memory>
#include <utility>

#include "resources/commit/effect.h"

namespace tensoryard::tf_data {

// Returns a callback that must be called `count` times. After that, which may be at once, `done`
// gets the first error, if there was one.
inline Callback<absl::Status> AfterAll(size_t count, Callback<absl::Status> done) {
  struct State {
    Mutex mu;
    size_t left = 0;
    absl::Status status;
    Callback<absl::Status> done;
  };
  if (count == 0) done(absl::OkStatus());
  const auto state = std::make_shared<State>();
  state->left = count;
  state->done = std::move(done);
  return [state](const absl::Status& status) {
    {
      const MutexLock lock(state->mu);
      state->status.Update(status);
      if (--state->left > 0) return;
    }
    std::exchange(state->done, nullptr)(state->status);
  };
}

}  // namespace tensoryard::tf_data
