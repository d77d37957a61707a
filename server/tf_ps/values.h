// A program's values, to and from TensorFlow's wire form.
#pragma once

#include <string>
#include <vector>

#include "server/tf_ps/host.h"
#include "wire/graph_framing.h"

namespace tensoryard::tf_ps {

// Roughly the bytes that decoding it, or encoding it, touches.
int64_t CostOf(const graph::Tensor& proto);
int64_t CostOf(absl::Span<const GraphValue> values);

// A handle must be one of `device`, and if it is private it is taken to be of `scope`.
absl::StatusOr<GraphValue> Decode(const graph::Tensor& proto, const std::string& device,
                                  uint64_t scope, const Allocator& allocator);

// For one reply, whose limit they must fit together.
absl::StatusOr<std::vector<FramedTensor>> Encode(const Host& host,
                                                 absl::Span<const GraphValue> values,
                                                 absl::string_view device);

// The Transfer that answers a request for `key`.
absl::Status EncodeTransfer(const Host& host, const GraphValue& value, absl::string_view key,
                            grpc::ByteBuffer& reply);

void AddShapes(const GraphValues& values, google::protobuf::RepeatedPtrField<graph::Shape>& shapes);

}  // namespace tensoryard::tf_ps
