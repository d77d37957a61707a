// Conversion between values and their tensoryard.v1 messages.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/tensor.h"
#include "tensor/value.h"
#include "tensoryard/v1/backups.pb.h"
#include "tensoryard/v1/ops.pb.h"
#include "tensoryard/v1/resources.pb.h"
#include "tensoryard/v1/values.pb.h"

namespace tensoryard {

// The `attachments` of one message, each a uint8 vector.
using Attachments = std::vector<Tensor>;

// Reads a tensor whose elements are in a typed field, in `data` or in an attachment, and checks
// them against the dtype and shape.
absl::StatusOr<Tensor> FromProto(const v1::Tensor& proto, const Attachments& attachments,
                                 const Allocator& allocator);
// Writes tensors in the given encoding. With ATTACHED, the elements are appended to `attachments`.
absl::Status ToProto(const Tensor& tensor, v1::TensorEncoding encoding, const Allocator& allocator,
                     v1::Tensor& proto, Attachments& attachments);
absl::Status ToProto(const TensorList& list, v1::TensorEncoding encoding,
                     const Allocator& allocator, v1::TensorList& proto, Attachments& attachments);

// An upper bound on the bytes that ToProto adds to a message for `value`.
int64_t EncodedBytesBound(const Value& value, v1::TensorEncoding encoding);

Handle FromProto(const v1::ResourceRef& proto);
void ToProto(const Handle& handle, v1::ResourceRef& proto);

absl::StatusOr<AttrValue> FromProto(const v1::AttrValue& proto);
void ToProto(const AttrValue& value, v1::AttrValue& proto);

absl::StatusOr<ResourceInfo> FromProto(const v1::ResourceInfo& proto);
void ToProto(const ResourceInfo& info, v1::ResourceInfo& proto);

// These use `encoding` and `attachments` for any tensors in the value, as the Tensor overloads do.
absl::StatusOr<Value> FromProto(const v1::Value& proto, const Attachments& attachments,
                                const Allocator& allocator);
absl::Status ToProto(const Value& value, v1::TensorEncoding encoding, const Allocator& allocator,
                     v1::Value& proto, Attachments& attachments);

// std::nullopt corresponds to DURABILITY_UNSPECIFIED.
absl::StatusOr<std::optional<Durability>> FromProto(v1::Durability proto);
v1::Durability ToProto(std::optional<Durability> durability);

ContainerInfo FromProto(const v1::ContainerInfo& proto);
void ToProto(const ContainerInfo& info, v1::ContainerInfo& proto);

BackupInfo FromProto(const v1::BackupInfo& proto);
void ToProto(const BackupInfo& info, v1::BackupInfo& proto);

}  // namespace tensoryard
