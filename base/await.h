#pragma once

#include <future>
#include <memory>
#include <utility>

namespace tensoryard {

// Calls `start(callback)` and waits for the callback's argument. Never for a thread of gRPC's, the
// pool's or the journal's, which the callback may need.
template <typename Result, typename Start>
Result Await(Start start) {
  auto promise = std::make_shared<std::promise<Result>>();
  std::future<Result> future = promise->get_future();
  start([promise](Result result) { promise->set_value(std::move(result)); });
  return future.get();
}

}  // namespace tensoryard
