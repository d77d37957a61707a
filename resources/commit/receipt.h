// Request ids, which identify a request across retries, and receipts, which record its writes.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "tensor/value.h"
#include "wire/hash_slots.h"

namespace tensoryard {

using Outputs = absl::InlinedVector<Value, 1>;

// Mirrors tensoryard.v1.RequestId. `client` is empty if the request had no id.
struct RequestId {
  std::string client;
  uint64_t sequence = 0;
  uint64_t acknowledged = 0;
  std::chrono::microseconds retry_age{0};
};

// Records that the first `ops_done` ops of a request have run. It is logged together with the
// effects of the last of those ops. A receipt stays true when it is copied to another daemon, so
// the shards of a cluster can merge their receipts.
struct Receipt {
  struct Result {
    uint32_t op = 0;
    Outputs outputs;  // Empty if the ledger has dropped them to save memory.
  };

  // Records that the first `ops_done` ops have run in these hash slots. Each shard runs its own
  // part of an op on a sharded table, so a request can be further along in some hash slots.
  struct Progress {
    uint32_t ops_done = 0;
    HashSlotSet hash_slots;
  };

  HashSlotSet HashSlotsDoneWith(uint32_t op) const {
    HashSlotSet done;
    for (const Progress& part : progress) {
      if (op < part.ops_done) done |= part.hash_slots;
    }
    return op < ops_done ? AllHashSlots() : done;
  }

  RequestId id;
  uint32_t ops_done = 0;
  std::vector<Result> results;     // The outputs of some of the finished ops, ordered by op.
  std::vector<Progress> progress;  // The hash slots in which the request is beyond `ops_done`.
};

// Roughly the memory that keeping `outputs` takes.
inline int64_t KeptBytes(const Outputs& outputs) {
  int64_t bytes = 0;
  for (const Value& value : outputs) {
    bytes += sizeof(Value);
    if (const auto* handle = std::get_if<Handle>(&value)) {
      bytes += std::ssize(handle->container) + std::ssize(handle->name);
    } else if (const auto* list = std::get_if<TensorList>(&value)) {
      for (const Tensor& tensor : *list) bytes += int64_t{sizeof(Tensor)} + tensor.HeldBytes();
    } else {
      bytes += std::get<Tensor>(value).HeldBytes();
    }
  }
  return bytes;
}

}  // namespace tensoryard
