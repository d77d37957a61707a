#include "resources/resource.h"

#include <map>

#include "absl/random/random.h"
#include "base/text.h"
#include "resources/commit/deadlines.h"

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

Handle Resource::handle() const {
  Handle handle = first_handle_;
  const MutexLock lock(name_mu_);
  if (later_name_) handle.name = *later_name_;
  return handle;
}

void Resource::SetName(const std::string& name) {
  const MutexLock lock(name_mu_);
  later_name_ = name != first_handle_.name ? std::optional(name) : std::nullopt;
}

absl::StatusOr<std::shared_ptr<Resource>> Resource::Preview(const Tensor* /*keys*/,
                                                            WritePlan& plan) const {
  struct Copy {
    std::shared_ptr<Resource> resource;
    size_t effect_count = 0;  // How many of the pending effects it includes.
  };
  const Allocator allocator = plan.allocator().ForTemporaries();
  if (!plan.preview(*this).has_value()) {
    TY_RETURN_IF_ERROR(plan.Spend(DumpBytes()));
    TY_ASSIGN_OR_RETURN(const auto made, FromSpec(handle(), generation_, EncodeSpec(), allocator));
    for (const PageReader next_page = StartDump().next_page;;) {
      TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
      TY_ASSIGN_OR_RETURN(const std::optional<Encoded> page, next_page(kMaxInlineBytes, allocator));
      if (!page) break;
      TY_RETURN_IF_ERROR(made->ApplyEncoded(*page, allocator));
    }
    plan.preview(*this) = Copy{made};
  }
  auto& copy = std::any_cast<Copy&>(plan.preview(*this));
  for (const Effect* effect : plan.pending(*this).subspan(copy.effect_count)) {
    TY_RETURN_IF_ERROR(copy.resource->ApplyEncoded(EncodeEffect(*effect), allocator));
    ++copy.effect_count;
  }
  return copy.resource;
}

absl::Status Resource::ApplyEncoded(const Encoded& effect, const Allocator& allocator) {
  WritePlan plan(allocator);
  TY_RETURN_IF_ERROR(PlanEncoded(effect, plan));
  const WriterLock lock(mu_);
  for (const Change& change : plan.changes()) Apply(*change.effect);
  return absl::OkStatus();
}

void Resource::LetWait(Write& write, std::function<std::string(WritePlan&)> awaited,
                       std::function<void(const WritePlan&)> leave) const {
  write.awaited = awaited;
  write.give_up = [this, awaited = std::move(awaited), leave = std::move(leave)](
                      WritePlan& plan, absl::StatusCode cause) {
    leave(plan);
    return Named(WaitedInVain(plan.ticket(), cause, awaited(plan)));
  };
}

Resource::Dump Resource::StartDump() const {
  const ReaderLock lock(mu_);
  return {version(), ReadPages()};
}

TargetVersion Resource::CurrentVersion() const {
  const ReaderLock lock(mu_);
  return version();
}

}  // namespace tensoryard
