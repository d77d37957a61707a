#include "wire/conversion.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/text.h"
#include "tensor/dispatch.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

// The type of the numbers that make up a T: itself, or one part of a complex number.
template <typename T>
using Part = typename Eigen::NumTraits<T>::Real;

template <typename T>
constexpr int64_t kPartsPerElement = ComplexElement<T> ? 2 : 1;

int64_t TypedCount(const v1::Tensor& proto) {
  return int64_t{proto.floats_size()} + proto.doubles_size() + proto.ints_size() +
         proto.uints_size() + proto.bools_size() + proto.strings_size() + proto.blobs_size();
}

// Returns `use(name, field, mutable_field)`, given the accessors of T's typed field.
template <typename T, typename Use>
auto WithNumberField(Use use) {
  using Proto = v1::Tensor;
  if constexpr (std::is_same_v<T, bool>) {
    return use(
        "bools", [](const Proto& p) { return &p.bools(); }, &Proto::mutable_bools);
  } else if constexpr (IntegerElement<T> && std::is_signed_v<T>) {
    return use(
        "ints", [](const Proto& p) { return &p.ints(); }, &Proto::mutable_ints);
  } else if constexpr (IntegerElement<T>) {
    return use(
        "uints", [](const Proto& p) { return &p.uints(); }, &Proto::mutable_uints);
  } else if constexpr (std::is_same_v<Part<T>, double>) {
    return use(
        "doubles", [](const Proto& p) { return &p.doubles(); }, &Proto::mutable_doubles);
  } else {
    return use(
        "floats", [](const Proto& p) { return &p.floats(); }, &Proto::mutable_floats);
  }
}

// Allocates only once the typed field `name`, with `count` entries, is known to fill the tensor.
absl::StatusOr<Tensor> AllocateFor(const v1::Tensor& proto, DType dtype, absl::string_view name,
                                   int64_t count, const Allocator& allocator) {
  if (count != TypedCount(proto)) {
    return Invalid("%s elements belong in \"%s\" alone", DTypeName(dtype), name);
  }
  const int64_t expected = NumElements(proto.shape()) * (IsComplex(dtype) ? 2 : 1);
  if (count != expected) {
    return Invalid("for %s, \"%s\" must have length %d, got %d", SpecString(dtype, proto.shape()),
                   name, expected, count);
  }
  return Tensor::Allocate(dtype, proto.shape(), allocator);
}

template <typename T>
absl::StatusOr<Tensor> FromTyped(const v1::Tensor& proto, const Allocator& allocator) {
  constexpr DType kDType = DTypeOf<T>::kValue;
  return WithNumberField<T>([&](const char* name, auto get, auto) -> absl::StatusOr<Tensor> {
    const auto& field = *get(proto);
    TY_ASSIGN_OR_RETURN(Tensor tensor, AllocateFor(proto, kDType, name, field.size(), allocator));
    auto* out = reinterpret_cast<Part<T>*>(tensor.mutable_data());
    for (const auto number : field) {
      if constexpr (IntegerElement<T>) {
        if (!std::in_range<T>(number)) {
          return Invalid("%d is out of range for %s", number, DTypeName(kDType));
        }
      }
      *out++ = static_cast<Part<T>>(number);
    }
    return tensor;
  });
}

template <>
absl::StatusOr<Tensor> FromTyped<absl::string_view>(const v1::Tensor& proto,
                                                    const Allocator& allocator) {
  const bool is_text = proto.blobs().empty();
  const auto& field = is_text ? proto.strings() : proto.blobs();
  TY_ASSIGN_OR_RETURN(
      Tensor tensor,
      AllocateFor(proto, DType::kString, is_text ? "strings" : "blobs", field.size(), allocator));
  std::copy(field.begin(), field.end(), tensor.mutable_values<absl::string_view>().begin());
  return std::move(tensor).OwnText(allocator);
}

