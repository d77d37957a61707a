// Reads rows from the arrays of safetensors, .npy and .npz files.
#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "client/cli/formats/array_cursor.h"
#include "client/cli/formats/column_choice.h"
#include "client/cli/formats/file_formats.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

// Whether the array could hold keys: a vector of integers or strings.
bool IsKeyVector(const StoredArray& array) {
  const DType dtype = array.dtype.value_or(DType::kInt64);
  return array.shape.size() == 1 && !IsFloating(dtype) && !IsComplex(dtype) &&
         dtype != DType::kBool;
}

absl::StatusOr<std::string> ChooseValues(const StoredArrays& stored, const std::string& asked,
                                         const std::string& keys) {
  if (const std::string name = asked.empty() ? "values" : asked; ArrayCursor::Exists(stored, name))
    return name;
  std::vector<std::string> names;
  std::vector<std::string> likely;
  for (const auto& [name, array] : stored.arrays) {
    if (name == keys || absl::StartsWith(name, keys + ".")) continue;
    names.push_back(name);
    if (!IsKeyVector(array)) likely.push_back(name);
  }
  if (asked.empty() && (names.size() == 1 || likely.size() == 1))
    return names.size() == 1 ? names[0] : likely[0];
  // In a model, the embeddings are what people look for.
  std::ranges::stable_partition(names, [](const std::string& name) {
    return absl::StrContains(name, "embed") || absl::StrContains(name, "wte");
  });
  std::string listed;
  for (size_t i = 0; i < names.size() && i < 8; ++i)
    absl::StrAppend(&listed, "\n  ", Quote(names[i]), " ",
                    ShapeString(stored.arrays.at(names[i]).shape));
  return Invalid("%s; name one of its %d tensors with --tensor:%s%s",
                 asked.empty() ? "it is not clear which tensor holds the rows"
                               : "it has no tensor " + Quote(asked),
                 names.size(), listed, names.size() > 8 ? "\n  ..." : "");
}

