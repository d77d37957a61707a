// Confines the files that pipelines read to the daemon's --dataset-root.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "files/input_file.h"
#include "files/paths.h"
#include "resources/access/folders.h"

namespace tensoryard {

// The one folder under which pipelines may read. Thread-safe.
class DatasetRoot {
 public:
  // With an empty `folder`, every file is refused.
  static absl::StatusOr<DatasetRoot> Create(const std::string& folder);

  // Returns a copy of this root that also refuses all files outside `folders`.
  DatasetRoot ConfinedTo(Folders folders) const;

  // Fails if Open would refuse every file, because no root is set or no folder is granted.
  absl::Status CheckIsSet() const;
  // Opens a regular file. A relative `path` starts at the root. Fails if the path leads outside the
  // root or the granted folders, or if pipelines already hold half of the daemon's descriptors.
  // The file's path() is relative to the root, with symbolic links resolved.
  absl::StatusOr<std::shared_ptr<InputFile>> Open(const std::string& path) const;
  // FindFiles, for a pattern that starts in a folder that Open allows.
  absl::StatusOr<std::vector<std::string>> Find(const std::string& pattern,
                                                const ExtensionGroups& extensions) const;

 private:
  // Returns `path` relative to the root, with symbolic links resolved, if it may be read.
  absl::StatusOr<std::filesystem::path> Resolve(const std::string& path) const;

  std::filesystem::path folder_;
  Folders granted_ = Folders::All();
  // All copies of the root share the outer pointer. Each open file holds a copy of the inner one,
  // whose use count therefore counts the open files.
  std::shared_ptr<std::shared_ptr<void>> shares_ =
      std::make_shared<std::shared_ptr<void>>(std::make_shared<char>());
};

}  // namespace tensoryard
