#include "client/cli/formats/text_sample.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "files/number_text.h"

namespace tensoryard::cli {
namespace {

bool HasGluedNumber(const SampledCell& cell, bool is_first) {
  const absl::string_view text = absl::StripAsciiWhitespace(cell.text);
  const size_t at = text.find_last_of("\t;,| ");
  if (cell.is_quoted || cell.kind < CellKind::kDamaged || at == text.npos) return false;
  const absl::string_view tail = text.substr(at + 1);
  // A key may be "route 66", or a comma by itself.
  if (tail.empty()) return !is_first || at > 0;
  return LooksLikeNumber(tail) && (text[at] != ' ' || absl::StrContains(tail, '.'));
}

TextSample::Oddity OddityOf(const SampledRecord& record, char separator) {
  TextSample::Oddity oddity = TextSample::kNone;
  for (const SampledCell& cell : record.cells) {
    if (HasGluedNumber(cell, &cell == &record.cells.front())) return TextSample::kGluedNumber;
    if (cell.kind == CellKind::kJoined && !cell.is_quoted &&
        (separator == ' ' || &cell != &record.cells.back()))
      oddity = TextSample::kInnerVector;
  }
  return oddity;
}

// Whether every line but the first, which may be a title, starts with a quoted key.
bool HasQuotedKeys(absl::string_view text, bool is_whole) {
  RecordSplitter lines({}, 0);
  bool has_one = false;
  while (const auto line = lines.lines() < int64_t{kSampleRecords} ? lines.TakeLine(text, is_whole)
                                                                   : std::nullopt) {
    const absl::string_view start = absl::StripLeadingAsciiWhitespace(*line);
    const bool is_quoted = absl::StartsWith(start, "\"") && start.rfind('"') > 0;
    if (!is_quoted && !start.empty() &&
        (lines.lines() > 1 || std::ranges::any_of(start, absl::ascii_isdigit)))
      return false;
    has_one |= is_quoted;
  }
  return has_one;
}

}  // namespace

bool SampledRecord::has_data() const {
  // A key may look like a marker, as the word "none" does.
  return std::any_of(cells.begin() + 1, cells.end(),
                     [](const SampledCell& cell) { return cell.is_data(); }) ||
         cells[0].kind < CellKind::kDamaged;
}

StringList SampledRecord::Names(size_t width) const {
  Record header;
  for (const SampledCell& cell : cells) header.cells.push_back({cell.text});
  return NamesOf(header, width);
}

TextSample::TextSample(absl::string_view text, bool is_whole, char its_separator, int64_t lines)
    : separator(its_separator), has_quoted_keys(separator == ' ' && HasQuotedKeys(text, is_whole)) {
  RecordSplitter splitter({separator, has_quoted_keys}, lines);
  std::map<size_t, int64_t> rows_of_width;
  for (Record record; records.size() < kSampleRecords;) {
    const absl::StatusOr<bool> found = splitter.Split(text, is_whole, record);
    error = found.status();
    if (!found.value_or(false)) break;
    SampledRecord& sampled = records.emplace_back(SampledRecord{record.line, splitter.lines()});
    bool has_number = false;
    for (const CsvField& field : record.cells) {
      SampledCell& cell =
          sampled.cells.emplace_back(SampledCell{std::string(field.text), field.is_quoted});
      cell.kind = KindOfCell(field.text, cell.whole);
      has_number |= cell.kind < CellKind::kDamaged || LooksLikeNumber(field.text);
    }
    const size_t size = sampled.cells.size();
    if (votes == 0) width = size;
    if (has_number &&
        std::pair(++rows_of_width[size], size) > std::pair(votes, votes > 0 ? width : 0)) {
      width = size;
      votes = rows_of_width[size];
    }
  }
  std::vector<Oddity> oddities;
  joins_integer_first = true;
  for (const SampledRecord& record : records) {
    if (record.cells.size() != width || !record.has_data()) continue;
    oddities.push_back(OddityOf(record, separator));
    const SampledCell& last = record.cells.back();
    const absl::string_view start = absl::StripAsciiWhitespace(last.text);
    joins_integer_first &= last.kind == CellKind::kJoined && !last.is_quoted &&
                           !absl::StrContains(start.substr(0, start.find_first_of("\t;,| ")), '.');
  }
  std::ranges::sort(oddities);
  if (!oddities.empty()) oddity = oddities[(oddities.size() - 1) / 2];
}

std::vector<ColumnFacts> TextSample::Columns(size_t first_row, const StringList& names) const {
  std::vector<const SampledRecord*> rows;
  for (const SampledRecord& record : absl::MakeConstSpan(records).subspan(first_row)) {
    const bool repeats_header = !names.empty() && record.Names(width) == names;
    if (record.cells.size() == width && !repeats_header) rows.push_back(&record);
  }
  std::vector<ColumnFacts> columns(std::max<size_t>(width, 1));
  bool has_text = false;
  std::vector<absl::string_view> numbers;
  for (size_t i = 0; i < width; ++i) {
    ColumnFacts& column = columns[i];
    std::map<CellKind, size_t> count;
    std::vector<int64_t> wholes;
    const SampledCell* vector = nullptr;
    for (const SampledRecord* row : rows) {
      const SampledCell& cell = row->cells[i];
      ++count[cell.kind];
      if (cell.kind <= CellKind::kWholeFloat) wholes.push_back(cell.whole);
      if (cell.is_vector() && vector == nullptr) vector = &cell;
    }
    const size_t texts = count[CellKind::kText];
    // A few words among numbers are damage, except in the first column, where most keys are.
    const bool is_text =
        i == 0 ? texts + count[CellKind::kDamaged] > 0 &&
                     (texts > 0 || count[CellKind::kReal] + count[CellKind::kWholeFloat] == 0) &&
                     2 * count[CellKind::kReal] <= rows.size()
        : has_text ? texts > 0 && texts + count[CellKind::kDamaged] == rows.size()
                   : 2 * texts > rows.size();
    if (2 * (count[CellKind::kBrackets] + count[CellKind::kJoined]) > rows.size()) {
      SplitVector(vector->text, numbers);
      column = {.kind = ColumnFacts::kVector, .length = std::ssize(numbers)};
    } else if (is_text) {
      column.kind = ColumnFacts::kText;
      has_text = true;
      std::vector<absl::string_view> cells;
      for (const SampledRecord* row : rows) cells.emplace_back(row->cells[i].text);
      column.Observe(std::move(cells));
    } else if (!wholes.empty() && count[CellKind::kReal] == 0) {
      column.kind =
          count[CellKind::kWholeFloat] > 0 ? ColumnFacts::kWholeFloat : ColumnFacts::kInteger;
      column.Observe(std::move(wholes));
    }
  }
  return columns;
}

bool TextSample::HasBlankAfterSeparator(size_t first_row) const {
  return std::ranges::all_of(
      absl::MakeConstSpan(records).subspan(first_row), [](const SampledRecord& row) {
        return std::all_of(row.cells.begin() + 1, row.cells.end(), [](const SampledCell& cell) {
          return absl::StartsWith(cell.text, " ");
        });
      });
}

}  // namespace tensoryard::cli
