// Detects the layout of a text file from its first lines.
#pragma once

#include <cstdint>
#include <optional>

#include "client/cli/formats/records.h"
#include "client/cli/formats/row_file.h"

namespace tensoryard::cli {

struct TextDialect {
  Syntax syntax;
  int64_t width = 0;                      // The number of values in a row.
  int64_t leading_lines = 0;              // The title and header lines before the rows.
  std::optional<int64_t> announced_rows;  // The row count in word2vec's first line.
  std::optional<TableLayout> layout;      // From a typed header.
};

// `is_vec` says that the file is named *.vec, so a first line of two counts is word2vec's header.
// Leaves `lines` at an unspecified position; call Restart next.
absl::StatusOr<TextDialect> DetectDialect(LineReader& lines, bool is_vec,
                                          const ReadOptions& options);

// Rewinds `lines` and skips the first `count` lines. `keep` is as in LineReader::Rewind.
absl::Status Restart(LineReader& lines, int64_t count, bool keep);

}  // namespace tensoryard::cli
