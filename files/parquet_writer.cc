#include "files/parquet_writer.h"

#include <algorithm>
#include <utility>

#include "arrow/array.h"
#include "arrow/array/builder_binary.h"
#include "arrow/array/builder_primitive.h"
#include "files/arrow_columns.h"
#include "parquet/arrow/writer.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

class SinkStream final : public arrow::io::OutputStream {
 public:
  explicit SinkStream(ParquetWriter::Sink sink) : sink_(std::move(sink)) {}

  arrow::Status Write(const void* bytes, int64_t count) override {
    position_ += count;
    const absl::Status status =
        sink_({static_cast<const char*>(bytes), static_cast<size_t>(count)});
    return status.ok() ? arrow::Status::OK()
                       : arrow::Status::IOError(std::string(status.message()));
  }
  arrow::Result<int64_t> Tell() const override { return position_; }
  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }

 private:
  const ParquetWriter::Sink sink_;
  int64_t position_ = 0;
};

// Returns `count` entries of `type`, which together hold all of `tensor`. It may share its bytes.
arrow::Result<std::shared_ptr<arrow::Array>> ToArray(const Tensor& tensor,
                                                     const std::shared_ptr<arrow::DataType>& type,
                                                     int64_t count) {
  if (type->id() == arrow::Type::FIXED_SIZE_LIST) {
    const auto& list = static_cast<const arrow::FixedSizeListType&>(*type);
    ARROW_ASSIGN_OR_RAISE(auto values,
                          ToArray(tensor, list.value_type(), count * list.list_size()));
    return std::make_shared<arrow::FixedSizeListArray>(type, count, std::move(values));
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(tensor.data());
  if (tensor.dtype() == DType::kString) {
    arrow::BinaryBuilder builder;
    for (const absl::string_view text : tensor.values<absl::string_view>())
      ARROW_RETURN_NOT_OK(builder.Append(std::string_view(text.data(), text.size())));
    ARROW_ASSIGN_OR_RAISE(const auto binary, builder.Finish());
    return binary->View(type);
  }
  if (tensor.dtype() == DType::kBool) {
    arrow::BooleanBuilder builder;
    ARROW_RETURN_NOT_OK(builder.AppendValues(bytes, count));
    return builder.Finish();
  }
  return arrow::MakeArray(arrow::ArrayData::Make(
      type, count, {nullptr, std::make_shared<arrow::Buffer>(bytes, tensor.data_bytes())}, 0));
}

class ArrowParquetWriter final : public ParquetWriter {
 public:
  absl::Status Open(const arrow::FieldVector& fields, Sink sink) {
    schema_ = arrow::schema(fields);
    // Keys are distinct, and trained floats rarely repeat.
    const auto properties = parquet::WriterProperties::Builder()
                                .disable_dictionary()
                                ->compression(parquet::Compression::SNAPPY)
                                ->enable_page_checksum()
                                ->build();
    return io_.Call([&] {
      return parquet::arrow::FileWriter::Open(
                 *schema_, io_.pool(), std::make_shared<SinkStream>(std::move(sink)), properties,
                 parquet::ArrowWriterProperties::Builder().store_schema()->build())
          .Value(&writer_);
    });
  }

  absl::Status Write(const TensorList& columns) override {
    constexpr int64_t kRowGroupBytes = 64 << 20;
    return io_.Call([&]() -> arrow::Status {
      if (group_bytes_ >= kRowGroupBytes) ARROW_RETURN_NOT_OK(writer_->NewBufferedRowGroup());
      group_bytes_ = group_bytes_ >= kRowGroupBytes ? 0 : group_bytes_;
      const int64_t rows = columns[0].shape()[0];
      arrow::ArrayVector arrays(columns.size());
      for (size_t i = 0; i < columns.size(); ++i) {
        ARROW_ASSIGN_OR_RAISE(arrays[i], ToArray(columns[i], schema_->fields()[i]->type(), rows));
        group_bytes_ += columns[i].PackedBytes();
      }
      return writer_->WriteRecordBatch(*arrow::RecordBatch::Make(schema_, rows, arrays));
    });
  }

  absl::Status Finish() override {
    return io_.Call([&] { return writer_->Close(); });
  }

 private:
  ArrowIo io_{nullptr, {}};
  std::shared_ptr<arrow::Schema> schema_;
  std::unique_ptr<parquet::arrow::FileWriter> writer_;
  int64_t group_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ParquetWriter>> ParquetWriter::Create(
    const std::vector<Field>& fields, Sink sink) {
  arrow::FieldVector converted;
  for (const Field& field : fields) {
    auto type = field.dtype == DType::kString && !field.is_text ? arrow::binary()
                                                                : ArrowTypeOf(field.dtype);
    const int64_t size = NumElements(field.shape);
    if (type == nullptr || size == 0 || size > INT32_MAX || field.shape.size() >= kMaxNesting)
      return Invalid("Parquet cannot hold %s", SpecString(field.dtype, field.shape));
    for (auto axis = field.shape.rbegin(); axis != field.shape.rend(); ++axis)
      type = arrow::fixed_size_list(type, static_cast<int32_t>(*axis));
    converted.push_back(arrow::field(field.name, type, /*nullable=*/false));
  }
  auto writer = std::make_unique<ArrowParquetWriter>();
  TY_RETURN_IF_ERROR(writer->Open(converted, std::move(sink)));
  return writer;
}

}  // namespace tensoryard
