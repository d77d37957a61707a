#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "client/cli/formats/file_formats.h"
#include "client/cli/formats/line_reader.h"
#include "client/cli/formats/number_text.h"
#include "client/cli/formats/safetensors_header.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

// Reads a stored tensor of numbers or strings from its first row to its last.
class ColumnReader {
 public:
  static bool Exists(const SafetensorsHeader& header, const std::string& name) {
    return header.contains(name) ||
           (header.contains(name + kLengthsSuffix) && header.contains(name + kBytesSuffix));
  }

  static absl::StatusOr<ColumnReader> Open(FILE* file, const SafetensorsHeader& header,
                                           const std::string& name) {
    const bool is_string = !header.contains(name);
    const StoredTensor& stored = header.at(is_string ? name + kLengthsSuffix : name);
    ColumnReader column;
    column.file_ = file;
    column.offset_ = stored.offset;
    TY_ASSIGN_OR_RETURN(column.dtype_, Annotate(stored.dtype, "tensor " + Quote(name)));
    if (stored.shape.empty())
      return Invalid("tensor %s is a scalar, which has no rows", Quote(name));
    column.shape_ = stored.shape;
    if (is_string) {
      const StoredTensor& text = header.at(name + kBytesSuffix);
      if (column.dtype_ != DType::kUint32 || text.dtype != absl::StatusOr<DType>(DType::kUint8)) {
        return Invalid("the lengths and bytes of %s must be U32 and U8", Quote(name));
      }
      column.dtype_ = DType::kString;
      column.text_offset_ = text.offset;
      column.text_left_ = NumElements(text.shape);
    }
    column.row_bytes_ =
        (NumElements(column.shape_) * ElementSize(column.dtype_) + column.text_left_) /
        std::max<int64_t>(1, column.row_count());
    return column;
  }

  DType dtype() const { return dtype_; }
  int64_t row_count() const { return shape_[0]; }
  Shape row_shape() const { return ToShape(Dims(shape_).subspan(1)); }
  // The size of a row. For strings it is an average.
  int64_t row_bytes() const { return row_bytes_; }

  absl::StatusOr<Tensor> Read(int64_t rows) {
    const Shape shape = Concat({rows}, row_shape());
    const bool is_string = dtype_ == DType::kString;
    const int64_t count = NumElements(shape);
    TY_ASSIGN_OR_RETURN(
        Tensor packed,
        ReadBytes(offset_, count * ElementSize(is_string ? DType::kUint32 : dtype_)));
    if (is_string) {
      const auto* lengths = reinterpret_cast<const uint32_t*>(packed.data());
      const int64_t total = std::accumulate(lengths, lengths + count, int64_t{0});
      text_left_ -= total;
      if (text_left_ < 0) return absl::DataLossError("its strings outrun their bytes");
      TY_ASSIGN_OR_RETURN(const Tensor text, ReadBytes(text_offset_, total));
      TY_ASSIGN_OR_RETURN(packed, Tensor::Concatenate({packed, text}));
    }
    return Tensor::Unpack(dtype_, shape, packed);
  }

 private:
  absl::StatusOr<Tensor> ReadBytes(int64_t& offset, int64_t count) const {
    TY_ASSIGN_OR_RETURN(Tensor bytes, Tensor::Allocate(DType::kUint8, {count}));
    if (fseeko(file_, offset, SEEK_SET) != 0 ||
        static_cast<int64_t>(std::fread(bytes.mutable_data(), 1, count, file_)) != count) {
      return Error(absl::StatusCode::kDataLoss, "cannot read %d bytes at offset %d", count, offset);
    }
    offset += count;
    return bytes;
  }

  FILE* file_ = nullptr;
  DType dtype_ = DType::kUint8;
  Shape shape_;
  int64_t row_bytes_ = 0;
  int64_t offset_ = 0;
  int64_t text_offset_ = 0;
  int64_t text_left_ = 0;
};

absl::StatusOr<std::string> ChooseValues(const SafetensorsHeader& header,
                                         const std::string& asked) {
  if (const std::string name = asked.empty() ? "values" : asked;
      ColumnReader::Exists(header, name)) {
    return name;
  }
  std::vector<std::string> names;
  for (const auto& [name, tensor] : header) {
    if (name != "keys" && !absl::StartsWith(name, "keys.")) names.push_back(name);
  }
  if (asked.empty() && names.size() == 1) return names[0];
  std::string listed;
  for (size_t i = 0; i < names.size() && i < 8; ++i) {
    absl::StrAppend(&listed, "\n  ", Quote(names[i]), " ", ShapeString(header.at(names[i]).shape));
  }
  return Invalid("%s; name one of its %d tensors with --tensor:%s%s",
                 asked.empty() ? "it is not clear which tensor holds the rows"
                               : "it has no tensor " + Quote(asked),
                 names.size(), listed, names.size() > 8 ? "\n  ..." : "");
}

