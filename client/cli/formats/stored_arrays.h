// Where the arrays of a safetensors, .npy or .npz file are, and how they are stored.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "files/input_file.h"
#include "tensor/value.h"

namespace tensoryard::cli {

struct StoredArray {
  absl::StatusOr<DType> dtype;  // An error if tensoryard has no such dtype.
  Shape shape;
  int64_t offset = 0;  // From the start of the file that `open` gives.
  std::function<absl::StatusOr<std::shared_ptr<InputFile>>()> open;

  // The rest occurs only in NumPy's files.
  bool is_column_major = false;
  bool is_big_endian = false;
  // A string is padded with zeros to `text_bytes`. It is UTF-32, or else plain bytes.
  int64_t text_bytes = 0;
  bool is_utf32 = false;
};

struct StoredArrays {
  std::map<std::string, StoredArray> arrays;
  Attrs settings;  // Of the table that was exported to the file.
};

// The one array of an .npy file is named "values".
absl::StatusOr<StoredArrays> ReadNpyHeader(const std::shared_ptr<InputFile>& file);
// Fails for any other zip archive, and says what that is.
absl::StatusOr<StoredArrays> ReadNpzHeaders(const std::shared_ptr<InputFile>& file);

}  // namespace tensoryard::cli
