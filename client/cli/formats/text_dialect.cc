#include "client/cli/formats/text_dialect.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "client/cli/formats/text_sample.h"
#include "client/cli/formats/typed_header.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

constexpr std::pair<char, const char*> kSeparators[] = {
    {'\t', "tab"}, {';', "semicolon"}, {',', "comma"}, {'|', "pipe"}, {' ', "space"}};

// Whether the record's numbers go 0, 1, 2..., as in the header that pandas writes for a matrix.
bool IsNumbered(const SampledRecord& record) {
  std::vector<int64_t> numbers;
  for (const SampledCell& cell : record.cells) {
    if (cell.kind == CellKind::kInteger) numbers.push_back(cell.whole);
    if (cell.kind != CellKind::kInteger && cell.is_data()) return false;
  }
  ColumnFacts facts;
  facts.Observe(numbers);
  return facts.counts_rows && (numbers.size() > 1 || numbers[0] == 0);
}

bool IsHeader(const SampledRecord& record, size_t width) {
  const auto is_label = [](const std::string& name) {
    return name.empty() || name == "label" || IsKeyName(name) ||
           absl::StartsWith(name, "Unnamed: ");
  };
  const auto is_number = [](const std::string& name) {
    return !name.empty() && std::ranges::all_of(name, absl::ascii_isdigit);
  };
  const StringList names = record.Names(width);
  if (names.size() != width) return false;
  if (!record.has_data()) return true;
  return IsNumbered(record) && record.cells.size() == width &&
         std::ranges::any_of(names, is_label) &&
         std::ranges::all_of(
             names, [&](const std::string& name) { return is_label(name) || is_number(name); });
}

// The index of the header, which only titles may precede.
std::optional<size_t> FindHeader(const TextSample& sample) {
  for (size_t i = 0; i < sample.records.size(); ++i) {
    const SampledRecord& record = sample.records[i];
    // A line that is one short is a header only if a row follows, since a title can be too.
    const bool is_short = record.cells.size() < sample.width;
    const bool is_above_row = i + 1 < sample.records.size() && sample.records[i + 1].has_data() &&
                              !IsHeader(sample.records[i + 1], sample.width);
    if (IsHeader(record, sample.width) && (!is_short || (is_above_row && record.cells.size() > 1)))
      return i;
    if (record.has_data() && record.cells.size() == sample.width) break;
  }
  return std::nullopt;
}

// Picks the separator that leaves the fewest oddities, and the earliest of equals.
absl::StatusOr<const TextSample*> ChooseSeparator(const std::vector<TextSample>& samples) {
  const auto votes = [](const TextSample& sample) { return sample.width > 1 ? sample.votes : 0; };
  const TextSample& leader = *std::ranges::max_element(samples, {}, votes);
  if (votes(leader) == 0)
    return &*std::ranges::max_element(
        samples, {}, [](const TextSample& s) { return std::pair(s.votes, s.width); });
  std::vector<const TextSample*> rivals;
  for (const TextSample& sample : samples) {
    if (2 * votes(sample) >= votes(leader)) rivals.push_back(&sample);
  }
  const auto rank = [](const TextSample* sample) {
    return std::pair(sample->oddity, sample->separator != '\t' && !FindHeader(*sample));
  };
  std::ranges::stable_sort(rivals, {}, rank);
  const TextSample& best = *rivals[0];
  if (rivals.size() == 1 || !rank(&best).second) return &best;
  // A comma may be a decimal mark, and the first integer of a joined vector may be the end of the
  // key.
  const TextSample& next = *rivals[1];
  const bool is_tied =
      next.oddity == best.oddity && (best.separator == ',' || next.separator == ',');
  if (!is_tied && best.oddity == TextSample::kNone && !best.joins_integer_first) return &best;
  std::string readings;
  for (const auto& [separator, name] : kSeparators) {
    for (const TextSample* rival : {&best, &next}) {
      if (rival->separator != separator) continue;
      absl::StrAppend(&readings, "\n  if a row starts with the field ",
                      Quote(rival->records.back().cells[0].text), ", pass --separator ", name);
    }
  }
  return Invalid("it can be split in two ways, as if it mixed two separators:%s", readings);
}