// Names the optimizer that the optimizer slots belong to, or is empty if there is none. Two tables
// with the same result can exchange their optimizer slots.
std::string OptimizerSlotMeaning(const Attrs& settings) {
  const auto optimizer = settings.find("optimizer");
  if (optimizer == settings.end()) return "";
  const auto momentum = settings.find("momentum");
  const bool is_plain_sgd = momentum != settings.end() && momentum->second == AttrValue(0.0);
  return is_plain_sgd ? "sgd without momentum" : AttrString(optimizer->second);
}

class SafetensorsReader final : public RowReader {
 public:
  explicit SafetensorsReader(File file) : file_(std::move(file)) {}

  absl::Status Open(const ReadOptions& options) {
    Attrs settings;
    TY_ASSIGN_OR_RETURN(const SafetensorsHeader header, ReadHeader(file_.get(), settings));
    TY_ASSIGN_OR_RETURN(const std::string name, ChooseValues(header, options.tensor));
    TY_ASSIGN_OR_RETURN(values_, ColumnReader::Open(file_.get(), header, name));
    layout_ = {.value_dtype = values_.dtype(),
               .value_shape = options.value_shape.value_or(values_.row_shape())};
    TY_RETURN_IF_ERROR(CheckShape(layout_.value_shape));
    TY_RETURN_IF_ERROR(OpenKeys(header, options));
    if (name == "values") TY_RETURN_IF_ERROR(OpenOptimizerSlots(header, settings, options));
    if (options.key_dtype.value_or(layout_.key_dtype) != layout_.key_dtype ||
        options.value_dtype.value_or(layout_.value_dtype) != layout_.value_dtype) {
      return Invalid("it holds %s keys and %s values, and safetensors are not converted",
                     DTypeName(layout_.key_dtype), DTypeName(layout_.value_dtype));
    }
    return absl::OkStatus();
  }

  const TableLayout& layout() const override { return layout_; }
  int64_t bytes_read() const override { return bytes_read_; }

  absl::StatusOr<std::optional<Rows>> NextPage() override {
    const int64_t row_bytes = values_.row_bytes() + (keys_ ? keys_->row_bytes() : 0) +
                              (slots_ ? slots_->row_bytes() : 0) + 16;
    const int64_t count =
        std::min(values_.row_count() - next_row_, std::max<int64_t>(1, kPageBytes / row_bytes));
    if (count == 0) {
      TY_RETURN_IF_ERROR(CheckNoKeysLeft());
      return std::nullopt;
    }
    TY_ASSIGN_OR_RETURN(Tensor keys, keys_ ? keys_->Read(count) : MakeKeys(count));
    TY_ASSIGN_OR_RETURN(Tensor values, values_.Read(count));
    TY_ASSIGN_OR_RETURN(values, values.Reshape(Concat({count}, layout_.value_shape)));
    next_row_ += count;
    bytes_read_ += values.PackedBytes();
    Rows page = {{std::move(keys), std::move(values)}};
    if (slots_) {
      TY_ASSIGN_OR_RETURN(page.slots, slots_->Read(count));
      bytes_read_ += page.slots->PackedBytes();
    }
    return page;
  }

 private:
  // Chooses the settings, and opens the optimizer slots if they suit those settings. A new table
  // gets the file's settings, and an existing table keeps its own.
  absl::Status OpenOptimizerSlots(const SafetensorsHeader& header, const Attrs& settings,
                                  const ReadOptions& options) {
    layout_.settings = options.existing ? options.existing->settings : settings;
    if (!header.contains("slots") || OptimizerSlotMeaning(settings).empty())
      return absl::OkStatus();
    if (OptimizerSlotMeaning(layout_.settings) != OptimizerSlotMeaning(settings)) {
      options.note("its slots are left out, since the table does not have their optimizer");
      return absl::OkStatus();
    }
    TY_ASSIGN_OR_RETURN(slots_, ColumnReader::Open(file_.get(), header, "slots"));
    if (slots_->row_count() == values_.row_count()) return absl::OkStatus();
    return Invalid("it has %d rows of slots for %d rows", slots_->row_count(), values_.row_count());
  }

