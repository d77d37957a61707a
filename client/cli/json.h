// Values as JSON, for --json and for arguments.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"
#include "tensor/value.h"

namespace tensoryard::cli {

using Json = nlohmann::ordered_json;

// The tensor's elements as nested lists. NaN and infinities are strings, a complex number is [real,
// imaginary], and a string that is not UTF-8 is {"base64": ...}.
Json ElementsToJson(const Tensor& tensor);
// The inverse of ElementsToJson, except that it does not read base64. Without a `dtype`, numbers
// become int64 or float32.
absl::StatusOr<Tensor> ElementsFromJson(const Json& json, std::optional<DType> dtype);

Json ToJson(const Tensor& tensor);
Json ToJson(const Handle& handle);
Json ToJson(const AttrValue& value);
Json ToJson(const ContainerInfo& info);
Json ToJson(const ResourceInfo& info);

// Formats `json` on one line, with control characters escaped so that it is safe for a terminal.
std::string Dump(const Json& json);
void PrintJson(const Json& json);

}  // namespace tensoryard::cli
