// Reads the named columns of Parquet, Arrow IPC and JSON Lines files as tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "files/file_kind.h"
#include "files/input_file.h"
#include "tensor/value.h"

namespace tensoryard {

// The limits on a file's columns, and on the lists and structs within one another in a column.
inline constexpr size_t kMaxColumns = 1 << 16;
inline constexpr int kMaxNesting = 32;

// A column whose cells are scalars, or lists of them. Each field of a struct is a column of its
// own.
struct FileColumn {
  // The path joined by dots, such as "answers.text".
  std::string name() const;
  // The names that select it: those of the structs around it, and its own.
  StringList names() const;
  // Widens this column so that it describes `other`'s cells too.
  absl::Status Merge(const FileColumn& other);

  // Where a column comes from that the file does not store.
  enum class Origin {
    kStored,
    kNamedIndex,    // pandas' metadata, which has the index if that is evenly spaced.
    kUnnamedIndex,  // Likewise.
    kRowNumbers,    // Likewise, for an unnamed index of 0, 1, 2...
    kPartition,     // A folder named NAME=VALUE on the file's path.
  };

  StringList path;
  std::optional<DType> dtype;  // Unset if the column has only nulls, or an unreadable type.
  // The size of each level of lists, or -1 if it may vary. Empty for scalars.
  Shape shape;
  bool has_nulls = false;  // Among its scalars. A null list reads as an empty one.
  // For dates and times, which read as integers: Arrow's name for their type and unit.
  std::string unit;
  Origin origin = Origin::kStored;
};

// Merges `more` into `columns`, by name.
absl::Status MergeColumns(const std::vector<FileColumn>& more, std::vector<FileColumn>& columns);

struct ColumnRequest {
  std::string name;
  DType dtype = DType::kFloat32;
  size_t rank = 0;  // The number of levels of lists.
  // The scalar that stands for a null. Without it, a null is an error.
  std::optional<Tensor> fill;
  bool rounds_integers = false;  // As in ConvertExactly.
  // Ends the message about a value that is null or does not fit.
  std::string advice;
};

// The cells of one column in a run of rows.
struct ColumnPage {
  // A view of the cells [begin, end) as one tensor. Fails unless they have one shape.
  absl::StatusOr<Tensor> Cells(int64_t begin, int64_t end) const;

  Tensor scalars;  // A vector.
  // An int64 vector for each level of lists, from the outside in: list i has the entries from
  // offsets[i] to offsets[i + 1] of the next level.
  TensorList offsets;
  int64_t filled = 0;  // How many nulls were replaced.
};

struct ColumnBatch {
  int64_t rows = 0;
  std::vector<ColumnPage> pages;  // One for each request.
};

// Ends the message about JSON that is one object, and not one on each line.
extern const char kWholeJsonAdvice[];

// The kind of file for "parquet", "arrow" or "json_lines".
absl::StatusOr<FileKind> ColumnFormatFromName(absl::string_view name);

// A file of named columns, read a few megabytes at a time. Errors name the row, counted from 1, but
// not the file. Not thread-safe.
class ColumnFile {
 public:
  // `kind` is kParquet, kArrow or kJsonLines. Fails, naming what the file is, if it is not that.
  // `file` may not be a pipe. All memory is charged to `allocator`.
  static absl::StatusOr<std::unique_ptr<ColumnFile>> Open(std::shared_ptr<InputFile> file,
                                                          FileKind kind,
                                                          const Allocator& allocator = {});
  virtual ~ColumnFile() = default;

  // Returns the columns. What the format does not record comes from about `sample_bytes` of the
  // first rows. If `wanted` has names, of columns or of structs, other columns may be left out or
  // inexact. Call Start afterwards.
  virtual absl::StatusOr<std::vector<FileColumn>> Describe(int64_t sample_bytes,
                                                           const StringList& wanted = {}) = 0;

  // Chooses the columns, and goes to the row after the first `skip`. Returns how many rows it
  // passed, which is fewer only if the file has no more.
  virtual absl::StatusOr<int64_t> Start(std::vector<ColumnRequest> requests, int64_t skip) = 0;
  // Returns a batch without rows at the end.
  virtual absl::StatusOr<ColumnBatch> Next() = 0;

  virtual int64_t bytes_read() const = 0;
};

}  // namespace tensoryard
