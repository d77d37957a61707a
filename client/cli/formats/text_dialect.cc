#include "client/cli/formats/text_dialect.h"

#include <algorithm>
#include <map>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "client/cli/formats/number_text.h"
#include "client/cli/formats/typed_header.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

constexpr size_t kSampleRecords = 64;
constexpr int64_t kSampleBytes = 16 << 20;

// The facts about one sampled record that detection needs.
struct Sampled {
  int64_t first_line = 0;
  int64_t last_line = 0;
  std::string key;
  int64_t fields = 0;  // Not counting the key.
  bool is_row = false;
  // Some value looks like a number, a damaged number, or a marker such as "n/a".
  bool has_data = false;
  bool has_fraction = false;
  std::optional<int64_t> counts_from;  // 0 or 1, if the values are 0, 1, 2... or 1, 2, 3...
  std::optional<std::pair<int64_t, int64_t>> two_counts;
  std::optional<TableLayout> layout;
};

// The first records of the file, split with one candidate separator.
struct Reading {
  char separator;
  std::vector<Sampled> records;
  int64_t width = 0;  // The most common number of values in a row.
  int64_t votes = 0;  // How many rows have that width.
};

bool LooksLikeData(absl::string_view field) {
  for (const char* missing : {"na", "n/a", "#n/a", "null", "none", "-", "?"}) {
    if (absl::EqualsIgnoreCase(field, missing)) return true;
  }
  const size_t point = field.find('.');
  return LooksLikeNumber(field) ||
         (point != field.npos && LooksLikeNumber(field.substr(0, point + 2)));
}

Sampled Summarize(const Record& record, int64_t last_line, char separator) {
  Sampled sampled{.first_line = record.line,
                  .last_line = last_line,
                  .key = std::string(record.key.value_or("")),
                  .fields = static_cast<int64_t>(record.values.size()),
                  .is_row = record.IsRow(),
                  .layout = ParseTypedHeader(record)};
  for (const int64_t base : {0, 1}) {
    int64_t matched = 0;
    while (matched < sampled.fields && record.values[matched] == absl::StrCat(base + matched))
      ++matched;
    if (sampled.is_row && matched == sampled.fields) sampled.counts_from = base;
  }
  for (const absl::string_view value : record.values) {
    sampled.has_data |= LooksLikeData(value);
    sampled.has_fraction |= value.find_first_of(".,") != value.npos;
  }
  std::pair<int64_t, int64_t> counts;
  if (separator == ' ' && sampled.fields == 1 && absl::SimpleAtoi(sampled.key, &counts.first) &&
      absl::SimpleAtoi(record.values[0], &counts.second) && counts.first >= 0 &&
      counts.second > 0) {
    sampled.two_counts = counts;
  }
  return sampled;
}

absl::StatusOr<Reading> Sample(LineReader& lines, char separator, int64_t skip_lines) {
  TY_RETURN_IF_ERROR(Restart(lines, skip_lines, /*keep=*/true));
  const int64_t start = lines.bytes_read();
  Reading reading{separator};
  RecordReader reader(lines, {.separator = separator});
  std::map<int64_t, int64_t> rows_of_width;
  Record record;
  // An error ends the sample. If this separator is the right one, reading the rows reports it.
  while (reading.records.size() < kSampleRecords && lines.bytes_read() - start < kSampleBytes &&
         reader.Next(record).value_or(false)) {
    const Sampled& sampled =
        reading.records.emplace_back(Summarize(record, lines.line_number(), separator));
    if (sampled.is_row && ++rows_of_width[sampled.fields] > reading.votes) {
      reading.width = sampled.fields;
      reading.votes = rows_of_width[sampled.fields];
    }
  }
  return reading;
}

