// The types for calling ops directly, and the options that every call takes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "tensor/value.h"

namespace tensoryard::client {

// An output of an earlier op in the same Client::Execute.
struct OutputRef {
  uint32_t op = 0;
  uint32_t index = 0;
};

using Input = std::variant<Tensor, Handle, TensorList, OutputRef>;

// One call of any op in docs/ops.md.
struct Op {
  std::string name;
  std::vector<std::pair<std::string, Input>> inputs = {};
  Attrs attrs = {};
  std::string node_name = {};
  // Leaves the outputs out of the reply. Later ops can still use them.
  bool discard_outputs = false;
  bool is_in_transaction = false;  // Container::Transact sets this.
};

// An op's outputs, in the order of its declaration.
using Outputs = std::vector<Value>;

struct CallOptions {
  // If unset, ClientOptions::timeout applies, except that a call that waits by design, such as
  // StagingMap::Take, has no limit. In a paged transfer the timeout applies to each page.
  std::optional<absl::Duration> timeout;
};

}  // namespace tensoryard::client
