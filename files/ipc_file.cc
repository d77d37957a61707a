// Reads Arrow IPC files and streams, one record batch at a time.
#include <algorithm>

#include "arrow/ipc/reader.h"
#include "arrow/type.h"
#include "files/arrow_columns.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

class IpcFile final : public ArrowColumnFile {
 public:
  IpcFile(std::shared_ptr<InputFile> file, bool has_footer, const Allocator& allocator)
      : ArrowColumnFile(std::move(file), allocator), has_footer_(has_footer) {}

  absl::Status ReadSchema() {
    TY_RETURN_IF_ERROR(io_.Call([&] { return Reopen({}); }));
    full_schema_ = has_footer_ ? file_->schema() : stream_->schema();
    TY_ASSIGN_OR_RETURN(all_leaves_, LeavesOf(*full_schema_));
    if (has_footer_)
      implied_.FindIndex(*full_schema_, [&] { return file_->CountRows().ValueOr(-1); });
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<FileColumn>> DescribeStored(int64_t sample_bytes,
                                                         const StringList& wanted) override {
    std::vector<FileColumn> columns;
    for (const Leaf& leaf : all_leaves_) columns.push_back(leaf.column);
    const StringList names = WantedNames(all_leaves_, wanted);
    if (names.empty()) return columns;
    TY_ASSIGN_OR_RETURN(const std::vector<FileColumn> sampled, Sample(names, sample_bytes));
    TY_RETURN_IF_ERROR(MergeColumns(sampled, columns));
    return columns;
  }

 private:
  // Without `fields`, all are read.
  arrow::Status Reopen(std::vector<int> fields) {
    arrow::ipc::IpcReadOptions options;
    options.memory_pool = io_.pool();
    options.use_threads = false;
    options.included_fields = std::move(fields);
    if (has_footer_)
      return arrow::ipc::RecordBatchFileReader::Open(io_.file(), options).Value(&file_);
    ARROW_RETURN_NOT_OK(io_.file()->Seek(0));
    return arrow::ipc::RecordBatchStreamReader::Open(io_.file(), options).Value(&stream_);
  }

  // Only a record batch says how many rows it has, so this reads the narrowest field of each.
  arrow::Result<int64_t> PassBatches(int64_t skip) {
    const auto& fields = full_schema_->fields();
    if (fields.empty()) return 0;
    const auto width = [](const auto& field) {
      return static_cast<unsigned>(field->type()->bit_width());
    };
    ARROW_RETURN_NOT_OK(
        Reopen({static_cast<int>(std::ranges::min_element(fields, {}, width) - fields.begin())}));
    int64_t passed = 0;
    for (; next_batch_ < file_->num_record_batches(); ++next_batch_) {
      ARROW_ASSIGN_OR_RAISE(const RecordBatchPtr batch, file_->ReadRecordBatch(next_batch_));
      if (batch->num_rows() < 0 || batch->num_rows() > skip - passed) break;
      passed += batch->num_rows();
    }
    return passed;
  }

  absl::StatusOr<int64_t> Rewind(const StringList& names, int64_t skip) override {
    TY_ASSIGN_OR_RETURN(std::vector<int> fields, FindLeaves(all_leaves_, names));
    for (int& index : fields) index = all_leaves_[index].field;
    std::ranges::sort(fields);
    fields.erase(std::ranges::unique(fields).begin(), fields.end());
    next_batch_ = 0;
    return io_.Call([&]() -> arrow::Result<int64_t> {
      ARROW_ASSIGN_OR_RAISE(const int64_t passed, has_footer_&& skip > 0 ? PassBatches(skip) : 0);
      ARROW_RETURN_NOT_OK(Reopen(fields));
      return passed;
    });
  }

  absl::StatusOr<RecordBatchPtr> NextRecordBatch() override {
    return io_.Call([&]() -> arrow::Result<RecordBatchPtr> {
      if (has_footer_ && next_batch_ == file_->num_record_batches()) return nullptr;
      ARROW_ASSIGN_OR_RAISE(RecordBatchPtr batch,
                            has_footer_ ? file_->ReadRecordBatch(next_batch_++) : stream_->Next());
      // The reader trusts the file's offsets and lengths.
      if (batch != nullptr) ARROW_RETURN_NOT_OK(batch->ValidateFull());
      return batch;
    });
  }

  const bool has_footer_;
  std::shared_ptr<arrow::Schema> full_schema_;
  std::vector<Leaf> all_leaves_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> file_;
  std::shared_ptr<arrow::ipc::RecordBatchStreamReader> stream_;
  int next_batch_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ColumnFile>> OpenIpc(std::shared_ptr<InputFile> file,
                                                    bool has_footer, const Allocator& allocator) {
  auto opened = std::make_unique<IpcFile>(std::move(file), has_footer, allocator);
  TY_RETURN_IF_ERROR(opened->ReadSchema());
  return opened;
}

}  // namespace tensoryard