template <typename T>
void ToTyped(const Tensor& tensor, v1::Tensor& proto) {
  WithNumberField<T>([&](const char*, auto, auto get_mutable) {
    auto& field = *(proto.*get_mutable)();
    using Number = typename std::decay_t<decltype(field)>::value_type;
    const auto* parts = reinterpret_cast<const Part<T>*>(tensor.data());
    const int64_t count = tensor.size() * kPartsPerElement<T>;
    field.Reserve(static_cast<int>(count));
    for (int64_t i = 0; i < count; ++i) field.AddAlreadyReserved(static_cast<Number>(parts[i]));
  });
}

template <>
void ToTyped<absl::string_view>(const Tensor& tensor, v1::Tensor& proto) {
  const auto texts = tensor.values<absl::string_view>();
  auto& field =
      std::ranges::all_of(texts, IsUtf8) ? *proto.mutable_strings() : *proto.mutable_blobs();
  for (const absl::string_view text : texts) field.Add(std::string(text));
}

struct AttrEncoder {
  void operator()(const std::string& text) { proto.set_string_value(text); }
  void operator()(int64_t number) { proto.set_int_value(number); }
  void operator()(double number) { proto.set_float_value(number); }
  void operator()(bool flag) { proto.set_bool_value(flag); }
  void operator()(DType dtype) { proto.set_dtype(static_cast<v1::DataType>(dtype)); }
  void operator()(const PartialShape& shape) { Set(shape, *proto.mutable_shape()); }
  void operator()(const Bytes& bytes) { proto.set_bytes_value(bytes.data); }
  void operator()(const IntList& numbers) {
    proto.mutable_int_list()->mutable_values()->Assign(numbers.begin(), numbers.end());
  }
  void operator()(const ShapeList& shapes) {
    v1::ShapeList& list = *proto.mutable_shape_list();
    for (const PartialShape& shape : shapes) Set(shape, *list.add_values());
  }
  void operator()(const DTypeList& dtypes) {
    v1::DataTypeList& list = *proto.mutable_dtype_list();
    for (const DType dtype : dtypes) list.add_values(static_cast<v1::DataType>(dtype));
  }
  void operator()(const StringList& texts) {
    proto.mutable_string_list()->mutable_values()->Assign(texts.begin(), texts.end());
  }

  static void Set(const PartialShape& shape, v1::Shape& target) {
    target.mutable_dims()->Assign(shape.dims.begin(), shape.dims.end());
    target.set_unknown_rank(shape.unknown_rank);
  }

  v1::AttrValue& proto;
};

}  // namespace

absl::StatusOr<Tensor> FromProto(const v1::Tensor& proto, const Attachments& attachments,
                                 const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(const DType dtype, DTypeFromNumber(proto.dtype()));
  TY_RETURN_IF_ERROR(CheckShape(proto.shape()));
  const std::string& data = proto.data();
  if (int{proto.has_attachment()} + int{!data.empty()} + int{TypedCount(proto) > 0} > 1) {
    return Invalid("a tensor's elements belong in just one of data, attachment and a typed field");
  }
  if (proto.has_attachment()) {
    if (proto.attachment() >= attachments.size()) {
      return Invalid("attachment %d does not exist; the message has %d", proto.attachment(),
                     attachments.size());
    }
    return Tensor::Unpack(dtype, proto.shape(), attachments[proto.attachment()], allocator);
  }
  if (data.empty()) {
    return Dispatch(dtype, [&]<typename T>() { return FromTyped<T>(proto, allocator); });
  }
  TY_ASSIGN_OR_RETURN(Tensor packed,
                      Tensor::Allocate(DType::kUint8, {std::ssize(data)}, allocator));
  std::memcpy(packed.mutable_data(), data.data(), data.size());
  return Tensor::Unpack(dtype, proto.shape(), packed, allocator);
}