// Returns "" if the file has no keys for the tensor `values`.
absl::StatusOr<std::string> ChooseKeys(const StoredArrays& stored, const std::string& values,
                                       int64_t rows, const ReadOptions& options) {
  if (options.has_keys_elsewhere()) return "";
  if (values != "keys" && ArrayCursor::Exists(stored, "keys")) return "keys";
  std::vector<std::string> names;
  for (const auto& [name, array] : stored.arrays) {
    if (name != values && name != values + ".lengths" && name != values + ".bytes" &&
        IsKeyVector(array) && array.shape[0] == rows)
      names.push_back(name);
  }
  if (names.empty()) return "";
  if (names.size() == 1 && (IsKeyName(names[0]) || stored.arrays.at(names[0]).text_bytes > 0)) {
    if (!options.first_choice)
      options.note(absl::StrCat("took the keys from the tensor ", Quote(names[0])));
    return names[0];
  }
  std::string readings;
  for (size_t i = 0; i < names.size() && i < 4; ++i)
    absl::StrAppend(&readings, "\n  if they are the tensor ", Quote(names[i]),
                    ", pass --key-column ", ShellWord(names[i]));
  return Invalid("it is not clear where the keys are:%s\n  if it has none, pass --row-numbers",
                 readings);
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

// Returns the columns `places` of `matrix`.
absl::StatusOr<Tensor> TakeColumns(const Tensor& matrix, absl::Span<const size_t> places) {
  const int64_t rows = matrix.shape()[0];
  const int64_t size = ElementSize(matrix.dtype());
  TY_ASSIGN_OR_RETURN(Tensor taken, Tensor::Allocate(matrix.dtype(), {rows, std::ssize(places)}));
  std::byte* out = taken.mutable_data();
  for (int64_t row = 0; row < rows; ++row) {
    for (const size_t place : places)
      out = std::copy_n(matrix.data() + (row * matrix.shape()[1] + place) * size, size, out);
  }
  return std::move(taken).OwnText();
}

class ArrayReader final : public RowReader {
 public:
  absl::Status Open(const StoredArrays& stored, ReadOptions options) {
    // The flags for columns name tensors, or else the columns of a matrix.
    std::string keys;
    if (options.key_column && ArrayCursor::Exists(stored, *options.key_column))
      keys = *std::exchange(options.key_column, {});
    if (options.value_columns.size() == 1 && ArrayCursor::Exists(stored, options.value_columns[0]))
      options.tensor = std::exchange(options.value_columns, {})[0];
    TY_ASSIGN_OR_RETURN(const std::string name,
                        ChooseValues(stored, options.tensor, keys.empty() ? "keys" : keys));
    TY_ASSIGN_OR_RETURN(values_, ArrayCursor::Open(stored, name));
    TableLayout suggests = {.value_dtype = values_.dtype(), .value_shape = values_.row_shape()};
    if (keys.empty() && !options.key_column) {
      TY_ASSIGN_OR_RETURN(keys, ChooseKeys(stored, name, values_.row_count(), options));
    }
    if (options.key_column || !options.value_columns.empty()) {
      TY_RETURN_IF_ERROR(ChooseMatrixColumns(options));
      suggests.value_shape = {std::ssize(choice_.values)};
    }
    if (!keys.empty()) {
      TY_ASSIGN_OR_RETURN(keys_, ArrayCursor::Open(stored, keys));
      if (keys_->row_count() != values_.row_count())
        return Invalid("it has %d keys for %d rows", keys_->row_count(), values_.row_count());
      choice_.key = 0;
      suggests.key_dtype = keys_->dtype();
      suggests.key_shape = keys_->row_shape();
    } else if (values_.row_bytes() == 0 && values_.row_count() > 0) {
      return Invalid("its rows are empty");
    }
    suggests.settings = options.existing ? options.existing->settings : stored.settings;
    TY_RETURN_IF_ERROR(ChooseLayout(suggests, options));
    return name == "values" && choice_.values.empty() ? OpenOptimizerSlots(stored, options)
                                                      : absl::OkStatus();
  }

  int64_t bytes_read() const override {
    return (values_.row_count() - values_.rows_left()) * row_bytes();
  }

  absl::StatusOr<std::optional<Rows>> NextPage() override {
    const int64_t count =
        std::min(values_.rows_left(), std::max<int64_t>(1, kPageBytes / (row_bytes() + 16)));
    if (count == 0) return std::nullopt;
    Rows page;
    TY_ASSIGN_OR_RETURN(page.values, values_.Read(count));
    if (keys_) {
      TY_ASSIGN_OR_RETURN(page.keys, keys_->Read(count));
    } else if (choice_.key) {
      TY_ASSIGN_OR_RETURN(const Tensor column, TakeColumns(page.values, {*choice_.key}));
      page.keys = column.Flatten();
    }
    if (!choice_.values.empty()) {
      TY_ASSIGN_OR_RETURN(page.values, TakeColumns(page.values, choice_.values));
    }
    if (slots_) {
      TY_ASSIGN_OR_RETURN(page.slots, slots_->Read(count));
    }
    return page;
  }

 private:
  int64_t row_bytes() const {
    return values_.row_bytes() + (keys_ ? keys_->row_bytes() : 0) +
           (slots_ ? slots_->row_bytes() : 0);
  }

  absl::Status ChooseMatrixColumns(ReadOptions options) {
    const Shape shape = values_.row_shape();
    if (shape.size() != 1 || shape[0] > 1 << 20)
      return Invalid(
          "--key-column and --value-columns must name a tensor, or columns of a matrix; its rows "
          "have shape %s",
          ShapeString(shape));
    options.row_numbers = !options.key_column;
    TY_ASSIGN_OR_RETURN(choice_, ChooseColumns(std::vector<ColumnFacts>(shape[0]), {}, options));
    return absl::OkStatus();
  }

  // Opens the optimizer slots if they suit the table's settings. A new table gets the file's
  // settings, and an existing table keeps its own.
  absl::Status OpenOptimizerSlots(const StoredArrays& stored, const ReadOptions& options) {
    if (!stored.arrays.contains("slots") || OptimizerSlotMeaning(stored.settings).empty())
      return absl::OkStatus();
    if (OptimizerSlotMeaning(layout_.settings) != OptimizerSlotMeaning(stored.settings)) {
      options.note("its slots are left out, since the table does not have their optimizer");
      return absl::OkStatus();
    }
    TY_ASSIGN_OR_RETURN(slots_, ArrayCursor::Open(stored, "slots"));
    if (slots_->row_count() == values_.row_count()) return absl::OkStatus();
    return Invalid("it has %d rows of slots for %d rows", slots_->row_count(), values_.row_count());
  }

  ArrayCursor values_;
  std::optional<ArrayCursor> keys_;
  std::optional<ArrayCursor> slots_;
};

}  // namespace

ReaderOrError OpenArrays(const StoredArrays& stored, const ReadOptions& options) {
  auto reader = std::make_unique<ArrayReader>();
  TY_RETURN_IF_ERROR(reader->Open(stored, options));
  return reader;
}

}  // namespace tensoryard::cli
