// Splits text into records of cells, and tells what a cell holds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "files/csv_splitter.h"
#include "files/file_reader.h"
#include "tensor/value.h"

namespace tensoryard::cli {

inline constexpr size_t kMaxLineBytes = 64 << 20;

struct Syntax {
  // ' ' stands for any run of spaces and tabs, as in GloVe and word2vec files.
  char separator = ',';
  // Whether every key is in quotes. Used only with the separator ' ', where a quote is otherwise an
  // ordinary character.
  bool quoted_keys = false;
  // If false, a line with an unclosed quote is read literally when that gives a row of numbers.
  // Vocabularies have `"` as a word, and their writers rarely quote it.
  bool strict_quotes = false;
  // If not 0, word2vec's first line has given this count of numbers, and all before them is the
  // key.
  int64_t announced_width = 0;
};

struct Record {
  int64_t line = 0;
  std::vector<CsvField> cells;  // Without the empty ones at the end.
  bool has_empty_tail = false;
};

// Skips blank lines. A record is valid until the next call, and while its text is.
class RecordSplitter {
 public:
  // `lines` have been read already.
  RecordSplitter(Syntax syntax, int64_t lines)
      : syntax_(syntax), csv_(syntax.separator), plain_(syntax.separator, false), lines_(lines) {}

  // Removes the first record from `text`. False if it has no whole one. `is_whole` says that no
  // more text follows.
  absl::StatusOr<bool> Split(absl::string_view& text, bool is_whole, Record& record);
  // Consumes the next record of `file`. False at its end.
  absl::StatusOr<bool> Read(FileReader& file, Record& record);
  // Removes the first line from `text`, and returns it without its end.
  std::optional<absl::string_view> TakeLine(absl::string_view& text, bool is_whole);

  int64_t lines() const { return lines_; }

 private:
  void SplitAtBlanks(absl::string_view line, Record& record);

  const Syntax syntax_;
  CsvSplitter csv_;
  CsvSplitter plain_;
  int64_t lines_;
  std::string unquoted_key_;
};

// Passes over `skipped` lines, and loads the next megabytes into the file's window, or a few lines
// if those are longer. Returns whether more follows.
absl::StatusOr<bool> LoadFirstLines(FileReader& file, int64_t skipped);

enum class CellKind {
  kInteger,
  kWholeFloat,
  kReal,
  kBrackets,  // A vector such as "[1, 2]".
  kJoined,    // A vector such as "1 2" or "1|2".
  kDamaged,   // Empty, a marker such as "n/a" or "nan", or something that starts like a number.
  kText,
};

// Sets `whole` for kInteger and kWholeFloat.
CellKind KindOfCell(absl::string_view cell, int64_t& whole);
// Sets `numbers` to the parts of a cell that holds a vector.
void SplitVector(absl::string_view cell, std::vector<absl::string_view>& numbers);

absl::string_view CellAsName(absl::string_view cell);
// The names that `header` gives to `width` columns. R leaves out the name of the first.
StringList NamesOf(const StringList& header, size_t width);

}  // namespace tensoryard::cli
