// The CSV source. It takes TensorFlow's arguments, and also finds columns by each file's header.
// Its errors hint at likely causes, such as a wrong separator.
#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "files/csv_splitter.h"
#include "files/number_text.h"
#include "kernels/dataset/stage_arguments.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxFields = CsvSplitter::kMaxFields;

struct CsvFormat {
  bool has_header = false;
  char separator = ',';
  bool has_quotes = true;
  std::string missing;
  // Column numbers, sorted. At most one of `selected` and `excluded` has any.
  std::vector<int64_t> selected;
  std::vector<int64_t> excluded;
  Element defaults;  // One for each output column. An empty tensor makes the column required.
  StringList names;  // One for each output column, or none.
};

// The rows of one file.
class CsvFile {
 public:
  CsvFile(FileReader& file, const CsvFormat& format)
      : file_(file), format_(format), splitter_(format.separator, format.has_quotes) {}

  // Reads the header, and finds the columns in it. `first_names` are the names that the columns had
  // in the first file, which sets them.
  absl::Status Start(StringList& first_names) {
    for (int64_t column = 0; places_.size() < format_.defaults.size(); ++column) {
      if (!format_.selected.empty()) column = format_.selected[places_.size()];
      if (!std::ranges::binary_search(format_.excluded, column)) places_.push_back(column);
    }
    if (!format_.has_header) return absl::OkStatus();
    TY_RETURN_IF_ERROR(ReadHeader());
    TY_ASSIGN_OR_RETURN(is_by_name_, FindByName(format_.names, /*is_asked=*/true));
    if (!is_by_name_) {
      TY_ASSIGN_OR_RETURN(is_by_name_, FindByName(first_names, /*is_asked=*/false));
    }
    for (size_t i = first_names.size(); i < places_.size(); ++i)
      first_names.push_back(places_[i] < header_.size() ? header_[places_[i]] : "");
    return absl::OkStatus();
  }

  // False at the end.
  absl::StatusOr<bool> Next(Element& element, const Allocator& allocator) {
    do {
      // With one column, an empty line is a missing value.
      TY_ASSIGN_OR_RETURN(const bool has_row,
                          ReadRow(/*skips_empty=*/places_.size() > 1 || header_.size() > 1));
      if (!has_row) return false;
    } while (RepeatsHeader());
    TY_RETURN_IF_ERROR(CheckWidth());
    for (const size_t column : places_) {
      TY_ASSIGN_OR_RETURN(Tensor value, Parse(column, format_.defaults[element.size()], allocator));
      element.push_back(std::move(value));
    }
    ++rows_;
    return true;
  }

 private:
  const std::vector<CsvField>& fields() const { return splitter_.fields(); }

  template <typename... Args>
  absl::Status Reject(const absl::FormatSpec<Args...>& format, const Args&... args) const {
    return Annotate(Invalid(format, args...),
                    absl::StrFormat("file %s, line %d", Quote(file_.path()), line_));
  }

  absl::Status ReadHeader() {
    TY_ASSIGN_OR_RETURN(const bool has_row, ReadRow(/*skips_empty=*/true));
    if (!has_row) return Reject("it is empty, and should have a header");
    for (const CsvField& field : fields())
      header_.emplace_back(absl::StripAsciiWhitespace(field.text));
    if (header_.size() > 1 &&
        std::ranges::count(header_.begin() + 1, header_.end(), "") == std::ssize(header_) - 1)
      return Reject("the header names no columns; remove any title or empty row above it");
    return absl::OkStatus();
  }

