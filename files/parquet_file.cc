// Reads Parquet, one row group at a time, and each of those page by page.
#include <algorithm>

#include "arrow/util/byte_size.h"
#include "files/arrow_columns.h"
#include "parquet/arrow/reader.h"
#include "parquet/file_reader.h"
#include "parquet/metadata.h"
#include "parquet/statistics.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

class ParquetFile final : public ArrowColumnFile {
 public:
  ParquetFile(std::shared_ptr<InputFile> file, const Allocator& allocator)
      : ArrowColumnFile(std::move(file), allocator) {}

  absl::Status ReadFooter(InputFile& file) {
    struct {
      uint32_t footer_bytes;
      char magic[4];
    } end = {};
    TY_RETURN_IF_ERROR(file.ReadAllAt(std::max<int64_t>(0, file.size() - 8), sizeof(end), &end));
    if (absl::string_view(end.magic, 4) != "PAR1" || end.footer_bytes > file.size())
      return absl::DataLossError(
          "it has no Parquet footer: it is cut short, or still being written");
    // Arrow parses the footer outside our pool, into objects that are many times larger.
    TY_ASSIGN_OR_RETURN(footer_memory_, io_.allocator().Reserve(int64_t{16} * end.footer_bytes));
    parquet::ReaderProperties properties(io_.pool());
    properties.enable_buffered_stream();
    properties.set_buffer_size(32 << 10);
    properties.set_page_checksum_verification(true);
    // A list cannot have more entries than the footer has bytes, nor a real one an eighth of that.
    properties.set_thrift_container_size_limit(
        static_cast<int32_t>(std::clamp(end.footer_bytes / 8, 4096U, 1U << 20)));
    parquet::ArrowReaderProperties arrow_properties(/*use_threads=*/false);
    arrow_properties.set_pre_buffer(false);
    // Spark's timestamps are in microseconds, and may lie outside the years that nanoseconds reach.
    arrow_properties.set_coerce_int96_timestamp_unit(arrow::TimeUnit::MICRO);
    std::shared_ptr<arrow::Schema> schema;
    TY_RETURN_IF_ERROR(io_.Call([&]() -> arrow::Status {
      auto opened = parquet::ParquetFileReader::Open(io_.file(), properties);
      metadata_ = opened->metadata();
      ARROW_ASSIGN_OR_RAISE(reader_, parquet::arrow::FileReader::Make(io_.pool(), std::move(opened),
                                                                      arrow_properties));
      return reader_->GetSchema(&schema);
    }));
    TY_ASSIGN_OR_RETURN(all_leaves_, LeavesOf(*schema));
    implied_.FindIndex(*schema, [&] { return metadata_->num_rows(); });
    implied_.FindPartitions(*schema, file.path());
    if (std::ssize(all_leaves_) == metadata_->num_columns()) return absl::OkStatus();
    return absl::DataLossError("its schema and its columns disagree");
  }

  absl::StatusOr<std::vector<FileColumn>> DescribeStored(int64_t sample_bytes,
                                                         const StringList& wanted) override {
    std::vector<FileColumn> columns;
    std::vector<Leaf> unsure;
    for (const Leaf& leaf : all_leaves_) {
      const int index = static_cast<int>(columns.size());
      FileColumn& column = columns.emplace_back(leaf.column);
      TY_ASSIGN_OR_RETURN(const int64_t nulls, io_.Call([&] { return CountNulls(index); }));
      if (nulls != 0) std::ranges::fill(column.shape, -1);
      // In a column of lists, the count includes lists that are null or empty.
      if (nulls > 0 && column.shape.empty()) column.has_nulls = true;
      if (nulls != 0 && !column.has_nulls && column.dtype && column.dtype != DType::kString &&
          !IsFloating(*column.dtype))
        unsure.push_back(leaf);
    }
    const StringList names = WantedNames(unsure, wanted);
    if (names.empty()) return columns;
    TY_ASSIGN_OR_RETURN(const std::vector<FileColumn> sampled, Sample(names, sample_bytes));
    TY_RETURN_IF_ERROR(MergeColumns(sampled, columns));
    return columns;
  }

