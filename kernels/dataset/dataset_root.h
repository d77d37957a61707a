#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "resources/access/folders.h"

namespace tensoryard {

// The one folder under which pipelines may read. Thread-safe.
class DatasetRoot {
 public:
  struct File {
    std::unique_ptr<FILE, int (*)(FILE*)> stream{nullptr, std::fclose};
    std::string path;             // From the root, without links.
    std::shared_ptr<void> share;  // Of the descriptors that pipelines may have.
  };

  // With an empty `folder`, every file is refused.
  static absl::StatusOr<DatasetRoot> Create(const std::string& folder);

  // The same root, which refuses all files outside `folders`.
  DatasetRoot ConfinedTo(Folders folders) const;

  // Fails if it would refuse every file.
  absl::Status CheckIsSet() const;
  // A regular file. A relative `path` starts at the root, and none may lead out of it.
  absl::StatusOr<File> Open(const std::string& path) const;

 private:
  std::filesystem::path folder_;
  Folders granted_ = Folders::All();
  // Each open file has a copy of the inner pointer, which all copies of the root share.
  std::shared_ptr<std::shared_ptr<void>> shares_ =
      std::make_shared<std::shared_ptr<void>>(std::make_shared<char>());
};

}  // namespace tensoryard
