#include "resources/resource.h"

#include <map>

#include "absl/random/random.h"
#include "base/text.h"

namespace tensoryard {
namespace {

std::map<std::string, Resource::Maker, std::less<>>& Makers() {
  static auto* makers = new std::map<std::string, Resource::Maker, std::less<>>();
  return *makers;
}

}  // namespace

uint64_t NewId() {
  thread_local absl::BitGen random;
  return absl::Uniform<uint64_t>(random, 1, INT64_MAX);
}

bool Resource::RegisterKind(absl::string_view kind, Maker make) {
  return Makers().emplace(kind, make).second;
}

absl::StatusOr<std::shared_ptr<Resource>> Resource::FromSpec(const Handle& handle,
                                                             uint64_t generation,
                                                             const Encoded& spec,
                                                             const Allocator& allocator) {
  const auto maker = Makers().find(handle.kind);
  if (maker == Makers().end()) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "this daemon has no resources of the kind %s; use a newer tensoryard-server",
                 Quote(handle.kind));
  }
  TY_ASSIGN_OR_RETURN(std::shared_ptr<Resource> resource,
                      Annotate(maker->second(handle, spec, allocator), handle.ToString()));
  resource->generation_ = generation;
  return resource;
}

Resource::Snapshot Resource::StartSnapshot() const {
  const ReaderLock lock(mu_);
  return {version(), ReadPages()};
}

TargetVersion Resource::CurrentVersion() const {
  const ReaderLock lock(mu_);
  return version();
}

}  // namespace tensoryard