  // Sets `places_` to where the header has `names`, and returns whether to go by those. A name that
  // is not spelled so may differ in case. `is_asked` says that they are the user's names, and not
  // the first file's. Only with `select` may the header lack those.
  absl::StatusOr<bool> FindByName(const StringList& names, bool is_asked) {
    constexpr size_t kTwice = SIZE_MAX;
    absl::flat_hash_map<std::string, size_t> exact;
    absl::flat_hash_map<std::string, size_t> lowered;
    for (size_t i = 0; i < header_.size() && !names.empty(); ++i) {
      if (!exact.emplace(header_[i], i).second) exact[header_[i]] = kTwice;
      const std::string lower = absl::AsciiStrToLower(header_[i]);
      if (!lowered.emplace(lower, i).second) lowered[lower] = kTwice;
    }
    std::vector<size_t> found;
    const std::string* missing = nullptr;
    bool has_moved = false;
    for (size_t i = 0; i < names.size(); ++i) {
      const std::string name(absl::StripAsciiWhitespace(names[i]));
      const std::string lower = absl::AsciiStrToLower(name);
      if (!lowered.contains(lower) && name.empty()) {  // A trailing separator may be missing.
        found.push_back(places_[i]);
        continue;
      }
      if (!lowered.contains(lower)) {
        missing = missing != nullptr ? missing : &names[i];
        continue;
      }
      size_t place = exact.contains(name) ? exact[name] : lowered[lower];
      if (place == kTwice && places_[i] < header_.size() && header_[places_[i]] == name)
        place = places_[i];
      if (place == kTwice) return Reject("the header has two columns named %s", Quote(name));
      has_moved |= place != places_[i];
      found.push_back(place);
    }
    if (names.empty()) return false;
    if (missing == nullptr) {
      // Where nothing has moved, the rows' width is checked as for columns by place.
      if (!is_asked && !has_moved) return false;
      places_ = std::move(found);
      return true;
    }
    if (is_asked && !has_moved && !format_.selected.empty()) return false;
    std::string hint = found.empty() ? SeparatorHint() : "";
    if (found.empty() && hint.empty()) hint = "; if that is a title, remove it";
    return Reject("the header has no column %s%s; it is %s%s", Quote(*missing),
                  is_asked ? "" : ", as the first file's has",
                  Quote(absl::StripAsciiWhitespace(splitter_.row())), hint);
  }

  // Parts that were joined or appended have a header each.
  bool RepeatsHeader() const {
    return header_.size() > 1 &&
           std::ranges::equal(
               fields(), header_, [](const CsvField& field, const std::string& name) {
                 return absl::StripAsciiWhitespace(absl::StripPrefix(field.text, "\xef\xbb\xbf")) ==
                        name;
               });
  }

  absl::StatusOr<bool> ReadRow(bool skips_empty) {
    using enum CsvSplitter::Outcome;
    for (bool is_at_end = false;;) {
      if (is_at_end && file_.window().empty()) return false;
      line_ = next_line_;
      const CsvSplitter::Outcome outcome = splitter_.Split(file_.window(), is_at_end);
      if (outcome == kNeedsMore) {
        TY_ASSIGN_OR_RETURN(const bool has_more, file_.Widen());
        is_at_end = !has_more;
        continue;
      }
      row_ =
          outcome == kRow ? splitter_.row() : file_.window().substr(0, file_.window().find('\n'));
      if (outcome == kUnclosedQuote)
        return file_.Fail(absl::StatusCode::kDataLoss,
                          "the row on line %d is cut short within quotes", line_);
      if (outcome == kStrayQuote)
        return Reject("field %d has a stray quote%s", fields().size() + 1, SeparatorHint());
      if (outcome == kTooManyFields) return Reject("a row may have at most %d fields", kMaxFields);
      next_line_ += std::max<int64_t>(1, std::ranges::count(row_, '\n'));
      file_.Consume(row_.size());
      if (!skips_empty || fields().size() > 1 || fields()[0].is_quoted ||
          !absl::StripAsciiWhitespace(fields()[0].text).empty())
        return true;
    }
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
    const size_t width = fields().size();
    if (is_by_name_) {
      // Only the empty fields at the end of a row may be more or fewer than the header's.
      const auto is_used = [](const CsvField& field) { return !field.text.empty(); };
      const auto is_named = [](const std::string& name) { return !name.empty(); };
      const auto shared = static_cast<int64_t>(std::min(width, header_.size()));
      if (width > std::ranges::max(places_) &&
          std::none_of(fields().begin() + shared, fields().end(), is_used) &&
          std::none_of(header_.begin() + shared, header_.end(), is_named)) {
        return absl::OkStatus();
      }
      return Reject("expected %d fields, as the header has, got %d%s", header_.size(), width,
                    SeparatorHint());
    }
    const size_t wanted = format_.selected.empty()
                              ? format_.defaults.size() + format_.excluded.size()
                              : format_.selected.back() + 1;
    const bool has_excluded =
        format_.excluded.empty() || format_.excluded.back() < std::ssize(fields());
    if (format_.selected.empty() ? width != wanted || !has_excluded : width < wanted) {
      std::string hint = SeparatorHint();
      if (hint.empty() && width == 1 && rows_ == 0) hint = "; remove any title above the table";
      return Reject("expected %s%d fields, got %d%s", format_.selected.empty() ? "" : "at least ",
                    wanted, width, hint);
    }
    if (rows_ > 0 || header_.size() != 1 || width == 1) return absl::OkStatus();
    return Reject("it has %d fields, but the header has 1; remove any title above the header",
                  width);
  }

