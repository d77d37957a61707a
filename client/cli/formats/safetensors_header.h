// The header of a safetensors file: eight bytes of length, then JSON.
#pragma once

#include <cstdint>
#include <string>

#include "client/cli/formats/stored_arrays.h"

namespace tensoryard::cli {

// A string tensor NAME is stored as two tensors: NAME.lengths, a uint32 tensor of the same shape,
// and NAME.bytes, a uint8 vector.
inline constexpr char kLengthsSuffix[] = ".lengths";
inline constexpr char kBytesSuffix[] = ".bytes";

// Reads the header, and checks that every tensor lies within the file.
absl::StatusOr<StoredArrays> ReadSafetensorsHeader(const std::shared_ptr<InputFile>& file);

// A size to which EncodeHeader can pad the header of a table with these settings, so that a writer
// can leave room and fill it in last.
int64_t EncodedHeaderBytes(const Attrs& settings);
// Like that, with room for any number of tensors.
int64_t EncodedHeaderBytes(const StoredArrays& header);
std::string EncodeHeader(const StoredArrays& header, int64_t header_bytes);

}  // namespace tensoryard::cli
