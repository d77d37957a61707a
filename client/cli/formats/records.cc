#include "client/cli/formats/records.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/cli/formats/number_text.h"
#include "csv.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

// How much a quoted field may hold beyond its first line, before the quote counts as unclosed.
constexpr size_t kMaxContinuedBytes = 1 << 20;

struct ParsedRow {
  std::vector<std::optional<std::string>>& fields;
  bool complete = false;
};

bool Feed(csv_parser& parser, absl::string_view text, ParsedRow& row) {
  const auto on_field = [](void* field, size_t size, void* context) {
    auto& cell = static_cast<ParsedRow*>(context)->fields.emplace_back();
    if (field != nullptr) cell.emplace(static_cast<const char*>(field), size);
  };
  const auto on_row = [](int, void* context) { static_cast<ParsedRow*>(context)->complete = true; };
  return csv_parse(&parser, text.data(), text.size(), on_field, on_row, &row) == text.size();
}

void DropEmptyTail(Record& record) {
  while (!record.values.empty() && record.values.back().empty()) record.values.pop_back();
}

}  // namespace

bool Record::IsRow() const {
  return !values.empty() && std::ranges::all_of(values, LooksLikeNumber);
}

absl::StatusOr<bool> RecordReader::Next(Record& record) {
  do {
    LineReader::Line line;
    TY_ASSIGN_OR_RETURN(const bool more, lines_.Next(line));
    if (!more) return false;
    record.line = lines_.line_number();
    if (syntax_.separator == ' ') {
      SplitAtBlanks(line.text, record);
    } else if (absl::StrContains(line.text, '"')) {
      TY_RETURN_IF_ERROR(SplitQuoted(line, record));
    } else {
      SplitPlain(line.text, record);
    }
  } while (record.values.empty() && record.key.value_or("").empty());
  return true;
}

void RecordReader::SplitAtBlanks(absl::string_view line, Record& record) {
  record.key.reset();
  record.values.clear();
  const auto is_blank = [](char c) { return c == ' ' || c == '\t'; };
  for (auto end = line.begin(); end != line.end();) {
    const auto begin = std::find_if_not(end, line.end(), is_blank);
    end = std::find_if(begin, line.end(), is_blank);
    if (begin == end) break;
    const bool in_quotes = record.key && syntax_.quoted_keys && record.key->front() == '"' &&
                           (record.key->size() == 1 || record.key->back() != '"');
    // A key runs up to the first number: some of GloVe's have spaces, such as ". . .".
    if (!record.key) {
      record.key.emplace(begin, end - begin);
    } else if (record.values.empty() &&
               (in_quotes || !LooksLikeNumber({begin, size_t(end - begin)}))) {
      record.key.emplace(record.key->begin(), end - record.key->begin());
    } else {
      record.values.emplace_back(begin, end - begin);
    }
  }
  const absl::string_view key = record.key.value_or("");
  if (key.size() >= 2 && key.front() == '"' && key.back() == '"' &&
      (syntax_.quoted_keys || absl::StrContains(key, ' '))) {
    unquoted_ = {absl::StrReplaceAll(key.substr(1, key.size() - 2), {{"\"\"", "\""}})};
    record.key = *unquoted_.front();
  }
}

void RecordReader::SplitPlain(absl::string_view line, Record& record) const {
  record.key.reset();
  record.values.clear();
  bool first = true;
  for (absl::string_view field : absl::StrSplit(line, syntax_.separator)) {
    field = absl::StripAsciiWhitespace(field);
    if (!std::exchange(first, false)) {
      record.values.push_back(field);
    } else if (!field.empty()) {
      record.key = field;
    }
  }
  DropEmptyTail(record);
}

absl::Status RecordReader::SplitQuoted(LineReader::Line line, Record& record) {
  csv_parser parser;
  csv_init(&parser, CSV_STRICT | CSV_EMPTY_IS_NULL);
  const absl::Cleanup free_parser = [&] { csv_free(&parser); };
  csv_set_delim(&parser, syntax_.separator);
  csv_set_blk_size(&parser, 4096);
  unquoted_.clear();
  ParsedRow row{unquoted_};
  const auto feed = [&] {
    return Feed(parser, line.text, row) &&
           Feed(parser, line.ending.empty() ? "\n" : line.ending, row);
  };

  bool valid = feed();
  if (!row.complete && !syntax_.strict_quotes) {
    SplitPlain(line.text, record);
    // libcsv rejects a quote inside an unquoted field, but there it can only be a literal quote.
    if (record.IsRow() || (!valid && !absl::StartsWith(record.key.value_or(""), "\""))) {
      return absl::OkStatus();
    }
  }
  for (size_t continued = 0; valid && !row.complete; continued += line.text.size() + 1) {
    TY_ASSIGN_OR_RETURN(const bool more, lines_.Next(line));
    valid = more && (syntax_.strict_quotes || continued < kMaxContinuedBytes) && feed();
  }
  if (!valid) return Invalid("line %d: a quote is not closed where its field ends", record.line);

  record.key = unquoted_.front();
  record.values.clear();
  for (size_t i = 1; i < unquoted_.size(); ++i) {
    record.values.push_back(unquoted_[i] ? absl::StripAsciiWhitespace(*unquoted_[i]) : "");
  }
  DropEmptyTail(record);
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
