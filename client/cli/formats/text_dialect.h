// Detects the separator, the header and the columns of a text file from its first lines.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "client/cli/formats/column_choice.h"
#include "client/cli/formats/records.h"

namespace tensoryard::cli {

struct TextDialect {
  Syntax syntax;
  // Empty if the file has no rows, and does not say what they are.
  std::vector<ColumnFacts> columns;
  StringList names;                       // Empty without a header.
  int64_t leading_lines = 0;              // The title and header lines before the rows.
  std::optional<int64_t> announced_rows;  // The row count in word2vec's first line.
  std::optional<TableLayout> layout;      // From a typed header.
};

// Consumes the lines before the rows.
absl::StatusOr<TextDialect> DetectDialect(FileReader& file, const ReadOptions& options);

}  // namespace tensoryard::cli
