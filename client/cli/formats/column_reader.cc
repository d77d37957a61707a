// Reads rows from the columns of Parquet, Arrow IPC and JSON Lines files.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "client/cli/formats/column_choice.h"
#include "client/cli/formats/file_formats.h"
#include "files/columns.h"
#include "files/conversion.h"
#include "tensor/arithmetic.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

// Copies the `blocks` side by side into a matrix. Each has `rows` rows, and all have one dtype.
absl::StatusOr<Tensor> JoinColumns(const TensorList& blocks, int64_t rows) {
  int64_t width = 0;
  for (const Tensor& block : blocks) width += block.size() / rows;
  TY_ASSIGN_OR_RETURN(Tensor matrix, Tensor::Allocate(blocks[0].dtype(), {rows, width}));
  const int64_t row_bytes = matrix.data_bytes() / rows;
  constexpr int64_t kRowsInCache = 64;
  for (int64_t first = 0; first < rows; first += kRowsInCache) {
    const int64_t end = std::min(rows, first + kRowsInCache);
    std::byte* out = matrix.mutable_data();
    for (const Tensor& block : blocks) {
      const std::byte* const in = block.data();
      const auto copy = [&](int64_t bytes) {
        for (int64_t row = first; row < end; ++row)
          std::memcpy(out + row * row_bytes, in + row * bytes, bytes);
        out += bytes;
      };
      // With a constant size, the compiler makes each copy one instruction.
      const int64_t bytes = block.data_bytes() / rows;
      bytes == 4 ? copy(4) : bytes == 8 ? copy(8) : copy(bytes);
    }
  }
  return std::move(matrix).OwnText();
}

class ColumnReader final : public RowReader {
 public:
  ColumnReader(std::unique_ptr<ColumnFile> file, const ReadOptions& options)
      : file_(std::move(file)), note_(options.note) {}

  // False if the file has no rows, and does not say what they would be.
  absl::StatusOr<bool> Open(bool is_text, ReadOptions options) {
    TY_ASSIGN_OR_RETURN(columns_, file_->Describe(is_text ? 16 << 20 : 1));
    std::erase_if(columns_, [&](const FileColumn& column) {
      const auto& first = options.first_choice;
      if (first ? std::ranges::count(first->names, column.name()) > 0
                : options.key_column == column.name())
        return false;
      using enum FileColumn::Origin;
      return column.origin == kPartition || column.origin == kRowNumbers ||
             (first && column.origin == kUnnamedIndex);
    });
    StringList names;
    for (const FileColumn& column : columns_) names.push_back(column.name());
    TY_ASSIGN_OR_RETURN(const std::vector<ColumnFacts> facts, SampleColumns());
    const bool is_exported = names == StringList{"key", "value"};
    if (first_rows_.rows == 0 && !(is_exported && std::ranges::count(columns_[1].shape, -1) == 0))
      return false;
    const auto is_collection = [](const FileColumn& column) {
      return column.path.size() > 1 || !column.shape.empty();
    };
    if (is_text && first_rows_.rows == 1 && !options.first_choice && !options.key_column &&
        columns_.size() > 1 && std::ranges::all_of(columns_, is_collection))
      return Invalid("it has a single object, whose fields are all lists or objects%s",
                     kWholeJsonAdvice);
    if (is_exported && !options.key_column && options.value_columns.empty()) {
      options.value_columns = {"value"};
      if (!options.has_keys_elsewhere()) options.key_column = "key";
    }
    TY_ASSIGN_OR_RETURN(choice_, ChooseColumns(facts, names, options));

    TableLayout suggests = {.value_dtype = DTypeOf(choice_.values[0])};
    int64_t numbers = 0;
    for (const size_t place : choice_.values) {
      TY_ASSIGN_OR_RETURN(suggests.value_dtype,
                          Annotate(CommonDType(suggests.value_dtype, DTypeOf(place)), "the row"));
      TY_ASSIGN_OR_RETURN(suggests.value_shape, CellShape(place));
      shapes_.push_back(suggests.value_shape);
      numbers += NumElements(suggests.value_shape);
    }
    if (choice_.values.size() > 1) suggests.value_shape = {numbers};
    // JSON does not say how wide its numbers are, so they read as those of other text do.
    if (is_text && suggests.value_dtype != DType::kString) suggests.value_dtype = DType::kFloat32;
    if (choice_.key) {
      suggests.key_dtype = DTypeOf(*choice_.key);
      TY_ASSIGN_OR_RETURN(suggests.key_shape, CellShape(*choice_.key));
      shapes_.push_back(suggests.key_shape);
    }
    TY_RETURN_IF_ERROR(ChooseLayout(suggests, options));
    first_rows_ = {};

    const DType dtype = layout_.value_dtype;
    for (const size_t place : choice_.values) {
      ColumnRequest& request = requests_.emplace_back(RequestFor(place, dtype));
      request.rounds_integers = options.value_dtype.has_value();
      if (!IsFloating(dtype)) continue;
      request.advice = RoundingAdvice(dtype, request.rounds_integers);
      // pandas writes NaN as null.
      TY_ASSIGN_OR_RETURN(request.fill,
                          Cast(Tensor::Scalar(std::numeric_limits<float>::quiet_NaN()), dtype, {}));
    }
    if (choice_.key) {
      const bool is_hash = DTypeOf(*choice_.key) == DType::kUint64;
      requests_.push_back(RequestFor(*choice_.key, is_hash ? DType::kUint64 : layout_.key_dtype));
    }
    TY_RETURN_IF_ERROR(file_->Start(requests_, 0).status());
    return true;
  }

