// The part of a ColumnFile that all its formats share: from Arrow's record batches to tensors.
#pragma once

#include <memory>
#include <vector>

#include "arrow/record_batch.h"
#include "files/arrow_io.h"
#include "files/columns.h"
#include "files/implied_columns.h"

namespace tensoryard {

using RecordBatchPtr = std::shared_ptr<arrow::RecordBatch>;

// A column, and the index of the schema's field that holds it.
struct Leaf {
  FileColumn column;
  int field = 0;
};

// The columns of `schema`, depth first, which is Parquet's order.
absl::StatusOr<std::vector<Leaf>> LeavesOf(const arrow::Schema& schema);
// The names of the `leaves` that are `wanted` themselves or by a struct around them, or all if none
// is given.
StringList WantedNames(const std::vector<Leaf>& leaves, const StringList& wanted);

class ArrowColumnFile : public ColumnFile {
 public:
  absl::StatusOr<std::vector<FileColumn>> Describe(int64_t sample_bytes,
                                                   const StringList& wanted) final;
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

  // The columns that the file stores.
  virtual absl::StatusOr<std::vector<FileColumn>> DescribeStored(int64_t sample_bytes,
                                                                 const StringList& wanted) = 0;

  ArrowIo io_;
  ImpliedColumns implied_;

 private:
  // Makes `batch_` one with unread rows. False at the end.
  absl::StatusOr<bool> Refill();

  std::vector<ColumnRequest> requests_;
  RecordBatchPtr batch_;
  int64_t used_rows_ = 0;  // Of `batch_`.
  int64_t next_row_ = 0;   // Of the file.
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
