// Who may do what to which containers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "resources/access/folders.h"

namespace tensoryard {

// Each right includes the ones before it.
enum class Right { kRead, kWrite, kAdmin };

struct Grant {
  Right right = Right::kRead;
  std::string pattern;  // The containers that it covers, in the syntax of MatchesPattern.
};

// Everything that one caller is granted.
struct Rights {
  // Adds a grant of the form RIGHT:PATTERN, such as "write:ads*", or files:FOLDER. An error does
  // not quote `text`, which may be a misplaced secret.
  absl::Status Add(absl::string_view text);

  std::vector<Grant> grants;
  std::vector<std::string> folders;  // In the form of Folders::paths.
};

// The rights of one caller, against which its requests are checked. Immutable, and so thread-safe.
class Access {
 public:
  // All rights, for a daemon without tokens.
  static const std::shared_ptr<const Access>& Unrestricted();

  // `name` keeps this caller's request ids apart from other callers'. `who` is how error messages
  // refer to the caller.
  Access(std::string name, std::string who, Rights rights);

  const std::string& name() const { return name_; }

  const std::string& who() const { return who_; }
  const std::vector<Grant>& grants() const { return grants_; }
  // The folders that the caller's datasets may read. With admin:* that is all of them.
  const Folders& folders() const { return folders_; }

  // An empty `container` means the default container, and "*" means all containers at once.
  bool Allows(Right right, absl::string_view container) const;
  // PERMISSION_DENIED unless Allows is true. The error does not reveal whether the container
  // exists.
  absl::Status Check(Right right, absl::string_view container) const;

 private:
  const std::string name_;
  const std::string who_;
  const std::vector<Grant> grants_;
  const Folders folders_;
};
using AccessPtr = std::shared_ptr<const Access>;

}  // namespace tensoryard
