// Batches concurrent single-key lookups.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "tensor/tensor.h"

namespace tensoryard::client {

// Combines the single-key lookups that many threads make in one table into a few requests. While a
// table has few requests in flight, a lookup is sent at once. Otherwise it joins a *group*, whose
// first caller sends all the group's keys while the others block. A key joins only a request that
// has not been sent yet, so a lookup sees every write that finished before it began. Thread-safe.
class Coalescer {
 public:
  using Finder = std::function<absl::StatusOr<Tensor>(const Tensor& keys)>;

  // Returns the result that `find(key)` would. `table` is the table's incarnation. `key` has one
  // element, of the table's key dtype. All callers with the same `table` must have the same
  // timeout.
  absl::StatusOr<Tensor> Find(uint64_t table, const Tensor& key, const Finder& find);

 private:
  struct Group;
  // The requests of one table.
  struct Queue {
    int in_flight = 0;
    std::shared_ptr<Group> next;  // The group that is still accepting keys, or null.
  };

  absl::StatusOr<Tensor> Send(uint64_t table, const Tensor& keys, const Finder& find);

  std::mutex mu_;
  // Guarded by mu_. Only tables with lookups under way.
  absl::flat_hash_map<uint64_t, Queue> queues_;
};

}  // namespace tensoryard::client
