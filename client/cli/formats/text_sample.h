// The first records of a text file, split with one separator that it might have.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "client/cli/formats/column_choice.h"
#include "client/cli/formats/records.h"

namespace tensoryard::cli {

inline constexpr size_t kSampleRecords = 64;

struct SampledCell {
  // Whether it is a number or a vector, or stands for one.
  bool is_data() const { return kind != CellKind::kText && !text.empty(); }
  bool is_vector() const { return kind == CellKind::kBrackets || kind == CellKind::kJoined; }

  std::string text;
  bool is_quoted = false;
  CellKind kind = CellKind::kText;
  int64_t whole = 0;
};

struct SampledRecord {
  bool has_data() const;
  StringList Names(size_t width) const;

  int64_t line = 0;
  int64_t last_line = 0;
  std::vector<SampledCell> cells;
};

struct TextSample {
  // What in most rows suggests that the separator is wrong, from the least to the most telling.
  enum Oddity {
    kNone,
    kInnerVector,  // Numbers are joined in a cell that is not the last, or in a blank-separated
                   // file.
    kGluedNumber,  // A cell of text ends in another separator and a number.
  };

  // `text` starts after `lines` lines of the file. `is_whole` says that it runs to the file's end.
  TextSample(absl::string_view text, bool is_whole, char separator, int64_t lines);

  // Both look at the records from `first_row` on.
  std::vector<ColumnFacts> Columns(size_t first_row, const StringList& names) const;
  bool HasBlankAfterSeparator(size_t first_row) const;

  char separator;
  bool has_quoted_keys = false;
  std::vector<SampledRecord> records;
  absl::Status error;  // What ended the sample early.
  size_t width = 0;    // The most common number of cells in a record with numbers.
  int64_t votes = 0;   // How many such records have that width.
  Oddity oddity = kNone;
  bool joins_integer_first =
      false;  // Whether the rows end in a joined vector that starts with one.
};

}  // namespace tensoryard::cli
