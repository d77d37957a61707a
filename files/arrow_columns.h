// The part of a ColumnFile that all its formats share: from Arrow's record batches to tensors.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "arrow/record_batch.h"
#include "files/arrow_io.h"
#include "files/columns.h"

namespace tensoryard {

using RecordBatchPtr = std::shared_ptr<arrow::RecordBatch>;

// A column, and where it is in a schema.
struct Leaf {
  FileColumn column;
  std::vector<int> route;  // The index of its top field, and then of each struct's field.
};

// The columns of `schema`, depth first, which is Parquet's order.
absl::StatusOr<std::vector<Leaf>> LeavesOf(const arrow::Schema& schema);

class ArrowColumnFile : public ColumnFile {
 public:
  absl::StatusOr<std::vector<FileColumn>> Describe(int64_t sample_bytes) final;
  absl::StatusOr<int64_t> Start(std::vector<ColumnRequest> requests, int64_t skip) final;
  absl::StatusOr<ColumnBatch> Next() final;
  int64_t bytes_read() const override { return io_.bytes_read(); }

 protected:
  // The most rows in a batch, and about how many bytes it should have.
  static constexpr int64_t kBatchRows = 8192;
  static constexpr int64_t kBatchBytes = 1 << 20;

  ArrowColumnFile(std::shared_ptr<InputFile> file, const Allocator& allocator)
      : io_(std::move(file), allocator) {}

  // Goes back to the first row, and then passes at most `skip` rows if that is quicker than reading
  // them. Returns how many it passed. Later batches need only have the columns `names`.
  virtual absl::StatusOr<int64_t> Rewind(const StringList& names, int64_t skip) = 0;
  // Returns null at the end. A column that the batch lacks reads as nulls.
  virtual absl::StatusOr<RecordBatchPtr> NextRecordBatch() = 0;

  // Returns the columns `names` as about `bytes` of the first rows show them, or all if `names` is
  // empty.
  absl::StatusOr<std::vector<FileColumn>> Sample(const StringList& names, int64_t bytes);
  // Returns the index of each of the `names` in `leaves`. Fails if one is missing.
  static absl::StatusOr<std::vector<int>> FindLeaves(const std::vector<Leaf>& leaves,
                                                     const StringList& names);

  // pandas keeps an index of evenly spaced integers only in the schema's metadata. If that has such
  // an index with a name, for the file's `rows`, it becomes a column.
  void FindRangeIndex(const arrow::Schema& schema, const std::function<int64_t()>& rows);
  // The columns that the file stores.
  virtual absl::StatusOr<std::vector<FileColumn>> DescribeStored(int64_t sample_bytes) = 0;

  ArrowIo io_;

 private:
  struct RangeIndex {
    std::string name;
    int64_t start;
    int64_t step;
  };

  // The range index of the next `rows` rows.
  absl::StatusOr<std::shared_ptr<arrow::Array>> NextIndices(int64_t rows);
  // Makes `batch_` one with unread rows. False at the end.
  absl::StatusOr<bool> Refill();

  std::vector<ColumnRequest> requests_;
  std::optional<RangeIndex> range_index_;
  RecordBatchPtr batch_;
  int64_t used_rows_ = 0;  // Of `batch_`.
  int64_t next_row_ = 0;   // Of the file.
  // For each request, its leaf in the schema of `batch_`, if it has one.
  std::vector<std::optional<Leaf>> leaves_;
  std::shared_ptr<arrow::Schema> schema_;
};

absl::StatusOr<std::unique_ptr<ColumnFile>> OpenParquet(const std::shared_ptr<InputFile>& file,
                                                        const Allocator& allocator);
// Without a footer, the file is an IPC stream.
absl::StatusOr<std::unique_ptr<ColumnFile>> OpenIpc(std::shared_ptr<InputFile> file,
                                                    bool has_footer, const Allocator& allocator);
absl::StatusOr<std::unique_ptr<ColumnFile>> OpenJsonLines(std::shared_ptr<InputFile> file,
                                                          const Allocator& allocator);

// Arrow's type for the scalars of `dtype`, or null if it has none.
std::shared_ptr<arrow::DataType> ArrowTypeOf(DType dtype);

}  // namespace tensoryard
