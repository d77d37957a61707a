// Reads rows from CSV, TSV and blank-separated text.
#include <algorithm>
#include <deque>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "client/cli/formats/file_formats.h"
#include "client/cli/formats/text_dialect.h"
#include "client/cli/formats/typed_header.h"
#include "files/number_text.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

constexpr char kEmptyAdvice[] = "; write a missing number as nan, as to_csv(na_rep=\"nan\") does";

// Requires one decimal mark throughout a file, and detects when that mark might really be a
// thousands separator, as in "1,234".
class DecimalMark {
 public:
  DecimalMark(std::optional<char> told, char separator)
      : mark_(told.value_or(0)), unusual_(told ? 0 : (separator == ';' ? '.' : ',')) {}

  // Returns `number` with a point as its decimal mark. The result is valid until the next call.
  absl::StatusOr<absl::string_view> Normalize(absl::string_view number, int64_t line) {
    const auto at = std::ranges::find_if(number, [](char c) { return c == '.' || c == ','; });
    if (at == number.end()) return number;
    if (mark_ == 0) mark_ = *at;
    if (*at != mark_) {
      if (!LooksLikeNumber(number)) return number;
      return Invalid("%s has \"%c\" where the decimal mark is \"%c\"; remove thousands separators",
                     Quote(number), *at, mark_);
    }
    if (mark_ == unusual_) {
      if (!MightBeGrouped(number, at - number.begin())) {
        unusual_ = 0;
      } else if (doubt_.empty()) {
        doubt_ = absl::StrCat("line ", line, ": ", Quote(number));
      }
    }
    if (mark_ == '.') return number;
    scratch_ = std::string(number);
    scratch_[at - number.begin()] = '.';
    return scratch_;
  }

  // Fails if every number with the mark could also be read as grouping thousands.
  absl::Status Finish() const {
    if (unusual_ == 0 || doubt_.empty()) return absl::OkStatus();
    return Invalid(
        "%s could have a decimal mark or a thousands separator; pass --decimal %s if it is the "
        "first, and remove it if it is the second",
        doubt_, mark_ == ',' ? "comma" : "point");
  }

 private:
  static bool MightBeGrouped(absl::string_view number, size_t at) {
    const size_t first = number.find_first_not_of("+-");
    return number.size() == at + 4 && at > first && at - first <= 3 && number[first] != '0' &&
           number.find_first_not_of("0123456789", at + 1) == number.npos;
  }

  char mark_;
  // The mark that such a file more likely uses for thousands. 0 once that is ruled out.
  char unusual_;
  std::string doubt_;
  std::string scratch_;
};

class TextReader final : public RowReader {
 public:
  TextReader(std::unique_ptr<FileReader> file, TextDialect dialect, const ReadOptions& options)
      : file_(std::move(file)),
        dialect_(std::move(dialect)),
        note_(options.note),
        checks_rounding_(!options.value_dtype && !dialect_.layout),
        records_(dialect_.syntax, dialect_.leading_lines),
        decimal_(options.decimal, dialect_.syntax.separator) {}

  absl::Status Open(ReadOptions options) {
    TY_ASSIGN_OR_RETURN(choice_, ChooseColumns(dialect_.columns, dialect_.names, options));
    for (const size_t column : choice_.values) numbers_in_row_ += dialect_.columns[column].length;
    TableLayout suggests = {DType::kString, DType::kFloat32, {numbers_in_row_}};
    if (dialect_.layout) {
      options.existing.reset();
      choice_.value_names.clear();  // They only number the elements.
      if (choice_.key == 0) suggests.key_dtype = dialect_.layout->key_dtype;
      suggests.value_dtype = dialect_.layout->value_dtype;
      if (NumElements(dialect_.layout->value_shape) == numbers_in_row_)
        suggests.value_shape = dialect_.layout->value_shape;
    }
    TY_RETURN_IF_ERROR(ChooseLayout(suggests, options));
    if (layout_.value_dtype != DType::kString && !IsComplex(layout_.value_dtype))
      return absl::OkStatus();
    return Invalid("text holds real numbers, not %s; use safetensors",
                   DTypeName(layout_.value_dtype));
  }

  int64_t bytes_read() const override { return file_->bytes_read(); }

