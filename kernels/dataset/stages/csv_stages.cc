// The CSV source. It reads RFC 4180 as TensorFlow does, and its errors hint at likely causes, such
// as a wrong separator.
#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "kernels/dataset/stage_arguments.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxFields = 1 << 20;

struct CsvFormat {
  bool has_header = false;
  char separator = ',';
  bool has_quotes = true;
  std::string missing;
  // Column numbers, sorted. At most one of `selected` and `excluded` has any.
  std::vector<int64_t> selected;
  std::vector<int64_t> excluded;
  Element defaults;  // One for each output column. An empty tensor makes the column required.
};

// The rows of one file.
class CsvFile {
 public:
  CsvFile(FileReader& file, const CsvFormat& format) : file_(file), format_(format) {}

  // False at the end.
  absl::StatusOr<bool> Next(Element& element, const Allocator& allocator) {
    if (line_ == 0) TY_RETURN_IF_ERROR(ReadStart());
    // With one column, an empty line is a missing value.
    TY_ASSIGN_OR_RETURN(const bool has_row,
                        ReadRow(/*skips_empty=*/format_.defaults.size() > 1 || header_width_ > 1));
    if (!has_row) return false;
    TY_RETURN_IF_ERROR(CheckWidth());
    for (int64_t column = 0; element.size() < format_.defaults.size(); ++column) {
      if (!format_.selected.empty()) column = format_.selected[element.size()];
      if (std::ranges::binary_search(format_.excluded, column)) continue;
      TY_ASSIGN_OR_RETURN(Tensor value, Parse(column, format_.defaults[element.size()], allocator));
      element.push_back(std::move(value));
    }
    ++rows_;
    return true;
  }

 private:
  struct Field {
    absl::string_view text;
    bool is_quoted = false;
  };

  template <typename... Args>
  absl::Status Reject(const absl::FormatSpec<Args...>& format, const Args&... args) const {
    return Annotate(Invalid(format, args...),
                    absl::StrFormat("file %s, line %d", Quote(file_.path()), line_));
  }

