// The rows of all the files of one import, with their keys, in the table's dtypes and shape.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/formats/array_cursor.h"
#include "client/cli/formats/file_formats.h"

namespace tensoryard::cli {

// The files that an import reads, in order.
class ImportFiles {
 public:
  // Each pattern is "-", a file, a folder, a glob, or the index of a model's shards. With
  // `is_read_twice`, a pipe is first copied to a temporary file.
  static absl::StatusOr<ImportFiles> Find(const StringList& patterns, bool is_read_twice);

  size_t size() const { return shards_ ? 1 : paths_.size(); }
  const std::string& path(size_t index) const { return paths_[index]; }
  const StringList& paths() const { return paths_; }
  // The files of a folder that are not read, since they have no known format.
  const StringList& left_out() const { return left_out_; }
  int64_t bytes(size_t index) const;
  ReaderOrError Open(size_t index, const ReadOptions& options) const;

 private:
  // Sets `shards_` if the files are safetensors that each hold other tensors.
  absl::Status JoinShards();

  StringList paths_;
  StringList left_out_;
  std::map<std::string, std::shared_ptr<InputFile>> copies_;  // By path.
  std::optional<StoredArrays> shards_;
};

// Errors and notes name their file. Not thread-safe.
class ImportedRows {
 public:
  // `files` must outlive the result. Unless `may_number_rows`, rows without keys need
  // --row-numbers.
  static absl::StatusOr<std::unique_ptr<ImportedRows>> Open(const ImportFiles& files,
                                                            ReadOptions options,
                                                            bool may_number_rows);

  const TableLayout& layout() const { return layout_; }
  // As in ColumnChoice.
  StringList value_names() const {
    return options_.first_choice.value_or(ColumnChoice()).value_names;
  }
  // Returns nullopt at the end.
  absl::StatusOr<std::optional<Rows>> NextPage();
  int64_t bytes_read() const {
    return finished_bytes_ + (reader_ != nullptr ? reader_->bytes_read() : 0);
  }

 private:
  ImportedRows(const ImportFiles& files, ReadOptions options);

  // Sets `reader_` to the next file that has rows, or to null.
  absl::Status OpenNextFile();
  absl::Status OpenKeys(bool may_number_rows);
  absl::StatusOr<Rows> Complete(Rows page);
  absl::StatusOr<Tensor> NextKeys(int64_t count);
  absl::Status CheckNoKeysLeft();
  // Names the current file in `status`.
  absl::Status InFile(const absl::Status& status) const;

  const ImportFiles& files_;
  ReadOptions options_;
  TableLayout layout_;
  size_t next_file_ = 0;
  std::unique_ptr<RowReader> reader_;
  int64_t finished_bytes_ = 0;
  int64_t rows_in_file_ = 0;
  int64_t rows_ = 0;
  // The file that --keys names is one of these.
  std::unique_ptr<FileReader> key_lines_;
  std::optional<ArrayCursor> key_array_;
  bool has_float_key_lines_ = false;
};

}  // namespace tensoryard::cli
