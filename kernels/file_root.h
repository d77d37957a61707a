// Confines the files that clients name to --dataset-root or --checkpoint-root.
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

// A folder outside which no file can be reached. A relative path starts at the root. Every method
// fails if its path leads outside the root or the granted folders. Thread-safe.
class FileRoot {
 public:
  enum class Use { kDatasets, kCheckpoints };

  class NewFile;

  // With an empty `folder`, every file is refused.
  static absl::StatusOr<FileRoot> Create(const std::string& folder, Use use = Use::kDatasets);

  // Returns a copy of this root that also refuses all files outside `folders`.
  FileRoot ConfinedTo(Folders folders) const;

  // Fails if Open would refuse every file, because no root is set or no folder is granted.
  absl::Status CheckIsSet() const;
  // Opens a regular file. Fails if this root's files already hold half of the daemon's descriptors.
  // The file's path() is relative to the root, with symbolic links resolved.
  absl::StatusOr<std::shared_ptr<InputFile>> Open(const std::string& path) const;
  // FindFiles, for a pattern that starts in a folder that Open allows.
  absl::StatusOr<std::vector<std::string>> Find(const std::string& pattern,
                                                const ExtensionGroups& extensions) const;
  // Returns `path` relative to the root, with symbolic links resolved.
  absl::StatusOr<std::filesystem::path> Resolve(const std::string& path) const;

  // StartFile and Rename create missing folders. New files and folders get the root's permissions,
  // so that whoever may use the root may use them.
  absl::StatusOr<std::unique_ptr<NewFile>> StartFile(const std::string& path) const;
  absl::Status Rename(const std::string& from, const std::string& to) const;
  // Removes a file or an empty folder, if that is possible.
  void TryToRemove(const std::string& path) const;

 private:
  struct Place;

  // Opens the folder that `path` is in.
  absl::StatusOr<std::unique_ptr<Place>> Locate(const std::string& path,
                                                bool creates_folders) const;
  const char* flag() const {
    return use_ == Use::kDatasets ? "--dataset-root" : "--checkpoint-root";
  }

  std::filesystem::path folder_;
  Use use_ = Use::kDatasets;
  mode_t mode_ = 0;
  Folders granted_ = Folders::All();
  // All copies of the root share the outer pointer. Each open file holds a copy of the inner one,
  // whose use count therefore counts the open files.
  std::shared_ptr<std::shared_ptr<void>> shares_ =
      std::make_shared<std::shared_ptr<void>>(std::make_shared<char>());
};

// A file that is written under a temporary name, and is deleted unless Publish succeeds. Not
// thread-safe.
class FileRoot::NewFile {
 public:
  NewFile(std::unique_ptr<Place> place, std::string temporary_name, InputFile::Stream stream);
  ~NewFile();

  absl::Status Append(absl::string_view bytes);
  // Syncs the file, and gives it its name in place of any other file.
  absl::Status Publish();

 private:
  const std::unique_ptr<Place> place_;
  const std::string temporary_name_;
  const InputFile::Stream stream_;
};

}  // namespace tensoryard
