#include "client/cli/formats/typed_header.h"

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace tensoryard::cli {

std::string TypedHeader(const TableLayout& layout, char separator) {
  std::string header = absl::StrCat("key:", DTypeName(layout.key_dtype));
  const Shape& shape = layout.value_shape;
  for (int64_t column = 0; column < NumElements(shape); ++column) {
    std::string index;
    for (int64_t axis = shape.size(), rest = column; axis-- > 0; rest /= shape[axis]) {
      index = absl::StrCat("[", rest % shape[axis], "]", index);
    }
    header += separator;
    absl::StrAppend(&header, "value", index, ":", DTypeName(layout.value_dtype));
  }
  return header;
}

std::optional<TableLayout> ParseTypedHeader(const StringList& names) {
  if (names.size() < 2) return std::nullopt;
  const std::string first = absl::AsciiStrToLower(names.front());
  const std::string last = absl::AsciiStrToLower(names.back());
  absl::string_view key_dtype = first;
  std::pair<absl::string_view, absl::string_view> cell = absl::StrSplit(last, ':');
  if (!absl::ConsumePrefix(&key_dtype, "key:") || !absl::ConsumePrefix(&cell.first, "value")) {
    return std::nullopt;
  }
  const absl::StatusOr<DType> keys = DTypeFromName(key_dtype);
  const absl::StatusOr<DType> values = DTypeFromName(cell.second);
  if (!keys.ok() || !values.ok()) return std::nullopt;
  TableLayout layout = {*keys, *values};
  // The last column has the highest index on every axis.
  for (const auto index : absl::StrSplit(cell.first, absl::ByAnyChar("[]"), absl::SkipEmpty())) {
    uint32_t highest = 0;
    if (!absl::SimpleAtoi(index, &highest)) return std::nullopt;
    layout.value_shape.push_back(int64_t{highest} + 1);
  }
  const auto columns = std::ssize(names) - 1;
  if (!CheckShape(layout.value_shape).ok() || NumElements(layout.value_shape) != columns) {
    layout.value_shape = {columns};  // Columns were removed or added after the export.
  }
  return layout;
}

}  // namespace tensoryard::cli