// Takes word2vec's first line, "COUNT WIDTH", if the blank-separated `sample` has one.
absl::StatusOr<bool> FindCountLine(const TextSample& sample, bool is_vec, TextDialect& dialect) {
  const auto& records = sample.records;
  if (sample.separator != ' ' || records.empty() || records[0].cells.size() != 2) return false;
  const auto& [count, width] = std::tie(records[0].cells[0], records[0].cells[1]);
  if (count.kind != CellKind::kInteger || width.kind != CellKind::kInteger || count.whole < 0 ||
      width.whole < 1 || width.whole >= int64_t{CsvSplitter::kMaxFields}) {
    return false;
  }
  const auto rows = absl::MakeConstSpan(records).subspan(1);
  const bool has_width = std::ranges::any_of(
      rows, [&](const SampledRecord& row) { return std::ssize(row.cells) == width.whole + 1; });
  // With one number per row, the line could itself be a row, so its row count must match too.
  const bool has_count = std::min<size_t>(count.whole, kSampleRecords - 1) == rows.size();
  if (!is_vec && (!has_width || (width.whole == 1 && !has_count))) return false;
  if (!has_width && !rows.empty() && std::ranges::all_of(rows, [](const SampledRecord& row) {
        return row.cells.size() > 1 && row.cells[1].kind == CellKind::kReal;
      })) {
    return Invalid(
        "line %d announces %d numbers in a row, but line %d has %d; if that is intended, pass "
        "--skip-lines %d",
        records[0].line, width.whole, rows[0].line, rows[0].cells.size() - 1, records[0].line);
  }
  dialect.syntax = {.separator = ' ', .announced_width = width.whole};
  dialect.columns.resize(width.whole + 1);
  dialect.announced_rows = count.whole;
  dialect.leading_lines = records[0].last_line;
  return true;
}

bool FindTypedHeader(const TextSample& sample, TextDialect& dialect) {
  for (const SampledRecord& record : sample.records) {
    if (record.has_data()) break;
    dialect.layout = ParseTypedHeader(record.Names(record.cells.size()));
    if (!dialect.layout) continue;
    dialect.syntax = {.separator = sample.separator, .strict_quotes = true};
    dialect.names = record.Names(record.cells.size());
    dialect.columns.resize(record.cells.size());
    dialect.leading_lines = record.last_line;
    return true;
  }
  return false;
}

// Sets the names, and returns the number of records before the rows.
absl::StatusOr<size_t> FindLeadingRecords(const TextSample& sample, const ReadOptions& options,
                                          TextDialect& dialect) {
  const auto& records = sample.records;
  if (options.header == false || records.empty()) return 0;
  if (const std::optional<size_t> header = FindHeader(sample); header || options.header == true) {
    dialect.names = records[header.value_or(0)].Names(sample.width);
    if (dialect.names.size() != sample.width) dialect.names.clear();
    return header.value_or(0) + 1;
  }
  // Skip only lines without numbers: a line with numbers may be a damaged row.
  const auto first = std::ranges::find_if(records, &SampledRecord::has_data);
  if (first == records.end())
    return Invalid("line %d has no numbers, and nor do the lines after it", records[0].line);
  if (first != records.begin() && sample.separator != ' ' &&
      first[-1].cells.size() > sample.width) {
    return Invalid(
        "line %d: the header above it has %d columns, but this has %d; if that is no header, pass "
        "--skip-lines %d",
        first->line, first[-1].cells.size(), sample.width, first[-1].last_line);
  }
  const auto has_fraction = [](const SampledRecord& row) {
    return std::ranges::any_of(row.cells, [](const SampledCell& cell) {
      return cell.kind == CellKind::kReal || cell.kind == CellKind::kWholeFloat;
    });
  };
  if (first + 1 != records.end() && !has_fraction(*first) &&
      std::all_of(first + 1, records.end(), has_fraction)) {
    // A row of two or three numbers may well start 1, 2.
    const bool has_zero = std::ranges::count(first->Names(sample.width), "0") > 0;
    if (IsNumbered(*first) && sample.width > (has_zero ? 2 : 4))
      return Invalid(
          "line %d could be a row or a header that numbers the columns; pass --header or "
          "--no-header",
          first->line);
    if (records.end() - first > 2)
      options.note(absl::StrCat(
          "took line ", first->line,
          " for a row, though only it has no fractions; if it is a header, pass --header"));
  }
  return first - records.begin();
}

