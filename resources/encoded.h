// The stored form of a resource's spec or effect, and helpers that decode it with checks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/status.h"
#include "tensor/tensor.h"

namespace tensoryard {

// A spec or an effect as it is stored: a type number and some tensors. Each kind of resource
// defines their meaning, which is part of the data format (docs/formats.md) and can never change.
//
// A backup file can hold anything, so validate an Encoded as strictly as a request.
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

  // Tensor number `i`, which must be a string vector of at most `max_size` elements.
  absl::StatusOr<std::vector<std::string>> Texts(size_t i, int64_t max_size) const {
    if (i >= tensors.size() || tensors[i].dtype() != DType::kString || tensors[i].rank() != 1 ||
        tensors[i].size() > max_size) {
      return Invalid("tensor %d of a record of type %d must be a short string vector", i, type);
    }
    const auto texts = tensors[i].values<absl::string_view>();
    return std::vector<std::string>(texts.begin(), texts.end());
  }

  absl::Status UnknownType() const {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "this daemon knows no record of type %d; use a newer tensoryard-server", type);
  }

  uint32_t type = 0;
  std::vector<Tensor> tensors;
};

inline Tensor EncodeTexts(absl::Span<const std::string> texts) {
  return Tensor::Vector<absl::string_view>(
      std::vector<absl::string_view>(texts.begin(), texts.end()));
}

// Reads a record's numbers in order, checking each against a range. After a missing or out-of-range
// number, status() is an error and Next always returns `lowest`.
class NumberReader {
 public:
  explicit NumberReader(Dims numbers) : rest_(numbers) {}

  bool HasMore() const { return status_.ok() && !rest_.empty(); }
  const absl::Status& status() const { return status_; }

  int64_t Next(int64_t lowest, int64_t highest) {
    if (!HasMore()) {
      status_.Update(Invalid("a record's numbers end early"));
      return lowest;
    }
    const int64_t number = rest_.front();
    rest_.remove_prefix(1);
    if (number >= lowest && number <= highest) return number;
    status_ = Invalid("a record has %d where %d to %d belongs", number, lowest, highest);
    return lowest;
  }

 private:
  Dims rest_;
  absl::Status status_;
};

}  // namespace tensoryard
