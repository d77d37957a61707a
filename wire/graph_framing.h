#pragma once

#include <utility>

#include "wire/framing.h"
#include "wire/graph_conversion.h"

namespace tensoryard {

// A graph::Tensor on its way into a message. It shares the memory of a tensor's numbers.
class FramedTensor {
 public:
  // Strings are packed, on the allocator's terms.
  static absl::StatusOr<FramedTensor> Of(const Tensor& tensor, const Allocator& allocator);
  explicit FramedTensor(graph::Tensor whole) : head_(std::move(whole)) {}

  // What AddTo adds.
  size_t BytesAs(int field) const { return FrameWriter::HeaderBytes(field, length()) + length(); }
  void AddTo(FrameWriter& frame, int field) const;

 private:
  size_t length() const;

  graph::Tensor head_;
  Tensor content_;
};

}  // namespace tensoryard
