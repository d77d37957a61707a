#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/status.h"
#include "tensor/tensor.h"

namespace tensoryard {

// A spec or an effect in the form in which it is stored. Each kind of resource gives it a meaning,
// which is part of the data format (docs/formats.md) and so can never change.
//
// A backup can hold anything, so whoever reads one checks it as it would a request.
struct Encoded {
  absl::Status CheckCount(size_t count) const {
    if (tensors.size() == count) return absl::OkStatus();
    return Invalid("a record of type %d takes %d tensors, got %d", type, count, tensors.size());
  }

  // Tensor number `i`, which must be an int64 vector of at most `max_size` elements.
  absl::StatusOr<Dims> Numbers(size_t i, int64_t max_size = kMaxRank) const {
    if (i >= tensors.size() || tensors[i].dtype() != DType::kInt64 || tensors[i].rank() != 1 ||
        tensors[i].size() > max_size) {
      return Invalid("tensor %d of a record of type %d must be a short int64 vector", i, type);
    }
    return tensors[i].values<int64_t>();
  }

  absl::Status UnknownType() const {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "this daemon knows no record of type %d; use a newer tensoryard-server", type);
  }

  uint32_t type = 0;
  std::vector<Tensor> tensors;
};

}  // namespace tensoryard