// Picks the separator. Blanks split nearly any line, and commas also split decimal commas, so a
// separator early in `readings` wins unless it yields far fewer valid rows.
const Reading& Choose(const std::vector<Reading>& readings) {
  const auto has_layout = [](const Sampled& record) { return record.layout.has_value(); };
  int64_t most_votes = 0;
  for (const Reading& reading : readings) {
    if (std::ranges::any_of(reading.records, has_layout)) return reading;
    most_votes = std::max(most_votes, reading.votes);
  }
  if (most_votes > 0) {
    const Reading& blanks = readings.back();
    return *std::ranges::find_if(readings, [&](const Reading& reading) {
      const bool is_decimal_mark =
          reading.separator == ',' && blanks.votes >= reading.votes && blanks.width > reading.width;
      return 2 * reading.votes >= most_votes && !is_decimal_mark;
    });
  }
  const auto last_fields = [](const Reading& reading) {
    return reading.records.empty() ? -1 : reading.records.back().fields;
  };
  return *std::max_element(readings.begin(), readings.end(), [&](const auto& a, const auto& b) {
    return last_fields(a) < last_fields(b);
  });
}

// Whether the record is the header that pandas writes for a matrix: `word,0,1,2` or `,0,1,2`.
bool IsNumberedHeader(const Sampled& record) {
  const std::string label = absl::AsciiStrToLower(record.key);
  static constexpr absl::string_view kLabels[] = {"",     "id",   "index", "key",  "label",
                                                  "name", "term", "token", "word", "unnamed: 0"};
  return record.counts_from && (record.fields > 1 || record.counts_from == 0) &&
         (absl::EndsWith(label, "_id") ||
          std::count(std::begin(kLabels), std::end(kLabels), label));
}

// How many of the sampled records are titles or the header.
size_t CountLeadingRecords(const Reading& reading, int64_t width) {
  const std::vector<Sampled>& records = reading.records;
  // With blanks as the separator, a header's words all end up in its key, so count them there.
  const auto columns = [&](const Sampled& record) -> int64_t {
    if (reading.separator != ' ') return record.fields;
    const std::vector<absl::string_view> words =
        absl::StrSplit(record.key, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    return static_cast<int64_t>(words.size()) - 1 + record.fields;
  };
  for (size_t i = 0; i < records.size(); ++i) {
    const Sampled& record = records[i];
    if (columns(record) == width && (!record.has_data || IsNumberedHeader(record))) return i + 1;
    if (record.has_data && record.fields == width) break;
  }
  // There is no header. Skip only lines without numbers: a line with numbers may be a damaged row.
  size_t titles = 0;
  while (titles < records.size() && !records[titles].has_data) ++titles;
  return titles;
}

bool HasCountLine(const Reading& reading, bool is_vec) {
  const std::vector<Sampled>& records = reading.records;
  if (records.empty() || !records[0].two_counts) return false;
  const int64_t width = records[0].two_counts->second;
  if (is_vec) return true;
  if (records.size() < 2 || records[1].fields != width) return false;
  // With one number per row, the line could itself be a row, so its row count must match too.
  const auto rows = static_cast<size_t>(records[0].two_counts->first);
  return width > 1 || std::min(rows + 1, kSampleRecords) == records.size();
}

// Fails if the file could be read in two ways that would both succeed, and asks for a flag.
absl::Status CheckUnambiguous(const Reading& reading, size_t leading, const ReadOptions& options) {
  const absl::Span<const Sampled> rows = absl::MakeSpan(reading.records).subspan(leading);
  if (rows.empty()) return absl::OkStatus();
  const Sampled& first = rows.front();
  const auto key_ends_in_number = [](const Sampled& row) {
    const size_t blank = row.key.find_last_of(" \t");
    return blank != std::string::npos && LooksLikeNumber(row.key.substr(blank + 1)) &&
           (row.key[blank] == '\t' || row.key.find('.', blank) != std::string::npos);
  };
  if (!options.separator && std::ranges::all_of(rows, key_ends_in_number)) {
    return Invalid(
        "line %d: the key %s ends in a number, as if the file mixed two separators; use one, or "
        "confirm it with --separator",
        first.first_line, Quote(first.key));
  }
  if (leading > 0) {
    const Sampled& above = reading.records[leading - 1];
    if (above.fields > reading.width && reading.width > 0 && !options.header) {
      return Invalid(
          "line %d: the header above it has %d columns, but this has %d; if that is no header, "
          "pass --skip-lines %d",
          first.first_line, above.fields + 1, first.fields + 1, above.last_line);
    }
    return absl::OkStatus();
  }
  const bool stands_out = rows.size() > 1 && first.is_row && !first.has_fraction &&
                          !options.header &&
                          std::all_of(rows.begin() + 1, rows.end(),
                                      [](const Sampled& row) { return row.has_fraction; });
  if (stands_out && first.counts_from == 0 && first.fields > 1) {
    return Invalid(
        "line %d could be a row or a header that numbers the columns; pass --header or --no-header",
        first.first_line);
  }
  if (stands_out && rows.size() > 2) {
    options.note(absl::StrCat(
        "took line ", first.first_line,
        " for a row, though only it has no fractions; if it is a header, pass --header"));
  }
  return absl::OkStatus();
}

// Whether every sampled row of a blank-separated file has its key in quotes.
absl::StatusOr<bool> AllKeysQuoted(LineReader& lines, int64_t leading_lines) {
  TY_RETURN_IF_ERROR(Restart(lines, leading_lines, /*keep=*/true));
  LineReader::Line line;
  for (size_t i = 0; i < kSampleRecords && lines.Next(line).value_or(false); ++i) {
    const absl::string_view text = absl::StripLeadingAsciiWhitespace(line.text);
    if (!text.empty() && (text[0] != '"' || text.rfind('"') == 0)) return false;
  }
  return true;
}

}  // namespace

