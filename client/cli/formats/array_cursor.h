// Reads the rows of a stored array.
#pragma once

#include <memory>
#include <string>

#include "client/cli/formats/stored_arrays.h"

namespace tensoryard::cli {

// Reads an array of numbers or strings from its first row to its last.
class ArrayCursor {
 public:
  // `name` may also be that of a string tensor that safetensors holds as lengths and bytes.
  static bool Exists(const StoredArrays& stored, const std::string& name);
  static absl::StatusOr<ArrayCursor> Open(const StoredArrays& stored, const std::string& name);

  DType dtype() const { return text_file_ != nullptr ? DType::kString : *array_.dtype; }
  int64_t row_count() const { return array_.shape[0]; }
  int64_t rows_left() const { return row_count() - next_row_; }
  Shape row_shape() const { return ToShape(Dims(array_.shape).subspan(1)); }
  // The stored size of a row. For strings it may be an average.
  int64_t row_bytes() const { return row_bytes_; }

  absl::StatusOr<Tensor> Read(int64_t rows);

 private:
  int64_t stored_element_bytes() const {
    return array_.text_bytes > 0 ? array_.text_bytes : ElementSize(*array_.dtype);
  }
  // The next rows' bytes, row-major and little-endian.
  absl::StatusOr<Tensor> ReadBytes(int64_t rows);
  absl::StatusOr<Tensor> Unpad(const Tensor& bytes, Dims shape) const;

  StoredArray array_;
  std::shared_ptr<InputFile> file_;
  int64_t row_bytes_ = 0;
  int64_t next_row_ = 0;
  // Where the bytes are, if `array_` holds the lengths of strings.
  std::shared_ptr<InputFile> text_file_;
  int64_t text_offset_ = 0;
  int64_t text_left_ = 0;
};

}  // namespace tensoryard::cli
