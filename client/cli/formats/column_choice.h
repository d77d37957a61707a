// The rule for which column of a file is the key, and which make the row. docs/files.md states it.
#pragma once

#include <string>
#include <vector>

#include "client/cli/formats/row_file.h"

namespace tensoryard::cli {

// What a file's first rows show about one column.
struct ColumnFacts {
  enum Kind { kReal, kInteger, kWholeFloat, kText, kVector, kUnusable };

  bool is_whole() const { return kind == kInteger || kind == kWholeFloat; }
  // These set the members below from the column's whole numbers, or its texts.
  void Observe(std::vector<int64_t> numbers);
  void Observe(std::vector<absl::string_view> texts);

  Kind kind = kReal;
  bool is_category = false;  // It is text with few different values.
  bool is_distinct = false;
  bool counts_rows = false;  // It goes 0, 1, 2... or 1, 2, 3...
  bool is_padded = false;    // The file is text that has a blank after every separator.
  int64_t length = 1;        // The count of numbers in a cell.
};

// `names` is empty if the file has no header. Where two readings are plausible, the error gives the
// flags for each.
absl::StatusOr<ColumnChoice> ChooseColumns(const std::vector<ColumnFacts>& columns,
                                           const StringList& names, const ReadOptions& options);

// Whether people usually give this name to a column of keys, as with "id", "item_id" and "word".
bool IsKeyName(absl::string_view name);

// `text` as one word of a shell command, for a hint that is to be pasted.
std::string ShellWord(absl::string_view text);

}  // namespace tensoryard::cli
