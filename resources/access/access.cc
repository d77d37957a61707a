#include "resources/access/access.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "base/text.h"
#include "resources/names.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

constexpr std::array<absl::string_view, 3> kRightNames = {"read", "write", "admin"};

}  // namespace

absl::Status Rights::Add(absl::string_view text) {
  const size_t colon = text.find(':');
  if (absl::StartsWithIgnoreCase(text, "files:")) {
    TY_ASSIGN_OR_RETURN(std::string folder, Folders::ParsePath(text.substr(colon + 1)));
    folders.push_back(std::move(folder));
    return absl::OkStatus();
  }
  const auto* name = std::ranges::find_if(kRightNames, [&](absl::string_view known) {
    return absl::EqualsIgnoreCase(known, text.substr(0, colon));
  });
  if (colon == absl::string_view::npos || name == kRightNames.end() ||
      !IsContainerPattern(text.substr(colon + 1))) {
    return Invalid(
        "expected read:, write: or admin: and then a container's name, or a prefix that ends in *; "
        "or files: and then a folder");
  }
  grants.push_back(
      {static_cast<Right>(name - kRightNames.begin()), std::string(text.substr(colon + 1))});
  return absl::OkStatus();
}

Access::Access(std::string name, std::string who, Rights rights)
    : name_(std::move(name)),
      who_(std::move(who)),
      grants_(std::move(rights.grants)),
      folders_(Allows(Right::kAdmin, "*") ? Folders::All() : Folders(std::move(rights.folders))) {}

const AccessPtr& Access::Unrestricted() {
  static const auto* const access =
      new AccessPtr(new Access("", "", {.grants = {{Right::kAdmin, "*"}}}));
  return *access;
}

bool Access::Allows(Right right, absl::string_view container) const {
  container = ContainerOrDefault(container);
  return std::ranges::any_of(grants_, [&](const Grant& grant) {
    return grant.right >= right && MatchesPattern(grant.pattern, container);
  });
}

absl::Status Access::Check(Right right, absl::string_view container) const {
  if (Allows(right, container)) return absl::OkStatus();
  container = ContainerOrDefault(container);
  return Error(absl::StatusCode::kPermissionDenied, "this needs the %s right on %s, which %s lacks",
               kRightNames.at(static_cast<size_t>(right)),
               container == "*" ? "all containers" : "container " + Quote(container), who_);
}

}  // namespace tensoryard
