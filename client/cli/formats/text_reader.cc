#include <algorithm>
#include <deque>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "client/cli/formats/file_formats.h"
#include "client/cli/formats/number_text.h"
#include "client/cli/formats/text_dialect.h"
#include "client/cli/formats/typed_header.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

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
        "%s could have a decimal mark or a thousands separator; pass --decimal %c if it is the "
        "first, and remove it if it is the second",
        doubt_, mark_);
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

absl::StatusOr<TableLayout> ChooseLayout(const TextDialect& dialect, const ReadOptions& options) {
  TableLayout layout = {DType::kString, DType::kFloat32, {dialect.width}};
  if (const auto& known = dialect.layout ? dialect.layout : options.existing) {
    layout.key_dtype = known->key_dtype;
    layout.value_dtype = known->value_dtype;
    if (NumElements(known->value_shape) == dialect.width) layout.value_shape = known->value_shape;
  }
  layout.key_dtype = options.key_dtype.value_or(layout.key_dtype);
  layout.value_dtype = options.value_dtype.value_or(layout.value_dtype);
  layout.value_shape = options.value_shape.value_or(layout.value_shape);
  TY_RETURN_IF_ERROR(CheckShape(layout.value_shape));
  if (NumElements(layout.value_shape) != dialect.width) {
    return Invalid("its rows have %d numbers, which do not make shape %s", dialect.width,
                   ShapeString(layout.value_shape));
  }
  if (layout.value_dtype == DType::kString || IsComplex(layout.value_dtype)) {
    return Invalid("text holds real numbers, not %s; use safetensors",
                   DTypeName(layout.value_dtype));
  }
  return layout;
}

class TextReader final : public RowReader {
 public:
  TextReader(std::unique_ptr<LineReader> lines, const TextDialect& dialect, TableLayout layout,
             const ReadOptions& options)
      : lines_(std::move(lines)),
        dialect_(dialect),
        layout_(std::move(layout)),
        note_(options.note),
        records_(*lines_, dialect.syntax),
        decimal_(options.decimal, dialect.syntax.separator) {}

  const TableLayout& layout() const override { return layout_; }
  int64_t bytes_read() const override { return lines_->bytes_read(); }

  absl::StatusOr<std::optional<Rows>> NextPage() override {
    const int64_t row_bytes = dialect_.width * ElementSize(layout_.value_dtype);
    const int64_t capacity = std::max<int64_t>(1, kPageBytes / (row_bytes + 16));
    TY_ASSIGN_OR_RETURN(Tensor keys, Tensor::Allocate(layout_.key_dtype, {capacity}));
    TY_ASSIGN_OR_RETURN(Tensor values, Tensor::Allocate(layout_.value_dtype,
                                                        Concat({capacity}, layout_.value_shape)));
    key_texts_.clear();
    const int64_t start = bytes_read();
    int64_t count = 0;
    for (; count < capacity && bytes_read() - start < 8 * kPageBytes; ++count, ++row_count_) {
      TY_ASSIGN_OR_RETURN(const bool more, records_.Next(record_));
      if (!more) break;
      absl::Status status = ParseValues(values.mutable_data() + count * row_bytes);
      if (status.ok()) status = ParseKey(keys, count);
      if (!status.ok()) return BadLine(status);
    }
    if (count == 0) {
      TY_RETURN_IF_ERROR(CheckWholeFile());
      return std::nullopt;
    }
    TY_ASSIGN_OR_RETURN(keys, keys.Rows(0, count).OwnText());
    return Rows{{keys, values.Rows(0, count)}};
  }

 private:
  absl::Status BadLine(const absl::Status& status) const {
    const std::string hint = row_count_ > 0 ? ""
                                            : absl::StrCat(" (if it is no row, pass --skip-lines ",
                                                           lines_->line_number(), ")");
    return Invalid("line %d: %s%s", record_.line, status.message(), hint);
  }

  absl::Status ParseValues(std::byte* row) {
    const int64_t element_size = ElementSize(layout_.value_dtype);
    const auto count = static_cast<int64_t>(record_.values.size());
    if (count != dialect_.width) {
      return Invalid("expected a key and %d number%s, got the key %s and %d", dialect_.width,
                     dialect_.width == 1 ? "" : "s", Quote(record_.key.value_or("")), count);
    }
    for (int64_t i = 0; i < count; ++i) {
      TY_ASSIGN_OR_RETURN(const absl::string_view number,
                          decimal_.Normalize(record_.values[i], record_.line));
      if (!ParseElement(number, layout_.value_dtype, row + i * element_size)) {
        return Invalid("column %d must be a number that fits %s, got %s", i + 2,
                       DTypeName(layout_.value_dtype), Quote(record_.values[i]));
      }
    }
    return absl::OkStatus();
  }

  absl::Status ParseKey(Tensor& keys, int64_t index) {
    if (!record_.key) return Invalid("the key is missing; write \"\" for an empty one");
    absl::string_view key = *record_.key;
    if (keys.dtype() != DType::kString) {
      std::byte* element = keys.mutable_data() + index * ElementSize(keys.dtype());
      if (ParseElement(key, keys.dtype(), element)) return absl::OkStatus();
      return Invalid("the key must be %s, got %s", DTypeName(keys.dtype()), Quote(key));
    }
    if (dialect_.layout && key.size() > 1 && key[0] == '\'' &&
        absl::StrContains(kEscapedKeyStarts, key[1])) {
      key.remove_prefix(1);
    }
    if (!dialect_.layout && !IsUtf8(key) && !std::exchange(noted_encoding_, true)) {
      note_(absl::StrCat("line ", record_.line, ": the key ", Quote(key),
                         " is not UTF-8; keys are stored as the bytes in the file"));
    }
    keys.mutable_values<absl::string_view>()[index] = key_texts_.emplace_back(key);
    return absl::OkStatus();
  }

  absl::Status CheckWholeFile() const {
    if (dialect_.announced_rows && row_count_ != *dialect_.announced_rows) {
      return Invalid(
          "line %d announces %d rows, but %d follow; if that is intended, pass --skip-lines %d",
          dialect_.leading_lines, *dialect_.announced_rows, row_count_, dialect_.leading_lines);
    }
    if (row_count_ == 0 && !dialect_.layout && !dialect_.announced_rows) {
      return Invalid("it has no rows");
    }
    return decimal_.Finish();
  }

  const std::unique_ptr<LineReader> lines_;
  const TextDialect dialect_;
  const TableLayout layout_;
  const std::function<void(const std::string&)> note_;
  RecordReader records_;
  Record record_;
  DecimalMark decimal_;
  std::deque<std::string> key_texts_;  // Owns the string keys of the page being read.
  int64_t row_count_ = 0;
  bool noted_encoding_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowReader>> OpenText(const std::string& path,
                                                    const ReadOptions& options) {
  TY_ASSIGN_OR_RETURN(File file, OpenForReading(path));
  auto lines = std::make_unique<LineReader>(std::move(file));
  const bool is_vec = absl::EndsWithIgnoreCase(path, ".vec");
  TY_ASSIGN_OR_RETURN(const TextDialect dialect, DetectDialect(*lines, is_vec, options));
  TY_ASSIGN_OR_RETURN(TableLayout layout, ChooseLayout(dialect, options));
  TY_RETURN_IF_ERROR(Restart(*lines, dialect.leading_lines, /*keep=*/false));
  return std::make_unique<TextReader>(std::move(lines), dialect, std::move(layout), options);
}

}  // namespace tensoryard::cli
