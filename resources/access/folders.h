#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace tensoryard {

// The folders under --dataset-root whose files somebody may read. The default is none.
class Folders {
 public:
  static Folders All() { return Folders({""}); }
  // From a relative path such as "ads/logs", which may have C's escapes, or "*" for the root. Gives
  // it as `paths` has it.
  static absl::StatusOr<std::string> ParsePath(absl::string_view escaped);

  Folders() = default;
  explicit Folders(std::vector<std::string> paths) : paths_(std::move(paths)) {}

  // Each is relative, and has no slash at its end. The root is empty.
  const std::vector<std::string>& paths() const { return paths_; }
  bool is_all() const { return Contain(""); }
  // `path` is relative to the root, and has no links, "." or "..".
  bool Contain(absl::string_view path) const;
  // What both contain.
  Folders Within(const Folders& other) const;

 private:
  std::vector<std::string> paths_;
};

}  // namespace tensoryard
