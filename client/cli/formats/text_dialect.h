// Works out from its first lines how a text file is laid out.
#pragma once

#include <cstdint>
#include <optional>

#include "client/cli/formats/records.h"
#include "client/cli/formats/row_file.h"

namespace tensoryard::cli {

struct TextDialect {
  Syntax syntax;
  int64_t width = 0;                      // Numbers in a row.
  int64_t leading_lines = 0;              // Titles and header, before the rows.
  std::optional<int64_t> announced_rows;  // By word2vec's first line.
  std::optional<TableLayout> layout;      // From a typed header.
};

// `is_vec` says that the file's name promises word2vec's first line. Leaves `lines` anywhere.
absl::StatusOr<TextDialect> DetectDialect(LineReader& lines, bool is_vec,
                                          const ReadOptions& options);

// Rewinds `lines` and passes over the first `count`.
absl::Status Restart(LineReader& lines, int64_t count, bool keep);

}  // namespace tensoryard::cli