absl::Status ToProto(const Tensor& tensor, v1::TensorEncoding encoding, const Allocator& allocator,
                     v1::Tensor& proto, Attachments& attachments) {
  proto.set_dtype(static_cast<v1::DataType>(tensor.dtype()));
  proto.mutable_shape()->Assign(tensor.shape().begin(), tensor.shape().end());
  if (encoding == v1::TYPED) {
    Dispatch(tensor.dtype(), [&]<typename T>() { ToTyped<T>(tensor, proto); });
    return absl::OkStatus();
  }
  TY_ASSIGN_OR_RETURN(Tensor packed, tensor.Pack(allocator));
  if (encoding == v1::ATTACHED) {
    proto.set_attachment(attachments.size());
    attachments.push_back(std::move(packed));
  } else {
    proto.set_data(reinterpret_cast<const char*>(packed.data()), packed.size());
  }
  return absl::OkStatus();
}

absl::Status ToProto(const TensorList& list, v1::TensorEncoding encoding,
                     const Allocator& allocator, v1::TensorList& proto, Attachments& attachments) {
  for (const Tensor& tensor : list) {
    TY_RETURN_IF_ERROR(ToProto(tensor, encoding, allocator, *proto.add_tensors(), attachments));
  }
  return absl::OkStatus();
}

int64_t EncodedBytesBound(const Value& value, v1::TensorEncoding encoding) {
  constexpr int64_t kFraming = 64;
  constexpr int64_t kLongestVarint = 10;
  if (const auto* handle = std::get_if<Handle>(&value)) {
    return kFraming + handle->container.size() + handle->name.size() + handle->kind.size();
  }
  if (const auto* list = std::get_if<TensorList>(&value)) {
    int64_t bytes = kFraming;
    for (const Tensor& tensor : *list) bytes += EncodedBytesBound(tensor, encoding);
    return bytes;
  }
  const auto& tensor = std::get<Tensor>(value);
  // A typed element outgrows its packed form by at most a varint's worth.
  const bool same_when_typed = tensor.dtype() == DType::kFloat32 ||
                               tensor.dtype() == DType::kFloat64 || IsComplex(tensor.dtype());
  const int64_t varints =
      tensor.rank() + (encoding == v1::TYPED && !same_when_typed ? tensor.size() : 0);
  return kFraming + tensor.PackedBytes() + varints * kLongestVarint;
}

Handle FromProto(const v1::ResourceRef& proto) {
  return {.container = proto.container(),
          .name = proto.name(),
          .kind = proto.kind(),
          .incarnation = proto.incarnation(),
          .scope = proto.scope()};
}

void ToProto(const Handle& handle, v1::ResourceRef& proto) {
  proto.set_container(handle.container);
  proto.set_name(handle.name);
  proto.set_kind(handle.kind);
  proto.set_incarnation(handle.incarnation);
  proto.set_scope(handle.scope);
}

absl::StatusOr<AttrValue> FromProto(const v1::AttrValue& proto) {
  switch (proto.value_case()) {
    case v1::AttrValue::kStringValue:
      return proto.string_value();
    case v1::AttrValue::kIntValue:
      return proto.int_value();
    case v1::AttrValue::kFloatValue:
      return proto.float_value();
    case v1::AttrValue::kBoolValue:
      return proto.bool_value();
    case v1::AttrValue::kDtype:
      return DTypeFromNumber(proto.dtype());
    case v1::AttrValue::kShape:
      return PartialShape{ToShape(proto.shape().dims()), proto.shape().unknown_rank()};
    case v1::AttrValue::kDtypeList: {
      DTypeList dtypes;
      for (const int number : proto.dtype_list().values()) {
        TY_ASSIGN_OR_RETURN(dtypes.emplace_back(), DTypeFromNumber(number));
      }
      return dtypes;
    }
    case v1::AttrValue::kStringList:
      return StringList(proto.string_list().values().begin(), proto.string_list().values().end());
    case v1::AttrValue::kBytesValue:
      return Bytes{proto.bytes_value()};
    case v1::AttrValue::kIntList:
      return IntList(proto.int_list().values().begin(), proto.int_list().values().end());
    case v1::AttrValue::kShapeList: {
      ShapeList shapes;
      for (const v1::Shape& shape : proto.shape_list().values()) {
        shapes.push_back({ToShape(shape.dims()), shape.unknown_rank()});
      }
      return shapes;
    }
    case v1::AttrValue::VALUE_NOT_SET:
      break;
  }
  return Invalid("no value is set");
}

