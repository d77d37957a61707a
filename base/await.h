// Turns a call that takes a callback into a blocking call.
#pragma once

#include <future>
#include <memory>
#include <utility>

namespace tensoryard {

// Calls `start(callback)`, blocks until the callback runs, and returns its argument. Never call
// this on a gRPC, ThreadPool or journal thread: the callback may need that thread in order to run.
template <typename Result, typename Start>
Result Await(Start start) {
  auto promise = std::make_shared<std::promise<Result>>();
  std::future<Result> future = promise->get_future();
  start([promise](Result result) { promise->set_value(std::move(result)); });
  return future.get();
}

}  // namespace tensoryard