  int64_t bytes_read() const override { return file_->bytes_read(); }

  absl::StatusOr<std::optional<Rows>> NextPage() override {
    TY_ASSIGN_OR_RETURN(const ColumnBatch batch, file_->Next());
    if (batch.rows == 0) {
      if (nulls_ > 0)
        note_(absl::StrCat(std::exchange(nulls_, 0), " of its numbers are null, and became NaN"));
      return std::nullopt;
    }
    TensorList blocks;
    for (const ColumnPage& page : batch.pages) {
      TY_ASSIGN_OR_RETURN(Tensor block, Cells(page, blocks.size(), batch.rows));
      blocks.push_back(std::move(block));
      nulls_ += page.filled;
    }
    rows_read_ += batch.rows;
    Rows rows;
    if (choice_.key) {
      rows.keys = std::move(blocks.back());
      blocks.pop_back();
    }
    TY_ASSIGN_OR_RETURN(rows.values,
                        blocks.size() == 1 ? blocks[0] : JoinColumns(blocks, batch.rows));
    return rows;
  }

 private:
  DType DTypeOf(size_t place) const { return columns_[place].dtype.value_or(DType::kString); }
  ColumnRequest RequestFor(size_t place, DType dtype) const {
    return {columns_[place].name(), dtype, columns_[place].shape.size()};
  }

