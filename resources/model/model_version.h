// One version of a model's tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "tensor/value.h"

namespace tensoryard {

// A string of bytes, kept in the tensors in which it has arrived. Copies share those tensors.
class ByteChunks {
 public:
  int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  int64_t overhead() const { return kChunkOverhead * std::ssize(chunks_); }

  // `chunk` must be a uint8 vector.
  void Append(const Tensor& chunk);
  // Views of up to `max_bytes` from `start` on. There are none only at the end.
  TensorList Read(int64_t start, int64_t max_bytes) const;

  // Roughly the memory that a chunk takes beyond its bytes.
  static constexpr int64_t kChunkOverhead = 256;

 private:
  TensorList chunks_;
  std::vector<int64_t> ends_;
};

// The names, dtypes and shapes of a model's tensors.
struct ModelLayout {
  static constexpr int64_t kMaxTensors = 1 << 18;

  // The layout of `values`, whose names are `names`.
  static ModelLayout Of(const Tensor& names, const TensorList& values);

  // Returns the bytes of all the tensors. Fails unless the names are distinct, and each has a
  // numeric dtype and a valid shape.
  absl::StatusOr<int64_t> Check() const;

  Tensor names;    // A string vector.
  Tensor numbers;  // An int64 vector with each tensor's dtype, rank and sizes.
};

// Immutable, so readers and dumps share it.
struct ModelVersion {
  int64_t held_bytes() const {
    return data.size() + layout.names.HeldBytes() + layout.numbers.HeldBytes();
  }

  int64_t number = 0;
  // A random id. After a rollback a number is given again, but a stamp never is.
  int64_t stamp = 0;
  ModelLayout layout;
  ByteChunks data;  // The tensors' elements, back to back.
};
using VersionPtr = std::shared_ptr<const ModelVersion>;

}  // namespace tensoryard
