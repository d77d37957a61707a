#include "files/paths.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/ascii.h"
#include "base/cancellation.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

namespace fs = std::filesystem;

// A search below one folder. It does not follow links to folders.
class Search {
 public:
  Search(fs::path base, std::vector<std::string> names)
      : base_(std::move(base)), names_(std::move(names)) {}

  // `places` are the indices of the pattern's names that an entry of `folder` may match. The index
  // past the last name means that the pattern has matched the folder as a whole.
  absl::Status Enter(const fs::path& folder, std::set<size_t> places) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    for (const size_t place : places) {
      if (place < names_.size() && names_[place] == "**") places.insert(place + 1);
    }
    std::error_code error;
    for (fs::directory_iterator entry(base_ / folder, error); !error && entry != end(entry);
         entry.increment(error)) {
      const std::string name = entry->path().filename();
      const std::set<size_t> next = Match(name, places);
      std::error_code broken_link;
      if (next.empty()) continue;
      if (entry->is_directory(broken_link)) {
        if (entry->is_symlink(broken_link)) {
          return Invalid(
              "%s is a link to a folder, which a search does not follow; name it by itself",
              Quote((folder / name).string()));
        }
        TY_RETURN_IF_ERROR(Enter(folder / name, next));
      } else if (next.contains(names_.size())) {
        (places.contains(names_.size()) ? in_folders : matched).push_back(folder / name);
        if (in_folders.size() + matched.size() > kMaxFoundFiles)
          return Error(absl::StatusCode::kResourceExhausted, "a folder or a glob may have %d files",
                       kMaxFoundFiles);
      }
    }
    if (!error) return absl::OkStatus();
    return absl::ErrnoToStatus(error.value(), "cannot list the folder " + Quote(folder.string()));
  }

  std::vector<std::string> matched;
  std::vector<std::string> in_folders;

 private:
  std::set<size_t> Match(const std::string& name, const std::set<size_t>& places) const {
    const bool is_hidden = name[0] == '.' || name[0] == '_';
    std::set<size_t> next;
    for (const size_t place : places) {
      if (place == names_.size() || names_[place] == "**") {
        if (!is_hidden) next.insert(place);
      } else if ((!is_hidden || name[0] == names_[place][0]) &&
                 fnmatch(names_[place].c_str(), name.c_str(), 0) == 0) {
        next.insert(place + 1);
      }
    }
    return next;
  }

  const fs::path base_;
  const std::vector<std::string> names_;
};

}  // namespace

fs::path FixedPartOf(const std::string& pattern) {
  const size_t wildcard = pattern.find_first_of("*?[");
  return wildcard == pattern.npos ? pattern : pattern.substr(0, pattern.rfind('/', wildcard) + 1);
}

absl::StatusOr<std::vector<std::string>> FindFiles(const fs::path& base, const std::string& pattern,
                                                   const ExtensionGroups& extensions,
                                                   std::vector<std::string>* left_out) {
  std::error_code missing;
  const fs::path folder =
      fs::exists(base / pattern, missing) ? fs::path(pattern) : FixedPartOf(pattern);
  if (folder == pattern && !fs::is_directory(base / pattern, missing)) return std::vector{pattern};
  std::vector<std::string> names;
  for (const fs::path& name : fs::path(pattern.substr(folder.native().size()))) {
    if (!name.empty()) names.push_back(name);
  }
  Search search(base, std::move(names));
  TY_RETURN_IF_ERROR(search.Enter(folder, {0}));
  for (const std::vector<std::string>& group : extensions) {
    const auto is_other = [&](fs::path path) {
      if (std::ranges::count(std::array{".gz", ".zst", ".zstd", ".bz2", ".lz4"}, path.extension()) >
          0)
        path.replace_extension();
      return std::ranges::count(group, absl::AsciiStrToLower(path.extension().string())) == 0;
    };
    if (std::ranges::all_of(search.in_folders, is_other)) continue;
    if (left_out != nullptr)
      std::ranges::copy_if(search.in_folders, std::back_inserter(*left_out), is_other);
    std::erase_if(search.in_folders, is_other);
    break;
  }
  std::vector<std::string> found = std::move(search.matched);
  found.insert(found.end(), search.in_folders.begin(), search.in_folders.end());
  if (found.empty()) return absl::NotFoundError("no file matches " + Quote(pattern));
  // Spark's part-00002 and a script's part-2 must both come before their tenth part.
  std::ranges::sort(found, [](const std::string& a, const std::string& b) {
    return strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return found;
}

}  // namespace tensoryard
