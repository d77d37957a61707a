#include "client/cli/formats/text_columns.h"

#include <algorithm>
#include <map>

#include "client/cli/formats/records.h"

namespace tensoryard::cli {

std::vector<ColumnFacts> KeyAndNumbers(size_t count) {
  std::vector<ColumnFacts> columns(count + 1);
  columns[0].kind = ColumnFacts::kText;
  return columns;
}

std::vector<ColumnFacts> SurveyColumns(std::vector<StringList> rows, const StringList& names,
                                       size_t width) {
  using enum CellKind;
  const bool is_padded = std::ranges::all_of(rows, [](const StringList& row) {
    return std::all_of(row.begin() + 1, row.end(),
                       [](auto& cell) { return cell.starts_with(' '); });
  });
  std::erase_if(rows, [&](const StringList& row) {
    return row.size() != width || NamesOf(row, width) == names;
  });
  std::vector<ColumnFacts> columns(std::max<size_t>(width, 1));
  bool has_text = false;
  for (size_t i = 0; i < width; ++i) {
    std::map<CellKind, size_t> count;
    std::vector<int64_t> wholes;
    std::vector<absl::string_view> cells;
    std::vector<absl::string_view> first_vector;
    for (const StringList& row : rows) {
      int64_t whole = 0;
      const CellKind kind = KindOfCell(cells.emplace_back(row[i]), whole);
      ++count[kind];
      if (kind <= kWholeFloat) wholes.push_back(whole);
      if ((kind == kBrackets || kind == kJoined) && first_vector.empty())
        SplitVector(row[i], first_vector);
    }
    const size_t texts = count[kText];
    // A few words among numbers are damage, except in the first column, where most keys are.
    const bool is_text = i == 0 ? texts + count[kDamaged] > 0 &&
                                      (texts > 0 || count[kReal] + count[kWholeFloat] == 0) &&
                                      2 * count[kReal] <= rows.size()
                         : has_text ? texts > 0 && texts + count[kDamaged] == rows.size()
                                    : 2 * texts > rows.size();
    ColumnFacts& column = columns[i];
    if (2 * (count[kBrackets] + count[kJoined]) > rows.size()) {
      column = {.kind = ColumnFacts::kVector, .length = std::ssize(first_vector)};
    } else if (is_text) {
      column.kind = ColumnFacts::kText;
      has_text = true;
      column.Observe(std::move(cells));
    } else if (!wholes.empty() && count[kReal] == 0) {
      column.kind = count[kWholeFloat] > 0 ? ColumnFacts::kWholeFloat : ColumnFacts::kInteger;
      column.Observe(std::move(wholes));
    }
    column.is_padded = is_padded && i > 0;
  }
  return columns;
}

}  // namespace tensoryard::cli
