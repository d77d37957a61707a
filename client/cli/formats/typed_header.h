// The header of an exported CSV or TSV file, which carries the table's layout:
//   key:int64,value[0]:float32,value[1]:float32
#pragma once

#include <optional>
#include <string>

#include "client/cli/formats/row_file.h"

namespace tensoryard::cli {

// In a file with a typed header, a string key that starts with one of these characters is prefixed
// with an apostrophe, so that a spreadsheet does not take it for a formula.
inline constexpr absl::string_view kEscapedKeyStarts = "=+-@\t\r'";

// The layout must have scalar keys and at least one value.
std::string TypedHeader(const TableLayout& layout, char separator);

std::optional<TableLayout> ParseTypedHeader(const StringList& names);

}  // namespace tensoryard::cli
