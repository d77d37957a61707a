#include "client/cli/json.h"

#include <algorithm>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "base/text.h"
#include "files/number_text.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

DType PartDType(DType complex) {
  return complex == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}

Json ElementToJson(const Tensor& tensor, int64_t index) {
  if (tensor.dtype() == DType::kBool) return tensor.values<bool>()[index];
  std::string text;
  AppendElement(tensor, index, text);
  if (tensor.dtype() == DType::kString) {
    return IsUtf8(text) ? Json(text) : Json{{"base64", absl::Base64Escape(text)}};
  }
  if (!IsFloating(tensor.dtype())) return Json::parse(text);
  // Convert through the shortest text, so that a float32 of 0.1 does not print as 0.10000000149.
  double number = 0;
  return absl::SimpleAtod(text, &number) && std::isfinite(number) ? Json(number) : Json(text);
}

Json Nest(const Tensor& tensor, Dims shape, int64_t& next) {
  if (shape.empty()) return ElementToJson(tensor, next++);
  Json list = Json::array();
  for (int64_t i = 0; i < shape[0]; ++i) list.push_back(Nest(tensor, shape.subspan(1), next));
  return list;
}

absl::Status Flatten(const Json& json, Dims shape, std::vector<const Json*>& leaves) {
  if (json.is_array() == shape.empty() ||
      (json.is_array() && static_cast<int64_t>(json.size()) != shape[0])) {
    return Invalid("the lists at each depth must be equally long");
  }
  if (shape.empty()) leaves.push_back(&json);
  for (size_t i = 0; !shape.empty() && i < json.size(); ++i) {
    TY_RETURN_IF_ERROR(Flatten(json[i], shape.subspan(1), leaves));
  }
  return absl::OkStatus();
}

DType InferDType(const std::vector<const Json*>& leaves) {
  const auto all = [&](auto test) { return std::ranges::all_of(leaves, test); };
  if (all([](const Json* leaf) { return leaf->is_number_integer(); })) return DType::kInt64;
  if (all([](const Json* leaf) { return leaf->is_boolean(); })) return DType::kBool;
  return all([](const Json* leaf) { return leaf->is_string(); }) ? DType::kString : DType::kFloat32;
}

}  // namespace

Json ElementsToJson(const Tensor& tensor) {
  if (IsComplex(tensor.dtype())) {
    const Tensor pairs =
        Tensor::Unpack(PartDType(tensor.dtype()), {2 * tensor.size()}, *tensor.Pack()).value();
    int64_t next = 0;
    return Nest(pairs, Concat(tensor.shape(), {2}), next);
  }
  // An empty tensor's shape could call for a huge number of empty lists, so print just one.
  if (tensor.size() == 0) return Json::array();
  int64_t next = 0;
  return Nest(tensor, tensor.shape(), next);
}

absl::StatusOr<Tensor> ElementsFromJson(const Json& json, std::optional<DType> dtype) {
  if (dtype && IsComplex(*dtype)) {
    TY_ASSIGN_OR_RETURN(const Tensor pairs, ElementsFromJson(json, PartDType(*dtype)));
    if (pairs.rank() == 0 || pairs.shape().back() != 2) {
      return Invalid("a complex number must be [real, imaginary]");
    }
    return Tensor::Unpack(*dtype, Dims(pairs.shape()).first(pairs.rank() - 1), *pairs.Pack());
  }
  Shape shape;
  for (const Json* list = &json; list->is_array(); list = &list->front()) {
    shape.push_back(static_cast<int64_t>(list->size()));
    if (list->empty()) break;
  }
  TY_RETURN_IF_ERROR(CheckShape(shape));
  std::vector<const Json*> leaves;
  TY_RETURN_IF_ERROR(Flatten(json, shape, leaves));
  TY_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype.value_or(InferDType(leaves)), shape));
  for (size_t i = 0; i < leaves.size(); ++i) {
    const Json& leaf = *leaves[i];
    const std::string text = leaf.is_string()      ? leaf.get<std::string>()
                             : leaf.is_primitive() ? leaf.dump()
                                                   : "{...}";
    if (tensor.dtype() == DType::kString && leaf.is_string()) {
      tensor.mutable_values<absl::string_view>()[i] = leaf.get_ref<const std::string&>();
    } else if (!ParseElement(text, tensor.dtype(),
                             tensor.mutable_data() + i * ElementSize(tensor.dtype()))) {
      return Invalid("%s is not a valid %s", Quote(text), DTypeName(tensor.dtype()));
    }
  }
  return std::move(tensor).OwnText();
}

Json ToJson(const Tensor& tensor) {
  return {{"dtype", ToJson(AttrValue(tensor.dtype()))},
          {"shape", ToJson(AttrValue(PartialShape{tensor.shape()}))},
          {"data", ElementsToJson(tensor)}};
}

Json ToJson(const Handle& handle) {
  return {{"container", handle.container}, {"name", handle.name}, {"kind", handle.kind}};
}

Json ToJson(const AttrValue& value) {
  const auto convert = []<typename T>(const T& held) -> Json {
    if constexpr (std::is_same_v<T, DType>) {
      return std::string(DTypeName(held));
    } else if constexpr (std::is_same_v<T, PartialShape>) {
      if (held.unknown_rank) return nullptr;
      return std::vector<int64_t>(held.dims.begin(), held.dims.end());
    } else if constexpr (std::is_same_v<T, Bytes>) {
      return ElementsToJson(Tensor::Scalar<absl::string_view>(held.data));
    } else if constexpr (std::is_same_v<T, ShapeList> || std::is_same_v<T, DTypeList>) {
      Json list = Json::array();
      for (const auto& item : held) list.push_back(ToJson(AttrValue(item)));
      return list;
    } else {
      return held;
    }
  };
  return std::visit(convert, value);
}

Json ToJson(const ContainerInfo& info) {
  return {{"name", info.name},
          {"resource_count", info.resource_count},
          {"bytes", info.bytes},
          {"durability", std::string(DurabilityName(info.durability))},
          {"has_own_durability", info.has_own_durability}};
}

Json ToJson(const ResourceInfo& info) {
  Json json = ToJson(info.handle);
  json["spec"] = Json::object();
  for (const auto& [name, value] : info.spec) json["spec"][name] = ToJson(value);
  json["size"] = info.size;
  json["bytes"] = info.bytes;
  for (const auto& [name, value] : info.state) json["state"][name] = ToJson(value);
  return json;
}

std::string Dump(const Json& json) {
  const std::string text = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  // The JSON library escapes DEL and the C1 controls only when it escapes all non-ASCII text.
  return HasControlCharacter(text) ? json.dump(-1, ' ', true, Json::error_handler_t::replace)
                                   : text;
}

void PrintJson(const Json& json) { absl::PrintF("%s\n", Dump(json)); }

}  // namespace tensoryard::cli