absl::StatusOr<TextDialect> Detect(absl::string_view text, bool is_whole, bool is_vec,
                                   const ReadOptions& options) {
  std::vector<TextSample> samples;
  for (const auto& [separator, name] : kSeparators) {
    if (options.separator.value_or(separator) == separator)
      samples.emplace_back(text, is_whole, separator, options.skip_lines);
  }
  TextDialect dialect = {.leading_lines = options.skip_lines};
  TY_ASSIGN_OR_RETURN(
      const bool has_count_line,
      options.header == false ? false : FindCountLine(samples.back(), is_vec, dialect));
  if (has_count_line || std::ranges::any_of(samples, [&](const TextSample& sample) {
        return FindTypedHeader(sample, dialect);
      })) {
    dialect.columns[0].kind = ColumnFacts::kText;
    return dialect;
  }
  TY_ASSIGN_OR_RETURN(const TextSample* sample, ChooseSeparator(samples));
  TY_ASSIGN_OR_RETURN(const size_t leading, FindLeadingRecords(*sample, options, dialect));
  for (size_t i = 0; i < leading; ++i) {
    const SampledRecord& record = sample->records[i];
    dialect.leading_lines = record.last_line;
    if (options.first_choice && i + 1 == leading && !dialect.names.empty()) continue;
    options.note(absl::StrCat("skipped line ", record.line, ", which starts ",
                              Quote(Truncate(record.cells[0].text, 40)), ", as a title or header"));
  }
  dialect.syntax = {.separator = sample->separator, .quoted_keys = sample->has_quoted_keys};
  dialect.has_blank_after_separator = sample->HasBlankAfterSeparator(leading);
  if (leading == sample->records.size()) TY_RETURN_IF_ERROR(sample->error);
  if (leading < sample->records.size() || !is_whole)
    dialect.columns = sample->Columns(leading, dialect.names);
  return dialect;
}

}  // namespace

absl::StatusOr<TextDialect> DetectDialect(FileReader& file, const ReadOptions& options) {
  TY_RETURN_IF_ERROR(file.StartText());
  for (int64_t i = 0; i < options.skip_lines; ++i) {
    TY_ASSIGN_OR_RETURN(const auto line, file.NextLine());
    if (!line) break;
  }
  // The sample is the first megabytes, or a few lines if those are longer.
  TY_ASSIGN_OR_RETURN(bool has_more, file.ExtendTo(4 << 20));
  const auto is_line_end = [](char c) { return c == '\n' || c == '\r'; };
  while (has_more && file.window().size() < 2 * kMaxLineBytes &&
         std::ranges::count_if(file.window(), is_line_end) < 8) {
    TY_ASSIGN_OR_RETURN(has_more, file.Widen());
  }
  const bool is_vec = absl::StrContains(absl::AsciiStrToLower(file.path()) + ".", ".vec.");
  TY_ASSIGN_OR_RETURN(const TextDialect dialect, Detect(file.window(), !has_more, is_vec, options));
  absl::string_view rest = file.window();
  for (RecordSplitter leading({}, options.skip_lines);
       leading.lines() < dialect.leading_lines && leading.TakeLine(rest, true);)
    continue;
  file.Consume(file.window().size() - rest.size());
  return dialect;
}

}  // namespace tensoryard::cli
