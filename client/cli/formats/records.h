// Splits lines of text into a key and its values.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/formats/files.h"

namespace tensoryard::cli {

struct Syntax {
  // ' ' is any run of spaces and tabs, as in GloVe and word2vec files.
  char separator = ',';
  // For ' ', where a quote is an ordinary character of a word unless every key has them.
  bool quoted_keys = false;
  // Otherwise a line that opens a quote, never closes it and is a good row as it stands is taken as
  // it stands, since vocabularies have `"` as a word and their writers rarely quote it.
  bool strict_quotes = false;
};

struct Record {
  // Whether there is a value, and every one looks like a number.
  bool IsRow() const;
  size_t CountNumbers() const;

  int64_t line = 0;
  std::optional<absl::string_view> key;  // Unset if the field is empty and unquoted.
  std::vector<absl::string_view> values;
};

class RecordReader {
 public:
  RecordReader(LineReader& lines, Syntax syntax) : lines_(lines), syntax_(syntax) {}

  // Skips blank rows, and drops empty fields at the end of a row. False at the end of the file.
  // `record` is valid until the next call.
  absl::StatusOr<bool> Next(Record& record);

 private:
  void SplitAtBlanks(absl::string_view line, Record& record);
  void SplitPlain(absl::string_view line, Record& record) const;
  absl::Status SplitQuoted(LineReader::Line line, Record& record);

  LineReader& lines_;
  const Syntax syntax_;
  std::vector<std::optional<std::string>> unquoted_;  // What `record` may point to.
};

}  // namespace tensoryard::cli
