#include "client/cli/formats/records.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "files/number_text.h"

namespace tensoryard::cli {
namespace {

bool IsBlank(char c) { return c == ' ' || c == '\t'; }
bool IsLineEnd(char c) { return c == '\n' || c == '\r'; }
bool IsNumberCell(const CsvField& cell) {
  return LooksLikeNumber(absl::StripAsciiWhitespace(cell.text));
}
bool IsInQuotes(absl::string_view text) {
  return text.size() >= 2 && text.front() == '"' && text.back() == '"';
}

void SetCells(const std::vector<CsvField>& cells, Record& record) {
  record.cells = cells;
  while (!record.cells.empty() && absl::StripAsciiWhitespace(record.cells.back().text).empty() &&
         (!record.cells.back().is_quoted || record.cells.front().text.empty())) {
    record.cells.pop_back();
  }
  record.has_empty_tail = record.cells.size() < cells.size();
}

// Whether `cell` is one number with its thousands set apart, such as "1,234.5" or "1 234 567".
bool HasThousands(absl::string_view cell) {
  const std::vector<absl::string_view> groups =
      absl::StrSplit(absl::StripPrefix(cell, "-"), absl::ByAnyChar("., "));
  const auto is_digits = [](absl::string_view group) {
    return std::ranges::all_of(group, absl::ascii_isdigit);
  };
  const auto has_three = [](absl::string_view group) { return group.size() == 3; };
  return groups.size() >= 2 && groups.size() <= 6 && groups[0].size() <= 3 &&
         !absl::StartsWith(groups[0], "0") && has_three(groups[1]) &&
         std::ranges::all_of(groups, is_digits) &&
         std::all_of(groups.begin() + 1, groups.end() - 1, has_three) &&
         (std::ranges::count(cell, '.') < 2 || cell.find_last_of(", ") > cell.rfind('.'));
}

}  // namespace

std::optional<absl::string_view> RecordSplitter::TakeLine(absl::string_view& text, bool is_whole) {
  const size_t length = std::ranges::find_if(text, IsLineEnd) - text.begin();
  // The byte after the line's end must be there too, to tell CR from CRLF.
  if (is_whole ? text.empty() : length + 1 >= text.size()) return std::nullopt;
  const absl::string_view line = text.substr(0, length);
  text.remove_prefix(std::min(text.size(), length + (text.substr(length, 2) == "\r\n" ? 2 : 1)));
  ++lines_;
  return line;
}

absl::StatusOr<bool> RecordSplitter::Split(absl::string_view& text, bool is_whole, Record& record) {
  using enum CsvSplitter::Outcome;
  for (record.cells.clear(); record.cells.empty();) {
    const absl::string_view start = text;
    const std::optional<absl::string_view> line = TakeLine(text, is_whole);
    if (!line) return false;
    record.line = lines_;
    if (syntax_.separator == ' ') {
      SplitAtBlanks(*line, record);
      continue;
    }
    CsvSplitter::Outcome outcome = csv_.Split(*line, true);
    if (outcome != kRow && !syntax_.strict_quotes && plain_.Split(*line, true) == kRow) {
      SetCells(plain_.fields(), record);
      // A quote inside an unquoted field can only be a literal quote.
      const auto opens_quote = [](const CsvField& cell) {
        return absl::StartsWith(cell.text, "\"");
      };
      if (std::ranges::none_of(record.cells, opens_quote) ||
          (record.cells.size() > 1 &&
           std::all_of(record.cells.begin() + 1, record.cells.end(), IsNumberCell))) {
        return true;
      }
    }
    if (outcome == kUnclosedQuote) {  // The field has line ends in it.
      outcome = csv_.Split(start, is_whole);
      text = start.substr(outcome == kRow ? csv_.row().size() : 0);
      absl::string_view row = outcome == kRow ? csv_.row() : "";
      for (--lines_; TakeLine(row, true);) continue;
      if (outcome == kNeedsMore) return false;
    }
    if (outcome == kTooManyFields)
      return Invalid("line %d: it may have at most %d fields", record.line,
                     CsvSplitter::kMaxFields);
    if (outcome != kRow)
      return Invalid("line %d: a quote is not closed where its field ends", record.line);
    SetCells(csv_.fields(), record);
  }
  return true;
}

absl::StatusOr<bool> RecordSplitter::Read(FileReader& file, Record& record) {
  for (bool is_whole = false;;) {
    absl::string_view rest = file.window();
    TY_ASSIGN_OR_RETURN(const bool found, Split(rest, is_whole, record));
    file.Consume(file.window().size() - rest.size());
    if (found || is_whole) return found;
    if (rest.size() > kMaxLineBytes)
      return Invalid("line %d: a row may be at most %s long; is a quote not closed?", lines_ + 1,
                     FormatBytes(kMaxLineBytes));
    TY_ASSIGN_OR_RETURN(const bool has_more, file.Widen());
    is_whole = !has_more;
  }
}

void RecordSplitter::SplitAtBlanks(absl::string_view line, Record& record) {
  auto& cells = record.cells;
  for (auto end = line.begin();;) {
    const auto begin = std::find_if_not(end, line.end(), IsBlank);
    if (begin == line.end()) break;
    end = std::find_if(begin, line.end(), IsBlank);
    cells.push_back({{begin, static_cast<size_t>(end - begin)}});
  }
  if (const int64_t width = syntax_.announced_width; width > 0) {
    if (std::ssize(cells) < width) return;
    absl::string_view key = line.substr(0, cells.end()[-width].text.begin() - line.begin());
    const size_t last = key.find_last_not_of(" \t");
    key = key.substr(0, last != key.npos ? last + 1 : std::max<size_t>(key.size(), 1) - 1);
    cells.erase(cells.begin(), cells.end() - width);
    if (!key.empty()) cells.insert(cells.begin(), {key, true});
    return;
  }
  if (cells.empty()) return;
  // A key runs up to the first number: some of GloVe's have spaces, such as ". . .".
  auto key_end = cells.begin() + 1;
  if (syntax_.quoted_keys && cells[0].text[0] == '"') {
    const auto up_to = [&](auto end) {
      return absl::string_view(cells[0].text.begin(), end[-1].text.end() - cells[0].text.begin());
    };
    while (key_end != cells.end() && !IsInQuotes(up_to(key_end))) ++key_end;
  } else if (!IsNumberCell(cells[0])) {
    key_end = std::find_if(key_end, cells.end(), IsNumberCell);
    if (key_end == cells.end()) key_end = cells.begin() + 1;
  }
  absl::string_view key(cells[0].text.begin(), key_end[-1].text.end() - cells[0].text.begin());
  const bool is_quoted = IsInQuotes(key) && (syntax_.quoted_keys || absl::StrContains(key, ' '));
  if (is_quoted)
    key = unquoted_key_ = absl::StrReplaceAll(key.substr(1, key.size() - 2), {{"\"\"", "\""}});
  cells.erase(cells.begin() + 1, key_end);
  cells[0] = {key, is_quoted};
}

absl::StatusOr<bool> LoadFirstLines(FileReader& file, int64_t skipped) {
  TY_RETURN_IF_ERROR(file.StartText());
  for (int64_t i = 0; i < skipped; ++i) {
    TY_ASSIGN_OR_RETURN(const auto line, file.NextLine());
    if (!line) break;
  }
  TY_ASSIGN_OR_RETURN(bool has_more, file.ExtendTo(4 << 20));
  while (has_more && file.window().size() < 2 * kMaxLineBytes &&
         std::ranges::count_if(file.window(), IsLineEnd) < 8) {
    TY_ASSIGN_OR_RETURN(has_more, file.Widen());
  }
  return has_more;
}

CellKind KindOfCell(absl::string_view cell, int64_t& whole) {
  cell = absl::StripAsciiWhitespace(cell);
  const bool has_digit = std::ranges::any_of(cell, absl::ascii_isdigit);
  if (has_digit && LooksLikeNumber(cell)) {
    const std::string with_point = absl::StrReplaceAll(cell, {{",", "."}});
    const bool is_plain = with_point.find_first_of(".eE") == std::string::npos;
    auto* const out = reinterpret_cast<std::byte*>(&whole);
    if (ParseElement(with_point, DType::kInt64, out) ||
        ParseElement(with_point, DType::kUint64, out))
      return is_plain ? CellKind::kInteger : CellKind::kWholeFloat;
    return is_plain ? CellKind::kText : CellKind::kReal;  // An integer that long is an id.
  }
  for (const char* missing : {"", "na", "n/a", "#n/a", "null", "none", "-", "?"}) {
    if (absl::EqualsIgnoreCase(cell, missing) || LooksLikeNumber(cell)) return CellKind::kDamaged;
  }
  if (has_digit && !HasThousands(cell)) {
    std::vector<absl::string_view> numbers;
    SplitVector(cell, numbers);
    const auto is_entry = [](absl::string_view number) {
      return LooksLikeNumber(number) || number == "...";
    };
    const bool has_brackets = absl::StrContains("])}", cell.back());
    if (numbers.size() >= (has_brackets ? 1 : 2) && std::ranges::all_of(numbers, is_entry))
      return has_brackets ? CellKind::kBrackets : CellKind::kJoined;
  }
  const size_t point = cell.find('.');
  const bool is_damaged = HasThousands(cell) || (point != cell.npos && point + 1 < cell.size() &&
                                                 LooksLikeNumber(cell.substr(0, point + 2)));
  return is_damaged ? CellKind::kDamaged : CellKind::kText;
}

void SplitVector(absl::string_view cell, std::vector<absl::string_view>& numbers) {
  // Beside another separator, a comma between two digits is a decimal mark.
  const size_t comma = cell.find(',');
  const bool is_decimal = comma != cell.npos && comma + 1 < cell.size() &&
                          absl::ascii_isdigit(cell[comma + 1]) &&
                          cell.find_first_of(" ;|") != cell.npos && !absl::StrContains(cell, '.') &&
                          !absl::StrContains(cell, ", ");
  numbers.clear();
  const char* const marks = is_decimal ? " \t\r\n;|[](){}" : ", \t\r\n;|[](){}";
  for (const absl::string_view part :
       absl::StrSplit(cell, absl::ByAnyChar(marks), absl::SkipEmpty())) {
    // Python prints these around the numbers.
    if (part != "array" && part != "tensor" && !absl::StartsWith(part, "np.") &&
        !absl::StartsWith(part, "dtype="))
      numbers.push_back(part);
  }
}

absl::string_view CellAsName(absl::string_view cell) {
  // np.savetxt puts "# " before its header.
  cell =
      absl::StripAsciiWhitespace(absl::StripPrefix(absl::StripPrefix(cell, "\xef\xbb\xbf"), "# "));
  return IsInQuotes(cell) ? cell.substr(1, cell.size() - 2) : cell;
}

StringList NamesOf(const StringList& header, size_t width) {
  StringList names(header.size() + 1 == width ? 1 : 0);
  for (const std::string& cell : header) names.emplace_back(CellAsName(cell));
  if (names.size() == width + 1 && names[0] == "#") names.erase(names.begin());
  return names;
}

}  // namespace tensoryard::cli
