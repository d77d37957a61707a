#include "client/cli/formats/safetensors_header.h"

#include <vector>

#include "base/text.h"
#include "nlohmann/json.hpp"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

using nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int64_t kLengthBytes = sizeof(uint64_t);

// The format has no complex128. It is stored as float64 pairs, and marked in the metadata.
constexpr char kMetadata[] = "__metadata__";
constexpr char kComplexMark[] = "tensoryard.complex128";
// Metadata can only be text, so this is JSON within JSON.
constexpr char kSettings[] = "tensoryard.settings";

constexpr std::pair<DType, absl::string_view> kDTypeNames[] = {
    {DType::kBool, "BOOL"},     {DType::kInt8, "I8"},      {DType::kInt16, "I16"},
    {DType::kInt32, "I32"},     {DType::kInt64, "I64"},    {DType::kUint8, "U8"},
    {DType::kUint16, "U16"},    {DType::kUint32, "U32"},   {DType::kUint64, "U64"},
    {DType::kFloat16, "F16"},   {DType::kFloat32, "F32"},  {DType::kFloat64, "F64"},
    {DType::kBfloat16, "BF16"}, {DType::kComplex64, "C64"}};

absl::StatusOr<StoredArray> ParseEntry(const json& entry, int64_t data_start, int64_t file_size) {
  const auto dtype_name = entry.at("dtype").get<std::string>();
  const auto [begin, end] = entry.at("data_offsets").get<std::pair<int64_t, int64_t>>();
  StoredArray tensor = {Invalid("its dtype %s is not supported", Quote(dtype_name)),
                        ToShape(entry.at("shape").get<std::vector<int64_t>>())};
  for (const auto& [dtype, name] : kDTypeNames) {
    if (name == dtype_name) tensor.dtype = dtype;
  }
  TY_RETURN_IF_ERROR(CheckShape(tensor.shape));
  if (begin < 0 || end < begin || end > file_size - data_start) {
    return absl::DataLossError("it reaches past the end of the file, which may be cut short");
  }
  if (tensor.dtype.ok() && end - begin != NumElements(tensor.shape) * ElementSize(*tensor.dtype)) {
    return Invalid("%s does not take %d bytes", SpecString(*tensor.dtype, tensor.shape),
                   end - begin);
  }
  tensor.offset = data_start + begin;
  return tensor;
}

Attrs ParseSettings(const std::string& text) {
  const json object =
      json::parse(text, [](int depth, json::parse_event_t, json&) { return depth <= 2; });
  Attrs settings;
  for (const auto& [name, value] : object.get_ref<const json::object_t&>()) {
    settings[name] = value.is_string()           ? AttrValue(value.get<std::string>())
                     : value.is_array()          ? AttrValue(value.get<StringList>())
                     : value.is_boolean()        ? AttrValue(value.get<bool>())
                     : value.is_number_integer() ? AttrValue(value.get<int64_t>())
                                                 : AttrValue(value.get<double>());
  }
  return settings;
}

std::string EncodeSettings(const Attrs& settings) {
  json object = json::object();
  for (const auto& [name, value] : settings) {
    if (const auto* text = std::get_if<std::string>(&value)) object[name] = *text;
    if (const auto* texts = std::get_if<StringList>(&value)) object[name] = *texts;
    if (const auto* flag = std::get_if<bool>(&value)) object[name] = *flag;
    if (const auto* integer = std::get_if<int64_t>(&value)) object[name] = *integer;
    if (const auto* number = std::get_if<double>(&value)) object[name] = *number;
  }
  return object.dump();
}

}  // namespace

absl::StatusOr<StoredArrays> ReadSafetensorsHeader(const std::shared_ptr<InputFile>& file) {
  uint64_t length = 0;
  if (!file->ReadAllAt(0, kLengthBytes, &length).ok() || length > kMaxHeaderBytes ||
      static_cast<int64_t>(length) > file->size() - kLengthBytes) {
    return Invalid("it is not a safetensors file, or is cut short: its header does not fit");
  }
  std::string text(length, '\0');
  TY_RETURN_IF_ERROR(file->ReadAllAt(kLengthBytes, std::ssize(text), text.data()));
  try {
    // A valid header nests no deeper than a tensor's shape, so discard anything deeper.
    const auto shallow = [](int depth, json::parse_event_t, json&) { return depth <= 3; };
    const json root = json::parse(text, shallow);
    StoredArrays stored;
    auto& header = stored.arrays;
    for (const auto& [name, entry] : root.get_ref<const json::object_t&>()) {
      if (name == kMetadata) continue;
      TY_ASSIGN_OR_RETURN(header[name],
                          Annotate(ParseEntry(entry, kLengthBytes + length, file->size()),
                                   "tensor " + Quote(name)));
      header[name].open = [file] { return file; };
    }
    if (root.contains(kMetadata) && root[kMetadata].contains(kComplexMark)) {
      const auto pairs = header.find(root[kMetadata][kComplexMark].get<std::string>());
      if (pairs != header.end() && pairs->second.dtype == absl::StatusOr<DType>(DType::kFloat64) &&
          !pairs->second.shape.empty() && pairs->second.shape.back() == 2) {
        pairs->second.dtype = DType::kComplex128;
        pairs->second.shape.pop_back();
      }
    }
    if (root.contains(kMetadata) && root[kMetadata].contains(kSettings)) {
      stored.settings = ParseSettings(root[kMetadata][kSettings].get<std::string>());
    }
    return stored;
  } catch (const json::exception& error) {
    return Invalid("its safetensors header is malformed: %s", Quote(error.what()));
  }
}

int64_t EncodedHeaderBytes(const Attrs& settings) {
  constexpr int64_t kPageBytes = 4096;
  return (std::ssize(json(EncodeSettings(settings)).dump()) / kPageBytes + 2) * kPageBytes;
}

int64_t EncodedHeaderBytes(const StoredArrays& header) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : header.arrays)
    bytes += std::ssize(json(name).dump()) + 96 + 20 * std::ssize(tensor.shape);
  return EncodedHeaderBytes(header.settings) + bytes / 64 * 64;
}

std::string EncodeHeader(const StoredArrays& header, int64_t header_bytes) {
  json root = json::object();
  if (!header.settings.empty()) root[kMetadata][kSettings] = EncodeSettings(header.settings);
  for (const auto& [name, tensor] : header.arrays) {
    DType stored = *tensor.dtype;
    std::vector<int64_t> shape(tensor.shape.begin(), tensor.shape.end());
    if (stored == DType::kComplex128) {
      stored = DType::kFloat64;
      shape.push_back(2);
      root[kMetadata][kComplexMark] = name;
    }
    const int64_t begin = tensor.offset - header_bytes;
    root[name] = {{"shape", shape},
                  {"data_offsets", {begin, begin + NumElements(shape) * ElementSize(stored)}}};
    for (const auto& [dtype, dtype_name] : kDTypeNames) {
      if (dtype == stored) root[name]["dtype"] = std::string(dtype_name);
    }
  }
  const uint64_t length = header_bytes - kLengthBytes;
  std::string bytes =
      std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + root.dump();
  bytes.resize(header_bytes, ' ');
  return bytes;
}

}  // namespace tensoryard::cli
