#include "client/cli/formats/text_dialect.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/text.h"
#include "client/cli/formats/text_columns.h"
#include "client/cli/formats/typed_header.h"
#include "files/number_text.h"

namespace tensoryard::cli {
namespace {

constexpr size_t kSampleLines = 64;
constexpr char kSeparators[] = "\t;,| ";
constexpr const char* kNames[] = {"tab", "semicolon", "comma", "pipe", "space"};

// One of the file's first records.
struct Line {
  int64_t number = 0;
  int64_t last_number = 0;  // A quoted cell can span lines.
  size_t end = 0;           // The offset of the next line.
  StringList cells;
  bool has_number = false;
  bool has_data = false;  // It has a number, a vector, or a marker such as "n/a".
  bool has_fraction = false;
  bool has_quoted_key = false;
  bool is_misread = false;           // See ShowsOtherSeparator.
  bool joins_integer_first = false;  // It ends like "1 0.5 0.25", whose 1 may be part of the key.
};

// The file's first records, split with one separator that it might have.
struct Sample {
  absl::string_view name;
  Syntax syntax;
  std::vector<Line> lines;
  absl::Status error;      // What ended the sample early.
  size_t width = 0;        // The most common number of cells in a line with numbers.
  std::vector<Line> rows;  // The lines with numbers that have this width.
};

// Whether an unquoted cell looks as if the file had another separator: it is text that ends in a
// separator and a number, or it has joined numbers where no vector is expected.
bool ShowsOtherSeparator(absl::string_view cell, CellKind kind, bool is_key, bool may_be_vector) {
  const size_t at = cell.find_last_of(kSeparators);
  if (kind == CellKind::kJoined) return !may_be_vector;
  if (kind < CellKind::kDamaged || at == cell.npos) return false;
  const absl::string_view tail = cell.substr(at + 1);
  // A key may be "route 66", or a comma by itself.
  if (tail.empty()) return !is_key || at > 0;
  return LooksLikeNumber(tail) && (cell[at] != ' ' || absl::StrContains(tail, '.'));
}

Line Examine(const Record& record, char separator) {
  Line line = {.number = record.line, .has_quoted_key = record.cells[0].is_quoted};
  for (const CsvField& field : record.cells) {
    const bool is_key = line.cells.empty();
    const absl::string_view cell = absl::StripAsciiWhitespace(line.cells.emplace_back(field.text));
    int64_t whole = 0;
    const CellKind kind = KindOfCell(cell, whole);
    line.has_number |= kind < CellKind::kDamaged || LooksLikeNumber(cell);
    // A key may look like a marker, as the word "none" does.
    line.has_data |= is_key ? kind < CellKind::kDamaged : kind != CellKind::kText && !cell.empty();
    line.has_fraction |= kind == CellKind::kReal || kind == CellKind::kWholeFloat;
    const bool may_be_vector = separator != ' ' && &field == &record.cells.back();
    line.is_misread |= !field.is_quoted && ShowsOtherSeparator(cell, kind, is_key, may_be_vector);
    line.joins_integer_first = kind == CellKind::kJoined && !field.is_quoted &&
                               cell.find_first_of(kSeparators) < cell.find('.');
  }
  return line;
}

Sample Split(absl::string_view text, bool is_whole, int64_t skipped, Sample sample) {
  RecordSplitter splitter(sample.syntax, skipped);
  std::map<size_t, std::vector<Line>> by_width;
  absl::string_view rest = text;
  for (Record record; sample.lines.size() < kSampleLines;) {
    const absl::StatusOr<bool> found = splitter.Split(rest, is_whole, record);
    sample.error = found.status();
    if (!found.value_or(false)) break;
    Line& line = sample.lines.emplace_back(Examine(record, sample.syntax.separator));
    line.last_number = splitter.lines();
    line.end = text.size() - rest.size();
    sample.width = line.cells.size();
    if (line.has_number) by_width[sample.width].push_back(line);
  }
  for (auto& [width, rows] : by_width) {
    if (rows.size() < sample.rows.size()) continue;
    sample.width = width;
    sample.rows = std::move(rows);
  }
  // Among blanks, a quote is part of a word unless every key is quoted.
  const auto is_bare = [](const Line& line) { return line.has_data && !line.has_quoted_key; };
  if (sample.syntax.quoted_keys && std::ranges::any_of(sample.lines, is_bare))
    return Split(text, is_whole, skipped, {sample.name, {' '}});
  return sample;
}

// Whether `names` number the columns, as pandas does for a matrix: 0, 1, 2... or 1, 2, 3...
bool IsNumbered(const StringList& names) {
  std::vector<int64_t> numbers;
  for (const std::string& name : names) {
    if (int64_t number = 0; absl::SimpleAtoi(name, &number)) numbers.push_back(number);
  }
  ColumnFacts facts;
  facts.Observe(numbers);
  return facts.counts_rows && (numbers.size() > 1 || numbers[0] == 0);
}

// A header names every column, with words or with numbers beside a label such as "id".
bool IsHeader(const Line& line, size_t width) {
  const StringList names = NamesOf(line.cells, width);
  const size_t labels = std::ranges::count_if(names, [](const std::string& name) {
    return name.empty() || name == "label" || IsKeyName(name) || name.starts_with("Unnamed: ");
  });
  const size_t numbers = std::ranges::count_if(names, [](const std::string& name) {
    return !name.empty() && std::ranges::all_of(name, absl::ascii_isdigit);
  });
  if (!line.has_data) return names.size() == width;
  return line.cells.size() == width && labels > 0 && labels + numbers == width && IsNumbered(names);
}

// Returns the header, which only titles may precede, or null.
const Line* FindHeader(const Sample& sample) {
  for (const Line& line : sample.lines) {
    // A line that is one short is a header only if a row follows, since a title can be too.
    const Line* next = &line != &sample.lines.back() ? &line + 1 : nullptr;
    const bool is_above_row = next != nullptr && next->has_data && !IsHeader(*next, sample.width);
    const bool is_full = line.cells.size() >= sample.width;
    if (IsHeader(line, sample.width) && (is_full || (is_above_row && line.cells.size() > 1)))
      return &line;
    if (line.has_data && line.cells.size() == sample.width) break;
  }
  return nullptr;
}

// Of the separators that give many rows, one that misreads none wins, then a tab or one that gives
// a header, and then the earliest.
absl::StatusOr<Sample> ChooseSeparator(std::vector<Sample> samples) {
  const auto votes = [](const Sample& each) { return each.width > 1 ? each.rows.size() : 0; };
  const size_t most = votes(*std::ranges::max_element(samples, {}, votes));
  const auto size = [](const Sample& each) { return std::pair(each.rows.size(), each.width); };
  if (most == 0) return *std::ranges::max_element(samples, {}, size);
  std::erase_if(samples, [&](const Sample& each) { return 2 * votes(each) < most; });
  const auto misreads = [](const Sample& each) {
    return 2 * std::ranges::count_if(each.rows, &Line::is_misread) > std::ssize(each.rows);
  };
  const auto is_sure = [](auto& each) { return each.name == "tab" || FindHeader(each) != nullptr; };
  std::ranges::stable_sort(
      samples, {}, [&](const Sample& each) { return std::pair(misreads(each), !is_sure(each)); });
  const Sample& best = samples[0];
  if (samples.size() == 1 || is_sure(best)) return best;
  // A comma may be a decimal mark.
  const Sample& next = samples[1];
  const bool is_tied = !misreads(next) && (best.name == "comma" || next.name == "comma");
  if (!is_tied && !misreads(best) && !std::ranges::all_of(best.rows, &Line::joins_integer_first))
    return best;
  const auto hint = [](const Sample& each) {
    return absl::StrCat("\n  if a row starts with the field ", Quote(each.lines.back().cells[0]),
                        ", pass --separator ", each.name);
  };
  return Invalid("it can be split in two ways, as if it mixed two separators:%s%s", hint(best),
                 hint(next));
}

// Fills `dialect` if the first line is word2vec's "COUNT WIDTH".
absl::Status FindCountLine(const Sample& sample, bool is_vec, TextDialect& dialect) {
  const std::vector<Line>& lines = sample.lines;
  int64_t count = 0;
  size_t width = 0;
  if (sample.syntax.separator != ' ' || lines.empty() || lines[0].cells.size() != 2 ||
      !absl::SimpleAtoi(lines[0].cells[0], &count) ||
      !absl::SimpleAtoi(lines[0].cells[1], &width) || count < 0 || width < 1 ||
      width >= CsvSplitter::kMaxFields)
    return absl::OkStatus();
  const auto rows = absl::MakeConstSpan(lines).subspan(1);
  const bool fits =
      std::ranges::any_of(rows, [&](auto& row) { return row.cells.size() == width + 1; });
  // With one number per row, the line could itself be a row, so its row count must match too.
  const bool has_count = std::min<size_t>(count, kSampleLines - 1) == rows.size();
  if (!is_vec && (!fits || (width == 1 && !has_count))) return absl::OkStatus();
  if (!fits && !rows.empty() && std::ranges::all_of(rows, &Line::has_fraction)) {
    return Invalid(
        "line %d announces %d numbers in a row, but line %d has %d; if that is intended, pass "
        "--skip-lines %d",
        lines[0].number, width, rows[0].number, rows[0].cells.size() - 1, lines[0].number);
  }
  dialect.syntax = {.separator = ' ', .announced_width = static_cast<int64_t>(width)};
  dialect.columns = KeyAndNumbers(width);
  dialect.announced_rows = count;
  return absl::OkStatus();
}

// Returns the number of titles in a file without a header. A line with data may be a damaged row,
// and so is no title.
absl::StatusOr<size_t> CountTitles(const Sample& sample, const ReadOptions& options) {
  const std::vector<Line>& lines = sample.lines;
  const auto first = std::ranges::find_if(lines, &Line::has_data);
  if (first == lines.end())
    return Invalid("line %d has no numbers, and nor do the lines after it", lines[0].number);
  if (first != lines.begin() && sample.name != "space" && first[-1].cells.size() > sample.width) {
    return Invalid(
        "line %d: the header above it has %d columns, but this has %d; if that is no header, pass "
        "--skip-lines %d",
        first->number, first[-1].cells.size(), sample.width, first[-1].last_number);
  }
  if (first + 1 != lines.end() && !first->has_fraction &&
      std::ranges::all_of(first + 1, lines.end(), &Line::has_fraction)) {
    // A row of two or three numbers may well start 1, 2.
    const bool has_zero = std::ranges::count(first->cells, "0") > 0;
    const std::string line = absl::StrCat("line ", first->number);
    if (IsNumbered(first->cells) && sample.width > (has_zero ? 2 : 4))
      return Invalid(
          "%s could be a row or a header that numbers the columns; pass --header or "
          "--no-header",
          line);
    if (lines.end() - first > 2)
      options.note("took " + line +
                   " for a row, though only it has no fractions; if it is a header, pass --header");
  }
  return first - lines.begin();
}

// Fills `dialect`, and returns the last line before the rows.
absl::StatusOr<Line> Detect(std::vector<Sample> samples, bool is_vec, const ReadOptions& options,
                            TextDialect& dialect) {
  if (options.header != false) TY_RETURN_IF_ERROR(FindCountLine(samples.back(), is_vec, dialect));
  if (dialect.announced_rows) return samples.back().lines[0];
  for (const Sample& sample : samples) {
    for (const Line& line : sample.lines) {
      if (line.has_data) break;
      dialect.names = NamesOf(line.cells, line.cells.size());
      dialect.layout = ParseTypedHeader(dialect.names);
      dialect.syntax = {.separator = sample.syntax.separator, .strict_quotes = true};
      if (dialect.layout) return line;
    }
  }
  TY_ASSIGN_OR_RETURN(const Sample sample, ChooseSeparator(std::move(samples)));
  const auto lines = absl::MakeConstSpan(sample.lines);
  dialect = {.syntax = sample.syntax};
  size_t leading = 0;
  const Line* header = FindHeader(sample);
  if (options.header.value_or(header != nullptr) && !lines.empty()) {
    leading = header != nullptr ? header - lines.data() + 1 : 1;
    dialect.names = NamesOf(lines[leading - 1].cells, sample.width);
    if (dialect.names.size() != sample.width) dialect.names.clear();
  } else if (!options.header && !lines.empty()) {
    TY_ASSIGN_OR_RETURN(leading, CountTitles(sample, options));
  }
  const bool is_header_expected = options.first_choice && !dialect.names.empty();
  for (const Line& line : lines.first(is_header_expected ? leading - 1 : leading))
    options.note(absl::StrFormat("skipped line %d, which starts %s, as a title or header",
                                 line.number, Quote(Truncate(line.cells[0], 40))));
  if (leading == lines.size()) TY_RETURN_IF_ERROR(sample.error);
  std::vector<StringList> rows;
  for (const Line& line : lines.subspan(leading)) rows.push_back(line.cells);
  if (!rows.empty() || leading == kSampleLines)
    dialect.columns = SurveyColumns(std::move(rows), dialect.names, sample.width);
  return leading > 0 ? lines[leading - 1] : Line{.last_number = options.skip_lines};
}

}  // namespace

absl::StatusOr<TextDialect> DetectDialect(FileReader& file, const ReadOptions& options) {
  TY_ASSIGN_OR_RETURN(const bool has_more, LoadFirstLines(file, options.skip_lines));
  std::vector<Sample> samples;
  for (size_t i = 0; i < std::size(kNames); ++i) {
    const Syntax syntax = {kSeparators[i], /*quoted_keys=*/kSeparators[i] == ' '};
    if (options.separator.value_or(syntax.separator) != syntax.separator) continue;
    samples.push_back(Split(file.window(), !has_more, options.skip_lines, {kNames[i], syntax}));
  }
  const bool is_vec = absl::StrContains(absl::AsciiStrToLower(file.path()) + ".", ".vec.");
  TextDialect dialect;
  TY_ASSIGN_OR_RETURN(const Line last, Detect(std::move(samples), is_vec, options, dialect));
  if (dialect.layout) dialect.columns = KeyAndNumbers(dialect.names.size() - 1);
  dialect.leading_lines = last.last_number;
  file.Consume(last.end);
  return dialect;
}

}  // namespace tensoryard::cli
