// Imports and exports tables as text, with a key and then numbers on each line. docs/files.md
// describes the accepted forms.
#pragma once

#include <memory>
#include <string>

#include "client/cli/formats/row_file.h"

namespace tensoryard::cli {

// Errors name the line, but not the file.
absl::StatusOr<std::unique_ptr<RowReader>> OpenText(const std::string& path,
                                                    const ReadOptions& options);

// Writes CSV or TSV with a typed header or, if `separator` is ' ', word2vec's format. Fails for a
// table that would not read back exactly.
absl::StatusOr<std::unique_ptr<RowWriter>> CreateText(const std::string& path, char separator,
                                                      const TableLayout& layout);

}  // namespace tensoryard::cli
