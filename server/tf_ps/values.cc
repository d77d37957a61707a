#include "server/tf_ps/values.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "base/text.h"
#include "resources/names.h"
#include "tensorflow/tasks.pb.h"

namespace tensoryard::tf_ps {
namespace {

// On the wire, a handle's type name is its kind, with this prefix if the resource is private.
constexpr absl::string_view kPrivate = "private ";

absl::StatusOr<graph::Tensor::Resource> ResourceOf(const graph::Tensor& proto) {
  constexpr size_t kMaxHandleBytes = 64 << 10;
  if (proto.shape().axes_size() == 0 && proto.content().size() <= kMaxHandleBytes) {
    if (proto.resources_size() == 1) return proto.resources(0);
    graph::Tensor::Resource resource;
    auto input = Reading(proto.content());
    if (uint32_t length = 0; input.ReadVarint32(&length) && resource.ParseFromCodedStream(&input))
      return resource;
  }
  return Invalid("a tensor of resources must be a scalar that holds one handle");
}

absl::StatusOr<FramedTensor> Encode(const GraphValue& value, absl::string_view device,
                                    const Allocator& allocator) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) return FramedTensor::Of(*tensor, allocator);
  if (IsDead(value)) return Invalid("a result comes from a branch that was not taken");
  const Handle& handle = *std::get<HandlePtr>(value);
  graph::Tensor proto;
  proto.set_dtype(kResourceDType);
  graph::Tensor::Resource& resource = *proto.add_resources();
  resource.set_device(Printable(device));
  resource.set_container(handle.container);
  resource.set_name(handle.name);
  resource.set_type_name(std::string(handle.scope != 0 ? kPrivate : "") + handle.kind);
  return FramedTensor(std::move(proto));
}

}  // namespace

int64_t CostOf(const graph::Tensor& proto) {
  constexpr int64_t kPlenty = int64_t{1} << 40;
  int64_t bytes = sizeof(float);
  for (const auto& axis : proto.shape().axes())
    bytes = std::min(SaturatingProduct(bytes, std::max<int64_t>(axis.size(), 0)), kPlenty);
  return std::max(bytes, std::ssize(proto.content()));
}

int64_t CostOf(absl::Span<const GraphValue> values) {
  int64_t bytes = 0;
  for (const GraphValue& value : values) {
    const auto* tensor = std::get_if<Tensor>(&value);
    if (tensor != nullptr && tensor->dtype() == DType::kString) bytes += tensor->HeldBytes();
  }
  return bytes;
}

absl::StatusOr<GraphValue> Decode(const graph::Tensor& proto, const std::string& device,
                                  uint64_t scope, const Allocator& allocator) {
  if (proto.dtype() == kVariantDType) {
    return absl::UnimplementedError(
        "tensoryard holds no variant tensors, such as datasets and tensor lists; move what uses "
        "one out of the device scope");
  }
  if (proto.dtype() != kResourceDType) return FromProto(proto, allocator);
  TY_ASSIGN_OR_RETURN(const graph::Tensor::Resource resource, ResourceOf(proto));
  if (resource.device() != device) {
    return Error(absl::StatusCode::kUnimplemented,
                 "the resource %s is on %s, and not in tensoryard; move what uses it out of the "
                 "device scope",
                 Quote(resource.name()), Quote(resource.device()));
  }
  absl::string_view kind = resource.type_name();
  Handle handle = {resource.container(), resource.name()};
  if (absl::ConsumePrefix(&kind, kPrivate)) handle.scope = scope;
  handle.kind = std::string(Truncate(kind, 40));
  TY_ASSIGN_OR_RETURN(handle, Canonical(std::move(handle), ""));
  return std::make_shared<const Handle>(std::move(handle));
}

absl::StatusOr<std::vector<FramedTensor>> Encode(const Host& host,
                                                 absl::Span<const GraphValue> values,
                                                 absl::string_view device) {
  const Allocator allocator = {.budget = &host.manager.budget(),
                               .max_reply_bytes = host.max_message_bytes,
                               .share_of_spare = 1};
  std::vector<FramedTensor> tensors;
  int64_t bytes = 0;
  for (const GraphValue& value : values) {
    TY_ASSIGN_OR_RETURN(FramedTensor tensor, Encode(value, device, allocator));
    bytes += static_cast<int64_t>(tensor.BytesAs(1));
    if (bytes > host.max_message_bytes)
      return MessageTooLarge("reply", bytes, host.max_message_bytes);
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

absl::Status EncodeTransfer(const Host& host, const GraphValue& value, absl::string_view key,
                            grpc::ByteBuffer& reply) {
  FrameWriter frame;
  if (IsDead(value)) {
    tensorflow::Transfer dead;
    dead.set_is_dead(true);
    frame.AddMessage(dead, nullptr);
  } else {
    TY_ASSIGN_OR_RETURN(const auto tensors,
                        Encode(host, {&value, 1}, key.substr(0, key.find(';'))));
    tensors.front().AddTo(frame, tensorflow::Transfer::kTensorFieldNumber);
  }
  std::move(frame).Finish(reply);
  return absl::OkStatus();
}

void AddShapes(const GraphValues& values,
               google::protobuf::RepeatedPtrField<graph::Shape>& shapes) {
  for (const GraphValue& value : values) {
    graph::Shape& shape = *shapes.Add();
    if (const auto* tensor = std::get_if<Tensor>(&value))
      ToProto(PartialShape{tensor->shape()}, shape);
  }
}

}  // namespace tensoryard::tf_ps