  absl::StatusOr<std::optional<Rows>> NextPage() override {
    const int64_t row_bytes = numbers_in_row_ * ElementSize(layout_.value_dtype);
    const int64_t capacity = std::max<int64_t>(1, kPageBytes / (row_bytes + 16));
    TY_ASSIGN_OR_RETURN(Tensor keys, Tensor::Zeros(layout_.key_dtype, {capacity}));
    TY_ASSIGN_OR_RETURN(Tensor values,
                        Tensor::Allocate(layout_.value_dtype, {capacity, numbers_in_row_}));
    key_texts_.clear();
    key_bytes_ = 0;
    int64_t count = 0;
    for (; count < capacity && key_bytes_ < kPageBytes; ++count, ++row_count_) {
      TY_ASSIGN_OR_RETURN(const bool more, NextRecord());
      if (!more) break;
      const auto parse = [&] {
        TY_RETURN_IF_ERROR(ParseValues(values.mutable_data() + count * row_bytes));
        return choice_.key ? ParseKey(keys, count) : absl::OkStatus();
      };
      if (row_count_ == 0 && record_.has_empty_tail && dialect_.names.empty()) {
        note_(absl::StrCat("left out the empty field at the end of line ", record_.line,
                           ", as of the lines after it", kEmptyAdvice));
      }
      const absl::Status status = parse();
      if (status.ok()) continue;
      const int64_t line = record_.line;
      const int64_t last_line = records_.lines();
      const bool may_be_title = row_count_ == 0 && dialect_.names.empty() &&
                                !dialect_.announced_rows &&
                                !absl::StrContains(status.message(), "; ") &&
                                NextRecord().value_or(false) && parse().ok();
      return Invalid("line %d: %s%s", line, status.message(),
                     may_be_title
                         ? absl::StrCat(" (if it is no row, pass --skip-lines ", last_line, ")")
                         : "");
    }
    if (count == 0) {
      if (ends_in_total_ && !dialect_.layout && !dialect_.announced_rows)
        note_("took its last line for a row, though its key suggests a spreadsheet's sum");
      TY_RETURN_IF_ERROR(CheckWholeFile());
      return std::nullopt;
    }
    TY_ASSIGN_OR_RETURN(keys, keys.Rows(0, count).OwnText());
    return Rows{{keys, values.Rows(0, count)}};
  }

 private:
  // Skips the header where it comes again, as it does in parts that were joined or appended.
  absl::StatusOr<bool> NextRecord() {
    while (true) {
      TY_ASSIGN_OR_RETURN(const bool more, records_.Read(*file_, record_));
      const auto& names = dialect_.names;
      const bool may_be_header =
          more && !names.empty() && record_.cells.size() + 1 >= names.size() &&
          std::ranges::count(names, CellAsName(record_.cells.back().text)) > 0;
      if (!may_be_header) return more;
      StringList cells;
      for (const CsvField& cell : record_.cells) cells.emplace_back(cell.text);
      const StringList again = NamesOf(cells, names.size());
      if (!std::ranges::is_permutation(again, names)) return true;
      if (again != names) {
        return Invalid(
            "line %d: the header comes again, with its columns in another order; import the parts "
            "as separate files",
            record_.line);
      }
    }
  }

  absl::Status ParseValues(std::byte* element) {
    if (record_.cells.size() != choice_.width) {
      return Invalid(
          "expected %d columns, got %d, which start with %s%s", choice_.width, record_.cells.size(),
          Quote(record_.cells[0].text),
          record_.has_empty_tail && record_.cells.size() < choice_.width ? kEmptyAdvice : "");
    }
    const DType dtype = layout_.value_dtype;
    const int64_t element_size = ElementSize(dtype);
    for (const size_t column : choice_.values) {
      const ColumnFacts& facts = dialect_.columns[column];
      tokens_ = {absl::StripAsciiWhitespace(record_.cells[column].text)};
      if (facts.kind == ColumnFacts::kVector) SplitVector(tokens_[0], tokens_);
      if (std::ssize(tokens_) != facts.length)
        return Invalid("column %d must have %d numbers, got %d", column + 1, facts.length,
                       tokens_.size());
      for (const absl::string_view token : tokens_) {
        TY_ASSIGN_OR_RETURN(const absl::string_view number,
                            decimal_.Normalize(token, record_.line));
        if (!ParseElement(number, dtype, element)) {
          return Invalid("column %d must be a number that fits %s, got %s%s", column + 1,
                         DTypeName(dtype), Quote(token),
                         token.empty() ? kEmptyAdvice
                         : token == "..."
                             ? ": the vector was shortened when it was printed; save it as Parquet"
                             : "");
        }
        const auto is_fraction = [](char c) { return c == '.' || c == 'e' || c == 'E'; };
        if (checks_rounding_ && (facts.is_whole() || std::ranges::none_of(number, is_fraction)) &&
            IsRoundedInteger(number, dtype, element)) {
          return Invalid("column %d: %s cannot hold %s%s", column + 1, DTypeName(dtype), number,
                         RoundingAdvice(dtype));
        }
        element += element_size;
      }
    }
    return absl::OkStatus();
  }