  absl::Status OpenKeys(const SafetensorsHeader& header, const ReadOptions& options) {
    const auto dtype_or = [&](DType usual) {
      return options.key_dtype.value_or(options.existing ? options.existing->key_dtype : usual);
    };
    if (!options.keys_path.empty()) {
      keys_path_ = Printable(options.keys_path);
      TY_ASSIGN_OR_RETURN(File file, Annotate(OpenForReading(options.keys_path), keys_path_));
      key_lines_.emplace(std::move(file)).Rewind(/*keep=*/false);
      layout_.key_dtype = dtype_or(DType::kString);
    } else if (ColumnReader::Exists(header, "keys")) {
      TY_ASSIGN_OR_RETURN(keys_, ColumnReader::Open(file_.get(), header, "keys"));
      if (keys_->row_count() != values_.row_count()) {
        return Invalid("it has %d keys for %d rows", keys_->row_count(), values_.row_count());
      }
      layout_.key_dtype = keys_->dtype();
      layout_.key_shape = keys_->row_shape();
    } else {
      if (values_.row_bytes() == 0 && values_.row_count() > 0) return Invalid("its rows are empty");
      options.note("it has no tensor \"keys\" and --keys is not given, so keys are row numbers");
      layout_.key_dtype = dtype_or(DType::kInt64);
    }
    return absl::OkStatus();
  }

  // Makes the next `count` keys from the lines of the --keys file, or else from the row numbers.
  absl::StatusOr<Tensor> MakeKeys(int64_t count) {
    const DType dtype = layout_.key_dtype;
    TY_ASSIGN_OR_RETURN(Tensor keys, Tensor::Allocate(dtype, {count}));
    std::vector<std::string> texts(count);
    for (int64_t i = 0; i < count; ++i) {
      texts[i] = absl::StrCat(next_row_ + i);
      if (LineReader::Line line; key_lines_) {
        TY_ASSIGN_OR_RETURN(const bool more, Annotate(key_lines_->Next(line), keys_path_));
        if (!more) return KeyCountError(absl::StrCat(next_row_ + i));
        texts[i] = std::string(line.text);
      }
      if (dtype == DType::kString) {
        keys.mutable_values<absl::string_view>()[i] = texts[i];
      } else if (!ParseElement(texts[i], dtype, keys.mutable_data() + i * ElementSize(dtype))) {
        return Invalid("the key on line %d must be %s, got %s", next_row_ + i + 1, DTypeName(dtype),
                       Quote(texts[i]));
      }
    }
    return std::move(keys).OwnText();
  }

  absl::Status CheckNoKeysLeft() {
    LineReader::Line line;
    while (key_lines_ && key_lines_->Next(line).value_or(false)) {
      if (!line.text.empty()) return KeyCountError("more");
    }
    return absl::OkStatus();
  }

  absl::Status KeyCountError(absl::string_view found) const {
    return Invalid("it has %d rows, but %s has %s keys", values_.row_count(), keys_path_, found);
  }

  const File file_;
  TableLayout layout_;
  ColumnReader values_;
  std::optional<ColumnReader> keys_;
  std::optional<ColumnReader> slots_;
  std::optional<LineReader> key_lines_;
  std::string keys_path_;
  int64_t next_row_ = 0;
  int64_t bytes_read_ = 0;
};

}  // namespace

bool IsSafetensors(const std::string& path) {
  if (absl::EndsWithIgnoreCase(path, ".safetensors")) return true;
  std::error_code error;
  // Peeking at a pipe would consume its first bytes.
  if (!std::filesystem::is_regular_file(path, error)) return false;
  char start[9] = {};
  std::ifstream(path, std::ios::binary).read(start, sizeof(start));
  return absl::string_view(start + 4, 5) == absl::string_view("\0\0\0\0{", 5);
}

absl::StatusOr<std::unique_ptr<RowReader>> OpenSafetensors(const std::string& path,
                                                           const ReadOptions& options) {
  TY_ASSIGN_OR_RETURN(File file, OpenForReading(path));
  auto reader = std::make_unique<SafetensorsReader>(std::move(file));
  TY_RETURN_IF_ERROR(reader->Open(options));
  return reader;
}

}  // namespace tensoryard::cli
