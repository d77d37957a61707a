// Who may do what to which containers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "resources/access/folders.h"

namespace tensoryard {

// Each includes those before it.
enum class Right { kRead, kWrite, kAdmin };

struct Grant {
  Right right = Right::kRead;
  std::string pattern;  // As MatchesPattern takes it.
};

// All that one caller is granted.
struct Rights {
  // From RIGHT:PATTERN, such as "write:ads*", or files:FOLDER. An error does not repeat `text`,
  // which may be a misplaced secret.
  absl::Status Add(absl::string_view text);

  std::vector<Grant> grants;
  std::vector<std::string> folders;  // As Folders takes them.
};

// The rights of one caller. Immutable.
class Access {
 public:
  // For a daemon without tokens.
  static const std::shared_ptr<const Access>& Unrestricted();

  // `name` sets the caller's request ids apart from others'. Refusals call it `who`.
  Access(std::string name, std::string who, Rights rights);

  const std::string& name() const { return name_; }

  const std::string& who() const { return who_; }
  const std::vector<Grant>& grants() const { return grants_; }
  // What its datasets may read. With admin:* that is every file.
  const Folders& folders() const { return folders_; }

  // An empty `container` is the default one, and "*" stands for all at once.
  bool Allows(Right right, absl::string_view container) const;
  // PERMISSION_DENIED, whether or not the container exists.
  absl::Status Check(Right right, absl::string_view container) const;

 private:
  const std::string name_;
  const std::string who_;
  const std::vector<Grant> grants_;
  const Folders folders_;
};
using AccessPtr = std::shared_ptr<const Access>;

}  // namespace tensoryard
