// Finds the files that a folder or a glob stands for.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tensoryard {

using ExtensionGroups = std::vector<std::vector<std::string>>;

inline constexpr size_t kMaxFoundFiles = 100'000;

// The folder that FindFiles searches for `pattern`: the part before the first name with a wildcard.
std::filesystem::path FixedPartOf(const std::string& pattern);

// Returns the files that `pattern` names, which if it is relative starts at `base`. It is a file, a
// folder, or a glob with *, ?, [...] and **. A folder stands for all the files below it, except
// those with a name that starts with "." or "_" on their way.
//
// `extensions` has groups of those, from the most wanted. A folder stands only for the files of the
// first group that it has, if any, and the others go to `left_out`. A last extension such as ".gz"
// does not count.
//
// The paths start as `pattern` does, and are sorted with part-2 before part-10. NOT_FOUND if a
// folder or a glob has no file.
absl::StatusOr<std::vector<std::string>> FindFiles(const std::filesystem::path& base,
                                                   const std::string& pattern,
                                                   const ExtensionGroups& extensions,
                                                   std::vector<std::string>* left_out = nullptr);

}  // namespace tensoryard
