// The header of a safetensors file: eight bytes of length, then JSON.
#pragma once

#include <cstdint>
#include <cstdio>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "tensor/value.h"

namespace tensoryard::cli {

// A string tensor NAME is stored as these two: a uint32 of its shape, and a uint8 vector.
inline constexpr char kLengthsSuffix[] = ".lengths";
inline constexpr char kBytesSuffix[] = ".bytes";

struct StoredTensor {
  absl::StatusOr<DType> dtype;  // Never kString. An error for one that tensoryard lacks.
  Shape shape;
  int64_t offset = 0;  // From the start of the file.
};
using SafetensorsHeader = std::map<std::string, StoredTensor>;

// Checks that every tensor lies within the file. `settings` gets those of the table, if it has any.
absl::StatusOr<SafetensorsHeader> ReadHeader(FILE* file, Attrs& settings);

// The bytes that EncodeHeader gives, whatever the sizes.
inline constexpr int64_t kEncodedHeaderBytes = 8192;
std::string EncodeHeader(const SafetensorsHeader& header, const Attrs& settings);

}  // namespace tensoryard::cli
