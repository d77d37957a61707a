// The file formats of `import` and `export`, which docs/files.md describes. A format is a RowReader
// and a RowWriter, declared here and chosen in OpenReader and CreateWriter.
#pragma once

#include "client/cli/formats/row_file.h"

namespace tensoryard::cli {

absl::StatusOr<std::unique_ptr<RowReader>> OpenReader(const std::string& path,
                                                      const ReadOptions& options);
// `format` is a file extension without its dot. `slot_width` is the number of float32 optimizer
// values in each row. Unless it is 0, all rows that are written must come with those values.
absl::StatusOr<std::unique_ptr<RowWriter>> CreateWriter(const std::string& path,
                                                        const std::string& format,
                                                        const TableLayout& layout,
                                                        int64_t slot_width);

// Decides by the file's extension or its first bytes.
bool IsSafetensors(const std::string& path);
absl::StatusOr<std::unique_ptr<RowReader>> OpenSafetensors(const std::string& path,
                                                           const ReadOptions& options);
absl::StatusOr<std::unique_ptr<RowWriter>> CreateSafetensors(const std::string& path,
                                                             const TableLayout& layout,
                                                             int64_t slot_width);

// Reads text with a key and then numbers on each line. Errors name the line, but not the file.
absl::StatusOr<std::unique_ptr<RowReader>> OpenText(const std::string& path,
                                                    const ReadOptions& options);
// Writes CSV or TSV with a typed header or, if `separator` is ' ', word2vec's format. Fails for a
// table that would not read back exactly.
absl::StatusOr<std::unique_ptr<RowWriter>> CreateText(const std::string& path, char separator,
                                                      const TableLayout& layout);

}  // namespace tensoryard::cli