absl::Status Restart(LineReader& lines, int64_t count, bool keep) {
  lines.Rewind(keep);
  LineReader::Line line;
  for (bool more = true; more && lines.line_number() < count;) {
    TY_ASSIGN_OR_RETURN(more, lines.Next(line));
  }
  return absl::OkStatus();
}

absl::StatusOr<TextDialect> DetectDialect(LineReader& lines, bool is_vec,
                                          const ReadOptions& options) {
  TY_RETURN_IF_ERROR(Restart(lines, 1, /*keep=*/true));  // Fails for a file that is not text.
  std::vector<Reading> readings;
  for (const char separator : {'\t', ';', ',', '|', ' '}) {
    if (options.separator.value_or(separator) != separator) continue;
    TY_ASSIGN_OR_RETURN(readings.emplace_back(), Sample(lines, separator, options.skip_lines));
  }
  if (options.header != false && HasCountLine(readings.back(), is_vec)) {
    const Sampled& counts = readings.back().records[0];
    return TextDialect{.syntax = {.separator = ' '},
                       .width = counts.two_counts->second,
                       .leading_lines = counts.last_line,
                       .announced_rows = counts.two_counts->first};
  }

  const Reading& reading = Choose(readings);
  const std::vector<Sampled>& records = reading.records;
  TextDialect dialect{.syntax = {.separator = reading.separator},
                      .width = reading.width,
                      .leading_lines = options.skip_lines};
  for (size_t i = 0; i < records.size() && !records[i].is_row; ++i) {
    if (!records[i].layout) continue;
    dialect.syntax.strict_quotes = true;
    dialect.width = records[i].fields;
    dialect.leading_lines = records[i].last_line;
    dialect.layout = records[i].layout;
    return dialect;
  }
  // The sample has no valid row. Guess a width, so that reading reports the first line that is not
  // a header.
  if (dialect.width == 0)
    dialect.width = records.empty() ? 1 : std::max<int64_t>(1, records.back().fields);

  size_t leading = options.header == false ? 0 : CountLeadingRecords(reading, dialect.width);
  if (options.header == true) leading = std::max<size_t>(leading, 1);
  leading =
      std::min(leading, reading.votes == 0 ? std::min<size_t>(1, records.size()) : records.size());
  TY_RETURN_IF_ERROR(CheckUnambiguous(reading, leading, options));
  for (size_t i = 0; i < leading; ++i) {
    const bool is_short =
        i + 1 == leading && records[i].fields > 0 && records[i].fields < reading.width;
    options.note(absl::StrCat("skipped line ", records[i].first_line, ", which starts ",
                              Quote(Truncate(records[i].key, 40)), ", as a title or header",
                              is_short ? ", though it has fewer columns than the rows" : ""));
    dialect.leading_lines = records[i].last_line;
  }
  if (reading.separator == ' ') {
    TY_ASSIGN_OR_RETURN(dialect.syntax.quoted_keys, AllKeysQuoted(lines, dialect.leading_lines));
  }
  return dialect;
}

}  // namespace tensoryard::cli