  absl::StatusOr<Tensor> Parse(size_t column, const Tensor& fallback,
                               const Allocator& allocator) const {
    const absl::string_view text = fields()[column].text;
    if (text.empty() || text == format_.missing) {
      if (fallback.size() == 1) return fallback.Reshape({});
      const bool is_blank =
          std::ranges::all_of(fields(), [](const CsvField& field) { return field.text.empty(); });
      return Reject("field %d is required, but %s is empty", column + 1,
                    is_blank ? "the whole row" : "it");
    }
    if (fallback.dtype() == DType::kString) return TextScalar(text, allocator);
    if (int32_t n = 0; fallback.dtype() == DType::kInt32 && absl::SimpleAtoi(text, &n))
      return Tensor::Scalar(n);
    if (int64_t n = 0; fallback.dtype() == DType::kInt64 && absl::SimpleAtoi(text, &n))
      return Tensor::Scalar(n);
    if (float n = 0; fallback.dtype() == DType::kFloat32 && absl::SimpleAtof(text, &n))
      return Tensor::Scalar(n);
    if (double n = 0; fallback.dtype() == DType::kFloat64 && absl::SimpleAtod(text, &n))
      return Tensor::Scalar(n);
    // pandas writes the integers of a column with gaps as "1.0".
    Tensor whole = Tensor::Zeros(fallback.dtype(), {}).value();
    const absl::string_view number = absl::StripAsciiWhitespace(text);
    if (ParseElement(number, whole.dtype(), whole.mutable_data())) return whole;
    const char* hint = LooksLikeNumber(number) ? "; read the column as float64"
                       : rows_ > 0             ? ""
                       : format_.has_header ? "; if this is the header, remove the title above it"
                                            : "; if this is a header, say that the file has one";
    if (absl::StrContains(text, ',')) hint = "; numbers need a decimal point, and no commas";
    return Reject("field %d must be %s, got %s%s", column + 1, DTypeName(fallback.dtype()),
                  Quote(text), hint);
  }

  FileReader& file_;
  const CsvFormat& format_;
  CsvSplitter splitter_;
  absl::string_view row_;
  int64_t line_ = 1;
  int64_t next_line_ = 1;
  int64_t rows_ = 0;
  StringList header_;
  std::vector<size_t> places_;  // Of the output columns, in a row.
  bool is_by_name_ = false;
};

Iterator Rows(RunContext& run, Tensor paths, Compression compression,
              std::shared_ptr<const CsvFormat> format) {
  Element element;
  StringList first_names;
  for (const absl::string_view path : paths.values<absl::string_view>()) {
    TY_ASSIGN_OR_FAIL(const auto file, run.OpenText(path, compression));
    CsvFile rows(*file, *format);
    if (const absl::Status status = rows.Start(first_names); !status.ok()) TY_FAIL(status);
    while (true) {
      TY_ASSIGN_OR_FAIL(const bool has_row, rows.Next(element, run.allocator()));
      if (!has_row) break;
      co_yield element;
    }
  }
}

absl::Status Check(const CsvFormat& format) {
  if (!format.names.empty() && format.names.size() != format.defaults.size())
    return Invalid("_column_names needs one name for each column");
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
  format->names = args.TextsAttr("_column_names");
  args.Refuse(Check(*format));
  return ReadingFiles(MakeStage(Stage::kUnknown, Rows, paths, compression, format), paths);
}
TY_REGISTER_STAGE({"CSVDataset"}, {.build = BuildCsv<false>, .reads_files = true});
TY_REGISTER_STAGE({"CSVDatasetV2"}, {.build = BuildCsv<true>, .reads_files = true});

}  // namespace
}  // namespace tensoryard
