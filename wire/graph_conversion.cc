#include "wire/graph_conversion.h"

#include <algorithm>
#include <cstring>

#include "tensor/status.h"
#include "wire/message_weight.h"

namespace tensoryard {
namespace {

// Copies `list` into `tensor`, repeating the last element if the list is short, as TensorFlow does.
// One element consists of `parts` values of type T.
template <typename T, typename List>
absl::Status Fill(const List& list, Tensor& tensor, int64_t parts = 1) {
  const int64_t count = tensor.size() * parts;
  if (list.size() > count || list.size() % parts != 0) {
    return Invalid("%s cannot be made of %d values", tensor.spec(), list.size());
  }
  T* const out = reinterpret_cast<T*>(tensor.mutable_data());
  std::ranges::transform(list, out, [](const auto& value) { return static_cast<T>(value); });
  for (int64_t i = list.size(); i < count && !list.empty(); ++i) out[i] = out[i - parts];
  return absl::OkStatus();
}

absl::Status FillFromList(const graph::Tensor& proto, Tensor& tensor) {
  switch (tensor.dtype()) {
    using enum DType;
    // clang-format off
    case kBool: return Fill<bool>(proto.bools(), tensor);
    case kInt8: case kUint8: return Fill<uint8_t>(proto.int32s(), tensor);
    case kInt16: case kUint16: return Fill<uint16_t>(proto.int32s(), tensor);
    case kInt32: return Fill<int32_t>(proto.int32s(), tensor);
    case kInt64: return Fill<int64_t>(proto.int64s(), tensor);
    case kUint32: return Fill<uint32_t>(proto.uint32s(), tensor);
    case kUint64: return Fill<uint64_t>(proto.uint64s(), tensor);
    case kFloat16: case kBfloat16: return Fill<uint16_t>(proto.half_bits(), tensor);
    case kFloat32: return Fill<float>(proto.floats(), tensor);
    case kFloat64: return Fill<double>(proto.doubles(), tensor);
    case kComplex64: return Fill<float>(proto.complex64_parts(), tensor, 2);
    case kComplex128: return Fill<double>(proto.complex128_parts(), tensor, 2);
    case kString: return Fill<absl::string_view>(proto.strings(), tensor);
      // clang-format on
  }
  return absl::OkStatus();
}

bool FillFromContent(absl::string_view content, Tensor& tensor) {
  if (tensor.dtype() != DType::kString) {
    if (std::ssize(content) != tensor.data_bytes()) return false;
    std::memcpy(tensor.mutable_data(), content.data(), content.size());
    return tensor.dtype() != DType::kBool ||
           std::ranges::all_of(content, [](char c) { return c == 0 || c == 1; });
  }
  // The content is all the lengths, as varints, followed by all the text. The first loop stores
  // each length in a placeholder view, and the second points the views at their text.
  auto lengths = Reading(content);
  for (absl::string_view& text : tensor.mutable_values<absl::string_view>()) {
    uint32_t length = 0;
    if (!lengths.ReadVarint32(&length) || length > content.size()) return false;
    text = content.substr(0, length);
  }
  content.remove_prefix(lengths.CurrentPosition());
  for (absl::string_view& text : tensor.mutable_values<absl::string_view>()) {
    if (text.size() > content.size()) return false;
    text = content.substr(0, text.size());
    content.remove_prefix(text.size());
  }
  return content.empty();
}

}  // namespace

absl::StatusOr<Tensor> FromProto(const graph::Tensor& proto, const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(const DType dtype, DTypeFromNumber(proto.dtype()));
  TY_ASSIGN_OR_RETURN(Tensor tensor,
                      Tensor::Zeros(dtype, FromProto(proto.shape()).dims, allocator));
  if (proto.content().empty()) {
    TY_RETURN_IF_ERROR(FillFromList(proto, tensor));
  } else if (!FillFromContent(proto.content(), tensor)) {
    return Invalid("these %d bytes are no %s", proto.content().size(), tensor.spec());
  }
  return std::move(tensor).OwnText(allocator);
}

void ToProto(const Tensor& tensor, graph::Tensor& proto) {
  proto.set_dtype(static_cast<int>(tensor.dtype()));
  ToProto(PartialShape{tensor.shape()}, *proto.mutable_shape());
  if (tensor.dtype() != DType::kString)
    return proto.set_content(tensor.data(), tensor.data_bytes());
  for (const absl::string_view text : tensor.values<absl::string_view>()) {
    proto.add_strings(text.data(), text.size());
  }
}

PartialShape FromProto(const graph::Shape& proto) {
  PartialShape shape = {.unknown_rank = proto.unknown_rank()};
  for (const auto& axis : proto.axes()) shape.dims.push_back(axis.size());
  return shape;
}

void ToProto(const PartialShape& shape, graph::Shape& proto) {
  proto.set_unknown_rank(shape.unknown_rank);
  for (const int64_t size : shape.dims) proto.add_axes()->set_size(size);
}

absl::StatusOr<AttrValue> FromProto(const graph::Attr& proto, AttrType type) {
  const graph::Attr::List& list = proto.list();
  if (type == AttrType::kString && proto.has_string_value()) return proto.string_value();
  if (type == AttrType::kBytes && proto.has_string_value()) return Bytes{proto.string_value()};
  if (type == AttrType::kInt && proto.has_int_value()) return proto.int_value();
  if (type == AttrType::kFloat && proto.has_float_value()) return double{proto.float_value()};
  if (type == AttrType::kBool && proto.has_bool_value()) return proto.bool_value();
  if (type == AttrType::kDType && proto.has_dtype()) return DTypeFromNumber(proto.dtype());
  if (type == AttrType::kShape && proto.has_shape()) return FromProto(proto.shape());
  if (!proto.has_list() || type < AttrType::kDTypeList || type > AttrType::kShapeList)
    return Invalid("expected a %s", AttrTypeName(type));
  if (type == AttrType::kStringList)
    return StringList(list.strings().begin(), list.strings().end());
  if (type == AttrType::kIntList) return IntList(list.ints().begin(), list.ints().end());
  if (type == AttrType::kShapeList) {
    ShapeList shapes;
    for (const graph::Shape& shape : list.shapes()) shapes.push_back(FromProto(shape));
    return shapes;
  }
  DTypeList dtypes;
  for (const int number : list.dtypes()) {
    TY_ASSIGN_OR_RETURN(dtypes.emplace_back(), DTypeFromNumber(number));
  }
  return dtypes;
}

}  // namespace tensoryard
