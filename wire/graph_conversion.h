// Converts tensors, shapes and attributes to and from TensorFlow's protobuf messages.
#pragma once

#include "absl/status/statusor.h"
#include "tensor/value.h"
#include "tensoryard/v1/graph.pb.h"

namespace tensoryard {

namespace graph = v1::graph;

inline constexpr int kResourceDType = 20;
inline constexpr int kVariantDType = 21;

absl::StatusOr<Tensor> FromProto(const graph::Tensor& proto, const Allocator& allocator);
void ToProto(const Tensor& tensor, graph::Tensor& proto);

PartialShape FromProto(const graph::Shape& proto);
void ToProto(const PartialShape& shape, graph::Shape& proto);

// The value of `proto` as an attribute of `type`.
absl::StatusOr<AttrValue> FromProto(const graph::Attr& proto, AttrType type);

}  // namespace tensoryard
