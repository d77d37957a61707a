#include "files/columns.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "files/arrow_columns.h"
#include "files/conversion.h"
#include "tensor/status.h"

namespace tensoryard {

std::string FileColumn::name() const { return absl::StrJoin(path, "."); }

StringList FileColumn::names() const {
  StringList all;
  for (const std::string& part : path)
    all.push_back(all.empty() ? part : absl::StrCat(all.back(), ".", part));
  return all;
}

absl::Status FileColumn::Merge(const FileColumn& other) {
  // Nulls alone show neither the dtype nor how deep the lists go.
  const auto is_null_within = [](const FileColumn& a, const FileColumn& b) {
    return !a.dtype && a.shape.size() < b.shape.size();
  };
  if (is_null_within(other, *this) || is_null_within(*this, other)) {
    if (is_null_within(*this, other)) *this = other;
    std::ranges::fill(shape, -1);
    return absl::OkStatus();
  }
  if (shape.size() != other.shape.size())
    return Invalid("it has both %d and %d levels of lists", shape.size(), other.shape.size());
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = shape[i] == other.shape[i] ? shape[i] : -1;
  has_nulls |= other.has_nulls;
  if (!other.dtype) return absl::OkStatus();
  if (dtype && unit != other.unit)
    return Invalid("it has both %s and %s", unit.empty() ? "numbers" : unit,
                   other.unit.empty() ? "numbers" : other.unit);
  unit = other.unit;
  // A folder's name may be a number in some partitions only.
  if (origin == Origin::kPartition && dtype && dtype != other.dtype) dtype = DType::kString;
  if (origin == Origin::kPartition && dtype == DType::kString) return absl::OkStatus();
  TY_ASSIGN_OR_RETURN(dtype, CommonDType(dtype.value_or(*other.dtype), *other.dtype));
  return absl::OkStatus();
}

absl::Status MergeColumns(const std::vector<FileColumn>& more, std::vector<FileColumn>& columns) {
  absl::flat_hash_map<std::string, size_t> places;
  for (const FileColumn& column : columns) places.emplace(column.name(), places.size());
  for (const FileColumn& column : more) {
    const auto [place, is_new] = places.emplace(column.name(), columns.size());
    if (is_new) columns.push_back(column);
    TY_RETURN_IF_ERROR(
        Annotate(columns[place->second].Merge(column), "column " + Quote(column.name())));
  }
  // A struct that is null in some rows must not also count as a scalar.
  absl::flat_hash_set<StringList> structs;
  for (const FileColumn& column : columns) {
    for (auto end = column.path.begin() + 1; end < column.path.end(); ++end)
      structs.emplace(column.path.begin(), end);
  }
  std::erase_if(columns, [&](const FileColumn& column) {
    return !column.dtype && structs.contains(column.path);
  });
  if (columns.size() <= kMaxColumns) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted, "a file may have at most %d columns",
               kMaxColumns);
}

absl::StatusOr<Tensor> ColumnPage::Cells(int64_t begin, int64_t end) const {
  Shape shape = {end - begin};
  for (const Tensor& level : offsets) {
    const auto starts = level.values<int64_t>();
    const int64_t length = begin < end ? starts[begin + 1] - starts[begin] : 0;
    for (int64_t i = begin; i < end; ++i) {
      if (starts[i + 1] - starts[i] != length)
        return Invalid("it has lists of %d and of %d values", length, starts[i + 1] - starts[i]);
    }
    shape.push_back(length);
    begin = starts[begin];
    end = starts[end];
  }
  return scalars.Rows(begin, end).Reshape(shape);
}

absl::StatusOr<FileKind> ColumnFormatFromName(absl::string_view name) {
  if (name == "parquet") return FileKind::kParquet;
  if (name == "arrow") return FileKind::kArrow;
  if (name == "json_lines") return FileKind::kJsonLines;
  return Invalid("the format must be parquet, arrow or json_lines, got %s", Quote(name));
}

absl::StatusOr<std::unique_ptr<ColumnFile>> ColumnFile::Open(std::shared_ptr<InputFile> file,
                                                             FileKind kind,
                                                             const Allocator& allocator) {
  if (kind == FileKind::kJsonLines) return OpenJsonLines(std::move(file), allocator);
  std::string start(512, 0);
  TY_ASSIGN_OR_RETURN(const int64_t count, file->ReadAt(0, std::ssize(start), start.data()));
  start.resize(count);
  if (const FileIdentity found = Identify(start); found.kind != kind) {
    const absl::string_view compression = CompressionName(CompressionOf(start));
    return Invalid(
        "expected %s, but it is %s", kind == FileKind::kParquet ? "Parquet" : "Arrow IPC",
        start.empty()         ? "empty"
        : compression.empty() ? found.description
                              : absl::StrCat("compressed with ", compression, "; unpack it first"));
  }
  return kind == FileKind::kParquet ? OpenParquet(file, allocator)
                                    : OpenIpc(std::move(file), start[0] == 'A', allocator);
}

}  // namespace tensoryard
