// File access rights for datasets.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace tensoryard {

// A set of folders under --dataset-root whose files a caller may read. Empty by default.
class Folders {
 public:
  static Folders All() { return Folders({""}); }
  // Parses a relative path such as "ads/logs", which may contain C escapes, or "*" for the root.
  // The result has the form of paths().
  static absl::StatusOr<std::string> ParsePath(absl::string_view escaped);

  Folders() = default;
  explicit Folders(std::vector<std::string> paths) : paths_(std::move(paths)) {}

  // Each path is relative to the root and has no trailing slash. The root itself is "".
  const std::vector<std::string>& paths() const { return paths_; }
  bool is_all() const { return Contain(""); }
  // Whether `path` is in one of the folders. It must be relative to the root, without symbolic
  // links, "." or "..".
  bool Contain(absl::string_view path) const;
  // The intersection of the two sets.
  Folders Within(const Folders& other) const;

 private:
  std::vector<std::string> paths_;
};

}  // namespace tensoryard