  // Reads the first rows of the columns that can be read.
  absl::StatusOr<std::vector<ColumnFacts>> SampleColumns() {
    std::vector<ColumnRequest> requests;
    for (size_t i = 0; i < columns_.size(); ++i) {
      sample_places_.push_back(requests.size());
      if (!columns_[i].dtype) continue;
      requests.push_back(RequestFor(i, DTypeOf(i)));
      requests.back().rounds_integers = true;
      TY_ASSIGN_OR_RETURN(requests.back().fill, Tensor::Zeros(DTypeOf(i), {}));
    }
    std::vector<ColumnFacts> facts(columns_.size(), {.kind = ColumnFacts::kUnusable});
    if (requests.empty()) return facts;
    TY_RETURN_IF_ERROR(file_->Start(std::move(requests), 0).status());
    TY_ASSIGN_OR_RETURN(first_rows_, file_->Next());
    for (size_t i = 0; i < columns_.size() && first_rows_.rows > 0; ++i) {
      if (!CellShape(i).ok()) continue;
      if (DTypeOf(i) == DType::kString) {
        const auto texts = first_rows_.pages[sample_places_[i]].scalars.values<absl::string_view>();
        facts[i].kind = ColumnFacts::kText;
        facts[i].Observe(std::vector(texts.begin(), texts.end()));
        continue;
      }
      facts[i].kind = columns_[i].shape.empty() ? ColumnFacts::kReal : ColumnFacts::kVector;
      if (!columns_[i].shape.empty() || DTypeOf(i) == DType::kBool) continue;
      const Tensor& cells = first_rows_.pages[sample_places_[i]].scalars;
      const bool is_float = IsFloating(cells.dtype());
      const auto whole =
          is_float ? ConvertExactly(cells, DType::kInt64, false, [](int64_t) { return ""; })
                   : Cast(cells, DType::kInt64, {});
      if (!whole.ok()) continue;
      facts[i].kind = is_float ? ColumnFacts::kWholeFloat : ColumnFacts::kInteger;
      facts[i].Observe(
          std::vector(whole->values<int64_t>().begin(), whole->values<int64_t>().end()));
    }
    return facts;
  }

  // The shape of the column's first cell, which all must have.
  absl::StatusOr<Shape> CellShape(size_t place) const {
    const FileColumn& column = columns_[place];
    if (!column.dtype)
      return Invalid("column %s has only nulls, or a type that cannot be read",
                     Quote(column.name()));
    if (first_rows_.rows == 0) return column.shape;
    const std::string where = "row 1, column " + Quote(column.name());
    TY_ASSIGN_OR_RETURN(const Tensor cell,
                        Annotate(first_rows_.pages[sample_places_[place]].Cells(0, 1), where));
    if (cell.size() == 0) return Invalid("%s: it is null or empty", where);
    return ToShape(Dims(cell.shape()).subspan(1));
  }

  absl::StatusOr<Tensor> Cells(const ColumnPage& page, size_t request, int64_t rows) const {
    const auto fits = [&](const absl::StatusOr<Tensor>& cells) {
      return cells.ok() && Dims(cells->shape()).subspan(1) == Dims(shapes_[request]);
    };
    if (absl::StatusOr<Tensor> all = page.Cells(0, rows); fits(all)) return all;
    int64_t row = 0;
    while (row + 1 < rows && fits(page.Cells(row, row + 1))) ++row;
    const absl::StatusOr<Tensor> cell = page.Cells(row, row + 1);
    return Invalid("row %d, column %s: expected the shape %s of row 1, but %s",
                   rows_read_ + row + 1, Quote(requests_[request].name),
                   ShapeString(shapes_[request]),
                   !cell.ok()          ? std::string(cell.status().message())
                   : cell->size() == 0 ? "it is null or empty"
                                       : "got " + ShapeString(Dims(cell->shape()).subspan(1)));
  }

  const std::unique_ptr<ColumnFile> file_;
  const std::function<void(const std::string&)> note_;
  std::vector<FileColumn> columns_;
  ColumnBatch first_rows_;
  std::vector<size_t> sample_places_;  // For each column, its page in `first_rows_`.
  // For each column of values, and then the key's.
  std::vector<ColumnRequest> requests_;
  std::vector<Shape> shapes_;
  int64_t rows_read_ = 0;
  int64_t nulls_ = 0;
};

}  // namespace

ReaderOrError OpenColumns(std::shared_ptr<InputFile> file, FileKind kind,
                          const ReadOptions& options) {
  TY_ASSIGN_OR_RETURN(std::unique_ptr<ColumnFile> columns,
                      ColumnFile::Open(std::move(file), kind, options.allocator));
  auto reader = std::make_unique<ColumnReader>(std::move(columns), options);
  TY_ASSIGN_OR_RETURN(const bool has_rows, reader->Open(kind == FileKind::kJsonLines, options));
  if (!has_rows) return nullptr;
  return reader;
}

}  // namespace tensoryard::cli