 private:
  // A number above 0 if the column has nulls, or -1 if its statistics do not say.
  arrow::Result<int64_t> CountNulls(int column) const {
    if (metadata_->schema()->Column(column)->max_definition_level() == 0) return 0;
    int64_t nulls = 0;
    for (int group = 0; group < metadata_->num_row_groups() && nulls <= 0; ++group) {
      const auto chunk = metadata_->RowGroup(group)->ColumnChunk(column);
      if (chunk->num_values() == 0) continue;
      const auto statistics = chunk->statistics();
      if (statistics == nullptr || !statistics->HasNullCount()) {
        nulls = -1;
      } else if (statistics->null_count() > 0) {
        nulls = statistics->null_count();
      }
    }
    return nulls;
  }

  absl::StatusOr<int64_t> Rewind(const StringList& names, int64_t skip) override {
    TY_ASSIGN_OR_RETURN(selected_, FindLeaves(all_leaves_, names));
    std::ranges::sort(selected_);
    selected_.erase(std::ranges::unique(selected_).begin(), selected_.end());
    // The decoders of a column live outside our pool.
    TY_ASSIGN_OR_RETURN(decoder_memory_, io_.allocator().Reserve(std::ssize(selected_) * 8192));
    batches_ = nullptr;
    return io_.Call([&]() -> arrow::Result<int64_t> {
      int64_t passed = 0;
      for (next_group_ = 0; next_group_ < metadata_->num_row_groups(); ++next_group_) {
        const int64_t rows = metadata_->RowGroup(next_group_)->num_rows();
        if (rows < 0 || rows > skip - passed) break;
        passed += rows;
      }
      return passed;
    });
  }

  absl::StatusOr<RecordBatchPtr> NextRecordBatch() override {
    return io_.Call([&]() -> arrow::Result<RecordBatchPtr> {
      while (true) {
        if (batches_ != nullptr) {
          ARROW_ASSIGN_OR_RAISE(RecordBatchPtr batch, batches_->Next());
          if (batch != nullptr) {
            rows_left_ -= batch->num_rows();
            ARROW_RETURN_NOT_OK(batch->Validate());
            const int64_t row_bytes =
                1 + arrow::util::TotalBufferSize(*batch) / std::max<int64_t>(1, batch->num_rows());
            reader_->set_batch_size(
                std::clamp<int64_t>(2 * kBatchBytes / row_bytes, 1, most_rows_));
            return batch;
          }
          batches_ = nullptr;
          if (rows_left_ != 0)
            return arrow::Status::Invalid("a row group lacks ", rows_left_, " of its rows");
        }
        if (next_group_ == metadata_->num_row_groups()) return nullptr;
        ARROW_RETURN_NOT_OK(StartGroup(next_group_++));
      }
    });
  }

  arrow::Status StartGroup(int index) {
    const auto group = metadata_->RowGroup(index);
    double bytes = 1;
    for (const int column : selected_) {
      const auto chunk = group->ColumnChunk(column);
      bytes += std::max(static_cast<double>(chunk->total_uncompressed_size()),
                        4.0 * static_cast<double>(chunk->num_values()));
    }
    rows_left_ = group->num_rows();
    const double rows =
        std::clamp<double>(kBatchBytes * static_cast<double>(rows_left_) / bytes, 1, kBatchRows);
    most_rows_ = static_cast<int64_t>(rows);
    // A dictionary's strings are far larger than their indices, so start small, and then go by the
    // last batch.
    const auto is_text = [&](int column) {
      return metadata_->schema()->Column(column)->physical_type() == parquet::Type::BYTE_ARRAY;
    };
    reader_->set_batch_size(
        std::ranges::any_of(selected_, is_text) ? std::min<int64_t>(64, most_rows_) : most_rows_);
    return reader_->GetRecordBatchReader({index}, selected_).Value(&batches_);
  }

  Reservation footer_memory_;
  Reservation decoder_memory_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::vector<Leaf> all_leaves_;
  std::vector<int> selected_;
  int next_group_ = 0;
  int64_t most_rows_ = 1;  // In a batch of the row group that is being read.
  int64_t rows_left_ = 0;  // In the row group that is being read.
  std::unique_ptr<arrow::RecordBatchReader> batches_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ColumnFile>> OpenParquet(const std::shared_ptr<InputFile>& file,
                                                        const Allocator& allocator) {
  auto opened = std::make_unique<ParquetFile>(file, allocator);
  TY_RETURN_IF_ERROR(opened->ReadFooter(*file));
  return opened;
}

}  // namespace tensoryard
