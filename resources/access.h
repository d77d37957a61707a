// Who may do what to which containers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace tensoryard {

// Each includes those before it.
enum class Right { kRead, kWrite, kAdmin };

struct Grant {
  Right right = Right::kRead;
  std::string pattern;  // As MatchesPattern takes it.
};

// From RIGHT:PATTERN, such as "write:ads/*". An error does not repeat `text`, which may be a
// misplaced secret.
absl::StatusOr<Grant> ParseGrant(absl::string_view text);

// The rights of one caller. Immutable.
class Access {
 public:
  // For a daemon without tokens.
  static const std::shared_ptr<const Access>& Unrestricted();

  // `name` sets the caller's request ids apart from others'. Refusals call it `who`.
  Access(std::string name, std::string who, std::vector<Grant> grants)
      : name_(std::move(name)), who_(std::move(who)), grants_(std::move(grants)) {}

  const std::string& name() const { return name_; }

  const std::string& who() const { return who_; }
  const std::vector<Grant>& grants() const { return grants_; }

  // An empty `container` is the default one, and "*" stands for all at once.
  bool Allows(Right right, absl::string_view container) const;
  // PERMISSION_DENIED, whether or not the container exists.
  absl::Status Check(Right right, absl::string_view container) const;

 private:
  const std::string name_;
  const std::string who_;
  const std::vector<Grant> grants_;
};
using AccessPtr = std::shared_ptr<const Access>;

}  // namespace tensoryard
