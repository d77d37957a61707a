// Splits CSV into fields.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace tensoryard {

struct CsvField {
  absl::string_view text;  // Without its quotes and escapes.
  bool is_quoted = false;
};

// Splits rows as RFC 4180 does, with LF, CRLF or CR as line ends. A row that is only valid with
// backslashes as escapes, as Spark writes them, is read that way.
//
// Arrow's CSV reader does another job: it takes broken quotes as text, and reports no line numbers.
class CsvSplitter {
 public:
  static constexpr size_t kMaxFields = 1 << 20;

  enum class Outcome {
    kRow,
    kNeedsMore,      // The text does not show where the row ends.
    kStrayQuote,     // The field after fields() has a quote in a wrong place.
    kUnclosedQuote,  // The text ends within quotes.
    kTooManyFields,
  };

  explicit CsvSplitter(char separator, bool has_quotes = true)
      : separator_(separator), has_quotes_(has_quotes) {}

  // Splits the first row of `text`. `is_whole` says that no more text follows.
  Outcome Split(absl::string_view text, bool is_whole);

  // Both are valid after kRow, until the next Split or a change to the text.
  const std::vector<CsvField>& fields() const { return fields_; }
  // The row, with its line end.
  absl::string_view row() const { return row_; }

 private:
  Outcome SplitWith(char escape, absl::string_view text, bool is_whole);
  absl::string_view Unescape(absl::string_view text, char escape);

  const char separator_;
  const bool has_quotes_;
  absl::string_view row_;
  std::vector<CsvField> fields_;
  std::deque<std::string> unescaped_;
};

}  // namespace tensoryard
