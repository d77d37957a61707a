// Splits lines of text into a key and its values.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/formats/line_reader.h"

namespace tensoryard::cli {

struct Syntax {
  // ' ' stands for any run of spaces and tabs, as in GloVe and word2vec files.
  char separator = ',';
  // Whether every key is in quotes. Used only with the separator ' ', where a quote is otherwise an
  // ordinary character.
  bool quoted_keys = false;
  // If false, a line with an unclosed quote is read literally when that gives a valid row.
  // Vocabularies have `"` as a word, and their writers rarely quote it.
  bool strict_quotes = false;
};

struct Record {
  // Whether the record has at least one value, and all its values look like numbers.
  bool IsRow() const;

  int64_t line = 0;
  std::optional<absl::string_view> key;  // Unset if the field is empty and unquoted.
  std::vector<absl::string_view> values;
};

class RecordReader {
 public:
  RecordReader(LineReader& lines, Syntax syntax) : lines_(lines), syntax_(syntax) {}

  // Reads the next record, or returns false at the end of the file. Skips blank rows, and drops
  // empty fields at the end of a row. `record` is valid until the next call.
  absl::StatusOr<bool> Next(Record& record);

 private:
  void SplitAtBlanks(absl::string_view line, Record& record);
  void SplitPlain(absl::string_view line, Record& record) const;
  absl::Status SplitQuoted(LineReader::Line line, Record& record);

  LineReader& lines_;
  const Syntax syntax_;
  // Owns the unquoted fields that a Record points to.
  std::vector<std::optional<std::string>> unquoted_;
};

}  // namespace tensoryard::cli
