#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "tensor/tensor.h"

namespace tensoryard::client {

// Joins the single keys that many threads look up in one table into few requests. A key joins only
// a request that has yet to be sent, so it sees every write that came before its call. Thread-safe.
// Private to the library.
class Coalescer {
 public:
  using Finder = std::function<absl::StatusOr<Tensor>(const Tensor& keys)>;

  // Gives what `find(key)` would. `key` has one element, of the table's dtype, and all callers
  // with the same `table` must have the same timeout.
  absl::StatusOr<Tensor> Find(uint64_t table, const Tensor& key, const Finder& find);

 private:
  struct Group;
  struct Line {
    int in_flight = 0;
    std::shared_ptr<Group> next;  // Still takes keys.
  };

  absl::StatusOr<Tensor> Send(uint64_t table, const Tensor& keys, const Finder& find);

  std::mutex mu_;
  absl::flat_hash_map<uint64_t, Line> lines_;  // Guarded by mu_. Only those in use.
};

}  // namespace tensoryard::client
