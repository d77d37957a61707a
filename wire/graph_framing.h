// Writes TensorFlow's tensor messages without copying large tensors.
#pragma once

#include <utility>

#include "wire/framing.h"
#include "wire/graph_conversion.h"

namespace tensoryard {

// A graph::Tensor message that is ready to be added to a FrameWriter. It shares the elements of a
// numeric tensor instead of copying them.
class FramedTensor {
 public:
  // A string tensor is packed into memory from `allocator`, which may refuse.
  static absl::StatusOr<FramedTensor> Of(const Tensor& tensor, const Allocator& allocator);
  explicit FramedTensor(graph::Tensor whole) : head_(std::move(whole)) {}

  // The number of bytes that AddTo(frame, field) appends.
  size_t BytesAs(int field) const { return FrameWriter::HeaderBytes(field, length()) + length(); }
  void AddTo(FrameWriter& frame, int field) const;

 private:
  size_t length() const;

  graph::Tensor head_;
  Tensor content_;
};

}  // namespace tensoryard
