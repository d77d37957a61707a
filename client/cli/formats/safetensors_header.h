// The header of a safetensors file: eight bytes of length, then JSON.
#pragma once

#include <cstdint>
#include <cstdio>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "tensor/value.h"

namespace tensoryard::cli {

// A string tensor NAME is stored as two tensors: NAME.lengths, a uint32 tensor of the same shape,
// and NAME.bytes, a uint8 vector.
inline constexpr char kLengthsSuffix[] = ".lengths";
inline constexpr char kBytesSuffix[] = ".bytes";

struct StoredTensor {
  absl::StatusOr<DType> dtype;  // Never kString. An error if tensoryard has no such dtype.
  Shape shape;
  int64_t offset = 0;  // From the start of the file.
};
using SafetensorsHeader = std::map<std::string, StoredTensor>;

// Reads the header, and checks that every tensor lies within the file. Sets `settings` to the
// table's settings, if the file has any.
absl::StatusOr<SafetensorsHeader> ReadHeader(FILE* file, Attrs& settings);

// EncodeHeader always pads to this size, so that a writer can leave room and fill it in last.
inline constexpr int64_t kEncodedHeaderBytes = 8192;
std::string EncodeHeader(const SafetensorsHeader& header, const Attrs& settings);

}  // namespace tensoryard::cli
