#include "resources/access/folders.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {

absl::StatusOr<std::string> Folders::ParsePath(absl::string_view escaped) {
  if (escaped == "*") return "";
  std::string text;
  const bool is_read = absl::CUnescape(escaped, &text) && IsUtf8(text);
  std::vector<absl::string_view> names =
      absl::StrSplit(absl::StripSuffix(text, "/*"), '/', absl::SkipEmpty());
  std::erase(names, ".");
  const auto is_odd = [](absl::string_view name) {
    return name == ".." || name.find('*') != name.npos;
  };
  if (!is_read || text.empty() || text.front() == '/' || std::ranges::any_of(names, is_odd)) {
    return Invalid(
        "files: takes a folder relative to --dataset-root, or * for all of that; write it in UTF-8 "
        "without quotes, with \\040 for a space and \\043 for #");
  }
  return absl::StrJoin(names, "/");
}

bool Folders::Contain(absl::string_view path) const {
  return std::ranges::any_of(paths_, [&](const std::string& folder) {
    absl::string_view rest = path;
    return folder.empty() ||
           (absl::ConsumePrefix(&rest, folder) && (rest.empty() || rest.front() == '/'));
  });
}

Folders Folders::Within(const Folders& other) const {
  Folders both;
  for (const std::string& path : paths_) {
    if (other.Contain(path)) both.paths_.push_back(path);
  }
  for (const std::string& path : other.paths_) {
    if (Contain(path) && !both.Contain(path)) both.paths_.push_back(path);
  }
  return both;
}

}  // namespace tensoryard
