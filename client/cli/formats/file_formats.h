// The file formats of `import` and `export`, which docs/files.md describes. A format is a RowReader
// or a RowWriter, declared here and chosen in OpenReader and CreateWriter.
#pragma once

#include <memory>

#include "client/cli/formats/row_file.h"
#include "client/cli/formats/stored_arrays.h"
#include "files/file_reader.h"

namespace tensoryard::cli {

// The reader is null for a file that has no rows, and does not say what they would be.
using ReaderOrError = absl::StatusOr<std::unique_ptr<RowReader>>;

// The file's first bytes decide the format.
ReaderOrError OpenReader(std::shared_ptr<InputFile> file, const ReadOptions& options);

ReaderOrError OpenText(std::unique_ptr<FileReader> file, const ReadOptions& options);
ReaderOrError OpenWord2Vec(std::unique_ptr<FileReader> file, const ReadOptions& options);
ReaderOrError OpenColumns(std::shared_ptr<InputFile> file, FileKind kind,
                          const ReadOptions& options);
ReaderOrError OpenArrays(const StoredArrays& stored, const ReadOptions& options);

// Ends the message about a number that the float `dtype` cannot hold. `is_chosen` says that
// --value-dtype has named it, so that integers are rounded and only the range can be exceeded.
std::string RoundingAdvice(DType dtype, bool is_chosen = false);

struct WriteOptions {
  std::string format;  // A file extension without its dot.
  // The number of float32 optimizer values in each row. Unless it is 0, all rows that are written
  // must come with those values.
  int64_t slot_width = 0;
  // Parquet marks strings as text unless this is set, and Write then returns NotUtf8() for others.
  bool has_binary_strings = false;
};

absl::StatusOr<std::unique_ptr<RowWriter>> CreateWriter(const std::string& path,
                                                        const TableLayout& layout,
                                                        const WriteOptions& options);

absl::StatusOr<std::unique_ptr<RowWriter>> CreateSafetensors(const std::string& path,
                                                             const TableLayout& layout,
                                                             int64_t slot_width);
absl::StatusOr<std::unique_ptr<RowWriter>> CreateParquet(const std::string& path,
                                                         const TableLayout& layout,
                                                         bool has_binary_strings);
absl::Status NotUtf8();
// Writes CSV or TSV with a typed header or, if `separator` is ' ', word2vec's format. Fails for a
// table that would not read back exactly.
absl::StatusOr<std::unique_ptr<RowWriter>> CreateText(const std::string& path, char separator,
                                                      const TableLayout& layout);

}  // namespace tensoryard::cli