void ToProto(const AttrValue& value, v1::AttrValue& proto) {
  std::visit(AttrEncoder{proto}, value);
}

absl::StatusOr<ResourceInfo> FromProto(const v1::ResourceInfo& proto) {
  ResourceInfo info{
      .handle = FromProto(proto.resource()), .size = proto.size(), .bytes = proto.bytes()};
  for (const auto& [from, to] :
       {std::pair(&proto.spec(), &info.spec), {&proto.state(), &info.state}}) {
    for (const auto& [name, value] : *from) {
      // A newer daemon may describe a resource with a type of value that is unknown here.
      if (value.value_case() == v1::AttrValue::VALUE_NOT_SET) continue;
      TY_ASSIGN_OR_RETURN((*to)[name], FromProto(value));
    }
  }
  return info;
}

void ToProto(const ResourceInfo& info, v1::ResourceInfo& proto) {
  ToProto(info.handle, *proto.mutable_resource());
  for (const auto& [name, value] : info.spec) ToProto(value, (*proto.mutable_spec())[name]);
  for (const auto& [name, value] : info.state) ToProto(value, (*proto.mutable_state())[name]);
  proto.set_size(info.size);
  proto.set_bytes(info.bytes);
}

absl::StatusOr<Value> FromProto(const v1::Value& proto, const Attachments& attachments,
                                const Allocator& allocator) {
  if (proto.has_resource()) return Value(FromProto(proto.resource()));
  if (proto.has_tensor_list()) {
    TensorList list;
    for (const v1::Tensor& tensor : proto.tensor_list().tensors()) {
      TY_ASSIGN_OR_RETURN(list.emplace_back(), FromProto(tensor, attachments, allocator));
    }
    return Value(std::move(list));
  }
  return FromProto(proto.tensor(), attachments, allocator);
}

absl::Status ToProto(const Value& value, v1::TensorEncoding encoding, const Allocator& allocator,
                     v1::Value& proto, Attachments& attachments) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) {
    return ToProto(*tensor, encoding, allocator, *proto.mutable_tensor(), attachments);
  }
  if (const auto* list = std::get_if<TensorList>(&value)) {
    return ToProto(*list, encoding, allocator, *proto.mutable_tensor_list(), attachments);
  }
  ToProto(std::get<Handle>(value), *proto.mutable_resource());
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Durability>> FromProto(v1::Durability proto) {
  if (!v1::Durability_IsValid(proto)) {
    return Invalid("a durability is MEMORY, JOURNAL or SYNC, got %d", static_cast<int>(proto));
  }
  if (proto == v1::DURABILITY_UNSPECIFIED) return std::nullopt;
  return static_cast<Durability>(proto);
}

v1::Durability ToProto(std::optional<Durability> durability) {
  return durability ? static_cast<v1::Durability>(*durability) : v1::DURABILITY_UNSPECIFIED;
}

ContainerInfo FromProto(const v1::ContainerInfo& proto) {
  return {.name = proto.name(),
          .resource_count = proto.resource_count(),
          .bytes = proto.bytes(),
          .durability = static_cast<Durability>(proto.durability()),
          .has_own_durability = proto.has_own_durability()};
}

void ToProto(const ContainerInfo& info, v1::ContainerInfo& proto) {
  proto.set_name(info.name);
  proto.set_resource_count(info.resource_count);
  proto.set_bytes(info.bytes);
  proto.set_durability(ToProto(info.durability));
  proto.set_has_own_durability(info.has_own_durability);
}

BackupInfo FromProto(const v1::BackupInfo& proto) {
  return {proto.container(), proto.resource_count(), proto.file_bytes()};
}

void ToProto(const BackupInfo& info, v1::BackupInfo& proto) {
  proto.set_container(info.container);
  proto.set_resource_count(info.resource_count);
  proto.set_file_bytes(info.file_bytes);
}

}  // namespace tensoryard