  absl::Status ParseKey(Tensor& keys, int64_t index) {
    const size_t column = choice_.key.value_or(0);
    auto [key, is_quoted] = record_.cells[column];
    if (key.empty() && !is_quoted)
      return Invalid("the key is missing; write \"\" for an empty one");
    if (keys.dtype() != DType::kString) {
      std::byte* element = keys.mutable_data() + index * ElementSize(keys.dtype());
      if (ParseElement(absl::StripAsciiWhitespace(key), keys.dtype(), element))
        return absl::OkStatus();
      // As in the clients, an unsigned hash is the int64 key that has its bits.
      if (keys.dtype() == DType::kInt64 && ParseElement(key, DType::kUint64, element))
        return absl::OkStatus();
      return Invalid("the key must be %s, got %s", DTypeName(keys.dtype()), Quote(key));
    }
    const ColumnFacts& facts = dialect_.columns[column];
    if (facts.is_padded && !is_quoted) absl::ConsumePrefix(&key, " ");
    if (dialect_.layout && key.size() > 1 && key[0] == '\'' &&
        absl::StrContains(kEscapedKeyStarts, key[1]))
      key.remove_prefix(1);
    std::string& text = key_texts_.emplace_back(key);
    // An id that was written as 1.01e+02 or as 101.0 is the key "101".
    if (int64_t id = 0; choice_.has_float_keys ||
                        (choice_.has_whole_keys && facts.kind == ColumnFacts::kWholeFloat)) {
      if (!ParseElement(absl::StripAsciiWhitespace(key), DType::kInt64,
                        reinterpret_cast<std::byte*>(&id)))
        return Invalid("the keys above are whole numbers below 2^53, but this one is %s",
                       Quote(key));
      text = absl::StrCat(id);
    }
    if (!dialect_.layout && !IsUtf8(text)) NoteKeyOnce(noted_encoding_, text, "is not UTF-8");
    if (!is_quoted && text != absl::StripAsciiWhitespace(text))
      NoteKeyOnce(noted_blanks_, text, "starts or ends with a blank");
    keys.mutable_values<absl::string_view>()[index] = text;
    key_bytes_ += std::ssize(text);
    ends_in_total_ =
        absl::EqualsIgnoreCase(text, "total") || absl::EqualsIgnoreCase(text, "grand total");
    return absl::OkStatus();
  }

  void NoteKeyOnce(bool& noted, absl::string_view key, absl::string_view what) const {
    if (std::exchange(noted, true)) return;
    note_(absl::StrCat("line ", record_.line, ": the key ", Quote(key), " ", what,
                       "; keys are stored as the bytes in the file"));
  }

  absl::Status CheckWholeFile() const {
    if (dialect_.announced_rows && row_count_ != *dialect_.announced_rows) {
      return Invalid(
          "line %d announces %d rows, but %d follow; if that is intended, pass --skip-lines %d",
          dialect_.leading_lines, *dialect_.announced_rows, row_count_, dialect_.leading_lines);
    }
    return decimal_.Finish();
  }

  const std::unique_ptr<FileReader> file_;
  const TextDialect dialect_;
  const std::function<void(const std::string&)> note_;
  const bool checks_rounding_;
  RecordSplitter records_;
  Record record_;
  std::vector<absl::string_view> tokens_;
  DecimalMark decimal_;
  int64_t numbers_in_row_ = 0;
  std::deque<std::string> key_texts_;  // Owns the string keys of the page being read.
  int64_t key_bytes_ = 0;
  int64_t row_count_ = 0;
  bool noted_encoding_ = false;
  bool noted_blanks_ = false;
  bool ends_in_total_ = false;
};

}  // namespace

ReaderOrError OpenText(std::unique_ptr<FileReader> file, const ReadOptions& options) {
  TY_ASSIGN_OR_RETURN(TextDialect dialect, DetectDialect(*file, options));
  if (dialect.columns.empty()) return nullptr;
  auto reader = std::make_unique<TextReader>(std::move(file), std::move(dialect), options);
  TY_RETURN_IF_ERROR(reader->Open(options));
  return reader;
}

}  // namespace tensoryard::cli
