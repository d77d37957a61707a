#include "wire/graph_framing.h"

#include <algorithm>

#include "tensor/status.h"

namespace tensoryard {
namespace {

using google::protobuf::io::CodedOutputStream;

constexpr int kContent = graph::Tensor::kContentFieldNumber;

absl::StatusOr<Tensor> PackText(absl::Span<const absl::string_view> texts,
                                const Allocator& allocator) {
  size_t bytes = 0;
  for (const absl::string_view text : texts)
    bytes += CodedOutputStream::VarintSize64(text.size()) + text.size();
  TY_ASSIGN_OR_RETURN(Tensor packed,
                      Tensor::Allocate(DType::kUint8, {static_cast<int64_t>(bytes)}, allocator));
  uint8_t* next = packed.mutable_values<uint8_t>().data();
  for (const absl::string_view text : texts)
    next = CodedOutputStream::WriteVarint64ToArray(text.size(), next);
  for (const absl::string_view text : texts) next = std::ranges::copy(text, next).out;
  return packed;
}

}  // namespace

absl::StatusOr<FramedTensor> FramedTensor::Of(const Tensor& tensor, const Allocator& allocator) {
  FramedTensor framed({});
  framed.head_.set_dtype(static_cast<int>(tensor.dtype()));
  ToProto(PartialShape{tensor.shape()}, *framed.head_.mutable_shape());
  TY_ASSIGN_OR_RETURN(framed.content_, tensor.dtype() == DType::kString
                                           ? PackText(tensor.values<absl::string_view>(), allocator)
                                           : tensor);
  return framed;
}

size_t FramedTensor::length() const {
  const size_t bytes = content_.data_bytes();
  return head_.ByteSizeLong() + (bytes > 0 ? FrameWriter::HeaderBytes(kContent, bytes) + bytes : 0);
}

void FramedTensor::AddTo(FrameWriter& frame, int field) const {
  frame.AddHeader(field, length());
  frame.AddMessage(head_, nullptr);
  if (content_.data_bytes() == 0) return;
  frame.AddHeader(kContent, content_.data_bytes());
  frame.AddData(content_);
}

}  // namespace tensoryard
