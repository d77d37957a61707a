// Writes a table as a Parquet file with the columns `key` and `value`.
#include <algorithm>

#include "base/text.h"
#include "client/cli/formats/file_formats.h"
#include "client/cpp/internal/files.h"
#include "files/parquet_writer.h"
#include "tensor/arithmetic.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

class ParquetRowWriter final : public RowWriter {
 public:
  absl::Status Open(const std::string& path, const TableLayout& layout, bool has_binary_strings) {
    has_binary_strings_ = has_binary_strings;
    value_dtype_ = layout.value_dtype == DType::kBfloat16 ? DType::kFloat32 : layout.value_dtype;
    TY_ASSIGN_OR_RETURN(file_, client::OutputFile::Create(path));
    auto writer =
        ParquetWriter::Create({{"key", layout.key_dtype, layout.key_shape, !has_binary_strings},
                               {"value", value_dtype_, layout.value_shape, !has_binary_strings}},
                              [this](absl::string_view bytes) { return file_->Append(bytes); });
    if (absl::IsInvalidArgument(writer.status()))
      return Invalid("%s; use .safetensors", writer.status().message());
    TY_ASSIGN_OR_RETURN(writer_, std::move(writer));
    return absl::OkStatus();
  }

  absl::Status Write(const Rows& page) override {
    for (const Tensor& tensor : {page.keys, page.values}) {
      if (!has_binary_strings_ && tensor.dtype() == DType::kString &&
          !std::ranges::all_of(tensor.values<absl::string_view>(), IsUtf8))
        return NotUtf8();
    }
    TY_ASSIGN_OR_RETURN(const Tensor values, value_dtype_ == page.values.dtype()
                                                 ? page.values
                                                 : Cast(page.values, value_dtype_, {}));
    return writer_->Write({page.keys, values});
  }

  absl::Status Finish() override {
    TY_RETURN_IF_ERROR(writer_->Finish());
    return file_->Commit();
  }

 private:
  bool has_binary_strings_ = false;
  DType value_dtype_ = DType::kFloat32;
  std::unique_ptr<client::OutputFile> file_;
  std::unique_ptr<ParquetWriter> writer_;
};

}  // namespace

absl::Status NotUtf8() { return Invalid("a string is not UTF-8"); }

absl::StatusOr<std::unique_ptr<RowWriter>> CreateParquet(const std::string& path,
                                                         const TableLayout& layout,
                                                         bool has_binary_strings) {
  auto writer = std::make_unique<ParquetRowWriter>();
  TY_RETURN_IF_ERROR(writer->Open(path, layout, has_binary_strings));
  return writer;
}

}  // namespace tensoryard::cli
