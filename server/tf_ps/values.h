// Converts tensors and resource handles to and from TensorFlow's wire format.
#pragma once

#include <string>
#include <vector>

#include "server/tf_ps/host.h"
#include "wire/graph_framing.h"

namespace tensoryard::tf_ps {

// Estimate the bytes touched by decoding `proto` or encoding `values`, for Host::Run.
int64_t CostOf(const graph::Tensor& proto);
int64_t CostOf(absl::Span<const GraphValue> values);

// Decodes a tensor or a handle. A handle must be on `device`. A private one is given `scope`, so a
// program can name only its own private resources.
absl::StatusOr<GraphValue> Decode(const graph::Tensor& proto, const std::string& device,
                                  uint64_t scope, const Allocator& allocator);

// Encodes the values of one reply. Fails if together they exceed the message limit.
absl::StatusOr<std::vector<FramedTensor>> Encode(const Host& host,
                                                 absl::Span<const GraphValue> values,
                                                 absl::string_view device);

// Encodes `value` as the Transfer that answers a RecvTensor request for `key`.
absl::Status EncodeTransfer(const Host& host, const GraphValue& value, absl::string_view key,
                            grpc::ByteBuffer& reply);

void AddShapes(const GraphValues& values, google::protobuf::RepeatedPtrField<graph::Shape>& shapes);

}  // namespace tensoryard::tf_ps
