#include "client/cli/formats/array_cursor.h"

#include <algorithm>
#include <codecvt>
#include <locale>
#include <numeric>
#include <vector>

#include "base/text.h"
#include "client/cli/formats/safetensors_header.h"
#include "tensor/status.h"

namespace tensoryard::cli {

bool ArrayCursor::Exists(const StoredArrays& stored, const std::string& name) {
  return stored.arrays.contains(name) || (stored.arrays.contains(name + kLengthsSuffix) &&
                                          stored.arrays.contains(name + kBytesSuffix));
}

absl::StatusOr<ArrayCursor> ArrayCursor::Open(const StoredArrays& stored, const std::string& name) {
  const bool has_lengths = !stored.arrays.contains(name);
  ArrayCursor cursor;
  const StoredArray& array = cursor.array_ =
      stored.arrays.at(has_lengths ? name + kLengthsSuffix : name);
  TY_RETURN_IF_ERROR(Annotate(array.dtype.status(), "tensor " + Quote(name)));
  if (array.shape.empty()) return Invalid("tensor %s is a scalar, which has no rows", Quote(name));
  TY_ASSIGN_OR_RETURN(cursor.file_, array.open());
  if (has_lengths) {
    const StoredArray& text = stored.arrays.at(name + kBytesSuffix);
    if (*array.dtype != DType::kUint32 || text.dtype != absl::StatusOr<DType>(DType::kUint8))
      return Invalid("the lengths and bytes of %s must be U32 and U8", Quote(name));
    TY_ASSIGN_OR_RETURN(cursor.text_file_, text.open());
    cursor.text_offset_ = text.offset;
    cursor.text_left_ = NumElements(text.shape);
  }
  cursor.row_bytes_ =
      (NumElements(array.shape) * cursor.stored_element_bytes() + cursor.text_left_) /
      std::max<int64_t>(1, cursor.row_count());
  return cursor;
}

absl::StatusOr<Tensor> ArrayCursor::Read(int64_t rows) {
  const Shape shape = Concat({rows}, row_shape());
  TY_ASSIGN_OR_RETURN(Tensor packed, ReadBytes(rows));
  next_row_ += rows;
  if (array_.text_bytes > 0) return Unpad(packed, shape);
  if (text_file_ != nullptr) {
    const auto* lengths = reinterpret_cast<const uint32_t*>(packed.data());
    const int64_t total = std::accumulate(lengths, lengths + NumElements(shape), int64_t{0});
    text_left_ -= total;
    if (text_left_ < 0) return absl::DataLossError("its strings outrun their bytes");
    TY_ASSIGN_OR_RETURN(Tensor text, Tensor::Allocate(DType::kUint8, {total}));
    TY_RETURN_IF_ERROR(text_file_->ReadAllAt(text_offset_, total, text.mutable_data()));
    text_offset_ += total;
    TY_ASSIGN_OR_RETURN(packed, Tensor::Concatenate({packed, text}));
  }
  return Tensor::Unpack(dtype(), shape, packed);
}

absl::StatusOr<Tensor> ArrayCursor::ReadBytes(int64_t rows) {
  const int64_t width = stored_element_bytes();
  const int64_t columns = NumElements(row_shape());
  TY_ASSIGN_OR_RETURN(Tensor bytes, Tensor::Allocate(DType::kUint8, {rows * columns * width}));
  if (!array_.is_column_major) {
    TY_RETURN_IF_ERROR(file_->ReadAllAt(array_.offset + next_row_ * columns * width, bytes.size(),
                                        bytes.mutable_data()));
  } else {
    std::vector<std::byte> run(columns > 0 ? rows * width : 0);
    for (int64_t column = 0; column < columns; ++column) {
      // The file numbers the columns with the first axis fastest.
      int64_t stored = 0;
      for (int64_t axis = std::ssize(array_.shape) - 1, rest = column; axis > 0;
           rest /= array_.shape[axis--])
        stored = stored * array_.shape[axis] + rest % array_.shape[axis];
      TY_RETURN_IF_ERROR(file_->ReadAllAt(
          array_.offset + (stored * row_count() + next_row_) * width, rows * width, run.data()));
      for (int64_t row = 0; row < rows; ++row)
        std::copy_n(&run[row * width], width,
                    bytes.mutable_data() + (row * columns + column) * width);
    }
  }
  const int64_t word =
      array_.text_bytes > 0 ? (array_.is_utf32 ? 4 : 1) : width / (IsComplex(dtype()) ? 2 : 1);
  for (int64_t at = 0; array_.is_big_endian && at < bytes.size(); at += word)
    std::reverse(bytes.mutable_data() + at, bytes.mutable_data() + at + word);
  return bytes;
}

absl::StatusOr<Tensor> ArrayCursor::Unpad(const Tensor& bytes, Dims shape) const {
  TY_ASSIGN_OR_RETURN(Tensor strings, Tensor::Allocate(DType::kString, shape));
  std::vector<std::string> texts(strings.size());
  std::wstring_convert<std::codecvt_utf8<char32_t>, char32_t> encoder;
  for (int64_t i = 0; i < strings.size(); ++i) {
    const std::byte* const start = bytes.data() + i * array_.text_bytes;
    const std::byte* const end = start + array_.text_bytes;
    try {
      texts[i] = array_.is_utf32
                     ? encoder.to_bytes(reinterpret_cast<const char32_t*>(start),
                                        reinterpret_cast<const char32_t*>(end))
                     : std::string(reinterpret_cast<const char*>(start), array_.text_bytes);
    } catch (const std::range_error&) {
      return absl::DataLossError("it has a string that is not Unicode");
    }
    texts[i].resize(texts[i].find_last_not_of('\0') + 1);
    strings.mutable_values<absl::string_view>()[i] = texts[i];
  }
  return std::move(strings).OwnText();
}

}  // namespace tensoryard::cli