  absl::Status ReadStart() {
    TY_RETURN_IF_ERROR(file_.ExtendTo(3).status());
    line_ = 1;
    if (absl::StartsWith(file_.window(), "\xFF\xFE") ||
        absl::StartsWith(file_.window(), "\xFE\xFF")) {
      return Reject("it is UTF-16; save it as UTF-8");
    }
    if (const std::string hint = file_.CompressionHint(); !hint.empty())
      return Reject("it is not text%s", hint);
    if (absl::StartsWith(file_.window(), "\xEF\xBB\xBF")) file_.Consume(3);
    if (!format_.has_header) return absl::OkStatus();
    TY_ASSIGN_OR_RETURN(const bool has_row, ReadRow(/*skips_empty=*/true));
    if (!has_row) return Reject("it is empty, and should have a header");
    header_width_ = fields_.size();
    const auto is_empty = [](const Field& field) { return field.text.empty(); };
    if (fields_.size() > 1 && std::all_of(fields_.begin() + 1, fields_.end(), is_empty)) {
      return Reject("the header names no columns; remove any title or empty row above it");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<bool> ReadRow(bool skips_empty) {
    for (bool is_at_end = false;;) {
      if (is_at_end && file_.window().empty()) return false;
      line_ = next_line_;
      TY_ASSIGN_OR_RETURN(const size_t length, Split(file_.window(), is_at_end));
      if (length == 0) {
        TY_ASSIGN_OR_RETURN(const bool has_more, file_.Widen());
        is_at_end = !has_more;
        continue;
      }
      row_ = file_.window().substr(0, length);
      next_line_ += std::max<int64_t>(1, std::ranges::count(row_, '\n'));
      file_.Consume(length);
      if (!skips_empty || fields_.size() > 1 || fields_[0].is_quoted ||
          !absl::StripAsciiWhitespace(fields_[0].text).empty())
        return true;
    }
  }

  // Splits the first row of `text` into `fields_`. Returns the row's length with its line end, or 0
  // if more of the file is needed to find its end.
  absl::StatusOr<size_t> Split(absl::string_view text, bool is_at_end) {
    const auto ends_field = [&](char c) {
      return c == format_.separator || c == '\n' || c == '\r';
    };
    fields_.clear();
    for (size_t at = 0; fields_.size() < kMaxFields; ++at) {
      const size_t start = at;
      const bool is_quoted = format_.has_quotes && at < text.size() && text[at] == '"';
      while (is_quoted && at < text.size() && text[at] == '"') {
        at = text.find('"', at + 1);
        if (at++ != absl::string_view::npos) continue;
        if (!is_at_end) return 0;
        return file_.Fail(absl::StatusCode::kDataLoss,
                          "the row on line %d is cut short within quotes", line_);
      }
      while (!is_quoted && at < text.size() && !ends_field(text[at]) &&
             !(format_.has_quotes && text[at] == '"'))
        ++at;
      if (at + 1 >= text.size() && !is_at_end) return 0;
      if (at < text.size() && !ends_field(text[at])) {
        row_ = text.substr(0, text.find('\n'));
        return Reject("field %d has a stray quote%s", fields_.size() + 1, SeparatorHint());
      }
      fields_.push_back(
          {is_quoted ? text.substr(start + 1, at - start - 2) : text.substr(start, at - start),
           is_quoted});
      if (at == text.size()) return at;
      if (text[at] != format_.separator) return at + (text.substr(at, 2) == "\r\n" ? 2 : 1);
    }
    return Reject("a row may have at most %d fields", kMaxFields);
  }

  std::string SeparatorHint() const {
    for (const char other : {';', '\t', '|', ','}) {
      if (other == format_.separator || !absl::StrContains(row_, other)) continue;
      return absl::StrCat("; the separator may be ", Quote({&other, 1}), ", not ",
                          Quote({&format_.separator, 1}));
    }
    return "";
  }

  absl::Status CheckWidth() const {
    const size_t width = fields_.size();
    const size_t wanted = format_.selected.empty()
                              ? format_.defaults.size() + format_.excluded.size()
                              : format_.selected.back() + 1;
    const bool has_excluded =
        format_.excluded.empty() || format_.excluded.back() < std::ssize(fields_);
    if (format_.selected.empty() ? width != wanted || !has_excluded : width < wanted) {
      std::string hint = SeparatorHint();
      if (hint.empty() && width == 1 && rows_ == 0) hint = "; remove any title above the table";
      return Reject("expected %s%d fields, got %d%s", format_.selected.empty() ? "" : "at least ",
                    wanted, width, hint);
    }
    if (rows_ > 0 || header_width_ != 1 || width == 1) return absl::OkStatus();
    return Reject("it has %d fields, but the header has 1; remove any title above the header",
                  width);
  }

  absl::StatusOr<Tensor> Parse(int64_t column, const Tensor& fallback,
                               const Allocator& allocator) const {
    const auto [text, is_quoted] = fields_[column];
    if (text.empty() || text == format_.missing) {
      if (fallback.size() == 1) return fallback.Reshape({});
      const bool is_blank =
          std::ranges::all_of(fields_, [](const Field& field) { return field.text.empty(); });
      return Reject("field %d is required, but %s is empty", column + 1,
                    is_blank ? "the whole row" : "it");
    }
    if (fallback.dtype() == DType::kString) {
      return is_quoted ? TextScalar(absl::StrReplaceAll(text, {{"\"\"", "\""}}), allocator)
                       : TextScalar(text, allocator);
    }
    if (int32_t n = 0; fallback.dtype() == DType::kInt32 && absl::SimpleAtoi(text, &n))
      return Tensor::Scalar(n);
    if (int64_t n = 0; fallback.dtype() == DType::kInt64 && absl::SimpleAtoi(text, &n))
      return Tensor::Scalar(n);
    if (float n = 0; fallback.dtype() == DType::kFloat32 && absl::SimpleAtof(text, &n))
      return Tensor::Scalar(n);
    if (double n = 0; fallback.dtype() == DType::kFloat64 && absl::SimpleAtod(text, &n))
      return Tensor::Scalar(n);
    const char* hint = rows_ > 0            ? ""
                       : format_.has_header ? "; if this is the header, remove the title above it"
                                            : "; if this is a header, say that the file has one";
    if (absl::StrContains(text, ',')) hint = "; numbers need a decimal point, and no commas";
    return Reject("field %d must be %s, got %s%s", column + 1, DTypeName(fallback.dtype()),
                  Quote(text), hint);
  }

  FileReader& file_;
  const CsvFormat& format_;
  absl::string_view row_;
  std::vector<Field> fields_;
  int64_t line_ = 0;
  int64_t next_line_ = 1;
  int64_t rows_ = 0;
  size_t header_width_ = 0;
};

Iterator Rows(RunContext& run, Tensor paths, Compression compression,
              std::shared_ptr<const CsvFormat> format) {
  Element element;
  for (const absl::string_view path : paths.values<absl::string_view>()) {
    TY_ASSIGN_OR_FAIL(const auto file, run.OpenFile(path, compression));
    for (CsvFile rows(*file, *format);;) {
      TY_ASSIGN_OR_FAIL(const bool has_row, rows.Next(element, run.allocator()));
      if (!has_row) break;
      co_yield element;
    }
  }
}

absl::Status Check(const CsvFormat& format) {
  for (const Tensor& fallback : format.defaults) {
    using enum DType;
    const std::array allowed = {kInt32, kInt64, kFloat32, kFloat64, kString};
    if (fallback.size() <= 1 && std::ranges::count(allowed, fallback.dtype()) == 1) continue;
    return Invalid(
        "a column must be int32, int64, float32, float64 or string, with one default or none; got "
        "%s",
        fallback.spec());
  }
  for (const auto* columns : {&format.selected, &format.excluded}) {
    if (columns->empty() ||
        (std::ranges::adjacent_find(*columns, std::greater_equal()) == columns->end() &&
         columns->front() >= 0 && columns->back() < int64_t{kMaxFields}))
      continue;
    return Invalid("select_cols and exclude_cols must be rising column numbers, from 0");
  }
  if (format.selected.empty() ||
      (format.excluded.empty() && format.selected.size() == format.defaults.size()))
    return absl::OkStatus();
  return Invalid("select_cols needs one default for each column, and no exclude_cols");
}

template <bool kCanExclude>
StagePtr BuildCsv(StageArguments& args) {
  const Tensor paths = args.Texts("filenames");
  const Compression compression = args.CompressionType();
  args.Integer("buffer_size");
  const auto format = std::make_shared<CsvFormat>();
  format->has_header = args.Flag("header");
  const std::string separator = args.Text("field_delim");
  if (separator.size() != 1)
    args.Refuse(Invalid("the separator must be one byte, got %s", Quote(separator)));
  format->separator = separator[0];
  format->has_quotes = args.Flag("use_quote_delim");
  format->missing = args.Text("na_value");
  format->selected = args.Integers("select_cols", kMaxFields);
  format->defaults = args.TensorsBut("record_defaults", kCanExclude ? 1 : 0);
  if (kCanExclude) format->excluded = args.Integers("exclude_cols", kMaxFields);
  args.Refuse(Check(*format));
  return MakeStage(Stage::kUnknown, Rows, paths, compression, format);
}
TY_REGISTER_STAGE({"CSVDataset"}, {.build = BuildCsv<false>, .reads_files = true});
TY_REGISTER_STAGE({"CSVDatasetV2"}, {.build = BuildCsv<true>, .reads_files = true});

}  // namespace
}  // namespace tensoryard
