#include "files/json_block.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "files/columns.h"
#include "tensor/status.h"

namespace tensoryard {

const char kWholeJsonAdvice[] =
    "; if the file is one JSON object, add orient=\"index\" below where its keys are those of the "
    "rows, and convert it in Python with: "
    "pandas.read_json(FILE, dtype=False, convert_axes=False, convert_dates=False, "
    "precise_float=True).to_parquet(\"rows.parquet\")";

absl::Status JsonBlock::Append(absl::string_view line) {
  std::vector<size_t> paths = {0};  // Of the open brackets, after that of the line itself.
  size_t path = 0;
  absl::string_view last_string;
  size_t copied = 0;
  size_t member = 1;  // Where the present top-level member starts.
  bool is_dropped = false;
  bool has_kept_one = false;
  // Each member is copied with the comma before it.
  const auto copy_to = [&](size_t end, size_t next) {
    absl::StrAppend(&text_, line.substr(copied, std::max(end, copied) - copied));
    copied = next;
  };
  size_t i = 0;
  for (; i < line.size() && (i == 0 ? line[0] == '{' : paths.size() > 1) &&
         paths.size() <= kMaxNesting + 1;
       ++i) {
    const char c = line[i];
    if (c == '"') {
      const size_t start = ++i;
      while (i < line.size() && line[i] != '"') i += line[i] == '\\' ? 2 : 1;
      last_string = line.substr(start, i - start);
    } else if (c == ':') {
      // A key with an escape may be a kept one in another spelling.
      if (paths.size() == 2)
        is_dropped =
            !kept_.empty() && !kept_.contains(last_string) && !absl::StrContains(last_string, '\\');
      path = absl::HashOf(paths.back(), last_string);
      if (!is_dropped) fields_.insert(path);
      if (fields_.size() > kMaxColumns) break;
    } else if (c == '{' || c == '[') {
      paths.push_back(path);
      objects_ += c == '{' && !is_dropped ? 1 : 0;
    } else if (c == 'N' && !is_dropped && line.substr(i, 3) == "NaN") {
      copy_to(i, i + 3);
      text_ += "null";
    }
    if (paths.size() == 2 && (c == ',' || c == '}')) {
      has_kept_one |= !is_dropped;
      // Until a member is kept, the comma after a dropped one goes too.
      if (std::exchange(is_dropped, false)) copy_to(member, has_kept_one || c == '}' ? i : i + 1);
      member = has_kept_one ? i : i + 1;
    }
    if (c == '}' || c == ']') {
      path = paths.back();
      paths.pop_back();
    }
  }
  if (fields_.size() > kMaxColumns || cells() > std::max<int64_t>(kMaxCells, 64 * std::ssize(line)))
    return Invalid("it has %d different keys, as if they were data and not the names of columns",
                   fields_.size());
  if (i != line.size() || paths.size() != 1)
    return Invalid("expected one whole JSON object, nested at most %d deep", kMaxNesting);
  copy_to(line.size(), line.size());
  text_ += '\n';
  return absl::OkStatus();
}

}  // namespace tensoryard
