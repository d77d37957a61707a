#include "files/csv_splitter.h"

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"

namespace tensoryard {
namespace {

// The place of the quote that closes a field whose text starts at `at`, or the end of `text`.
size_t ClosingQuote(absl::string_view text, size_t at, char escape) {
  for (; at < text.size(); ++at) {
    if (text[at] == escape && at + 1 < text.size() &&
        (text[at + 1] == '"' || text[at + 1] == escape)) {
      ++at;
    } else if (text[at] == '"') {
      break;
    }
  }
  return at;
}

}  // namespace

CsvSplitter::Outcome CsvSplitter::Split(absl::string_view text, bool is_whole) {
  const Outcome outcome = SplitWith('"', text, is_whole);
  // Only a quoted field can have an escape.
  if (outcome == Outcome::kRow && unescaped_.empty()) return outcome;
  const size_t line_end = text.find_first_of("\r\n");
  if (outcome == Outcome::kRow && (line_end == text.npos || row_.size() <= line_end + 2))
    return outcome;
  // `"12\""` ends its field for Spark, but not in RFC 4180, where it would swallow the next lines.
  const bool is_broken = outcome == Outcome::kStrayQuote || outcome == Outcome::kUnclosedQuote;
  if (!absl::StrContains(text.substr(0, is_broken ? text.npos : line_end), "\\\"") &&
      (is_whole || !is_broken)) {
    return outcome;
  }
  const Outcome other = SplitWith('\\', text, is_whole);
  if (other == Outcome::kRow && (is_broken || row_.size() <= line_end + 2)) return other;
  if (other == Outcome::kNeedsMore && is_broken) return other;
  return SplitWith('"', text, is_whole);
}

CsvSplitter::Outcome CsvSplitter::SplitWith(char escape, absl::string_view text, bool is_whole) {
  const auto ends_field = [&](char c) { return c == separator_ || c == '\n' || c == '\r'; };
  fields_.clear();
  unescaped_.clear();
  for (size_t at = 0; fields_.size() < kMaxFields; ++at) {
    const size_t start = at;
    const bool is_quoted = has_quotes_ && at < text.size() && text[at] == '"';
    if (is_quoted) {
      at = ClosingQuote(text, at + 1, escape);
      if (at++ == text.size()) return is_whole ? Outcome::kUnclosedQuote : Outcome::kNeedsMore;
    } else {
      while (at < text.size() && !ends_field(text[at]) && !(has_quotes_ && text[at] == '"')) ++at;
    }
    if (at + 1 >= text.size() && !is_whole) return Outcome::kNeedsMore;
    if (at < text.size() && !ends_field(text[at])) return Outcome::kStrayQuote;
    const absl::string_view field = text.substr(start, at - start);
    fields_.push_back(
        {is_quoted ? Unescape(field.substr(1, field.size() - 2), escape) : field, is_quoted});
    if (at < text.size() && text[at] == separator_) continue;
    row_ = text.substr(0, at + (text.substr(at, 2) == "\r\n" ? 2 : 1));
    return Outcome::kRow;
  }
  return Outcome::kTooManyFields;
}

absl::string_view CsvSplitter::Unescape(absl::string_view text, char escape) {
  if (!absl::StrContains(text, escape)) return text;
  return unescaped_.emplace_back(escape == '"'
                                     ? absl::StrReplaceAll(text, {{"\"\"", "\""}})
                                     : absl::StrReplaceAll(text, {{"\\\"", "\""}, {"\\\\", "\\"}}));
}

}  // namespace tensoryard
