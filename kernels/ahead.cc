#include "kernels/ahead.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace tensoryard {
namespace {

// Bounds the work that is done in vain if an early op fails, and the memory that it holds.
constexpr int64_t kMaxWaveBytes = 64 << 20;
constexpr size_t kMaxWaveOps = 256;

// Null if the op's resource does not exist.
std::shared_ptr<Resource> ResourceOf(ResourceManager& manager, const OpCall& call) {
  const absl::StatusOr<EntryPtr> found =
      manager.FindEntry(std::get<Handle>(call.inputs.front()), call.def->inputs.front().kind);
  return found.ok() ? (*found)->resource : nullptr;
}

// The context of an op that runs ahead. The op has finished by the time its kernel returns.
class OpAhead final : public OpContext {
 public:
  OpAhead(ResourceManager& manager, const OpCall& call, const Allocator& allocator,
          Wave::Work& work)
      : manager_(manager), call_(call), allocator_(allocator), work_(work) {}

  absl::Status Run() {
    TY_RETURN_IF_ERROR(call_.def->kernel(*this));
    return status_;
  }

  const OpCall& call() const override { return call_; }
  ResourceManager& manager() const override { return manager_; }
  Origin origin() const override { return {}; }
  Allocator allocator() const override { return allocator_; }
  int64_t max_message_bytes() const override { return allocator_.max_reply_bytes; }
  ReplyRoom reply_room() const override { return {}; }
  const Outputs* earlier_result() const override { return nullptr; }
  void MustDeliver() override {}

  absl::StatusOr<EntryPtr> Resolve(absl::StatusOr<EntryPtr> found,
                                   absl::string_view /*input*/) const override {
    if (!found.ok() || (*found)->resource == work_.resource) return found;
    return absl::AbortedError("the resource has been replaced");
  }
  void Submit(Write write, Origin /*origin*/, Callback<absl::Status> done) override {
    done(work_.plan ? write.plan(*work_.plan) : absl::AbortedError("a write must wait its turn"));
  }
  void Finish(absl::StatusOr<Outputs> result) override {
    status_ = result.status();
    if (result.ok()) work_.outputs = *std::move(result);
  }

 private:
  uint64_t scope() const override { return 0; }
  void AddCost(int64_t /*bytes*/) override {}
  absl::Status RunLong(std::function<absl::Status()> work) override { return work(); }
  absl::Status LoadRows(const std::shared_ptr<Resource>& /*resource*/, const Tensor& /*keys*/,
                        std::function<absl::Status()> /*rest*/) override {
    return absl::AbortedError("it must wait for the disk in its turn, when that holds no thread");
  }

  ResourceManager& manager_;
  const OpCall& call_;
  const Allocator allocator_;
  Wave::Work& work_;
  absl::Status status_;
};

}  // namespace

Wave::Wave(ResourceManager& manager, absl::Span<const OpCall> calls, size_t first,
           absl::FunctionRef<bool(const OpCall&, Resource&)> accepts)
    : manager_(manager), calls_(calls), first_(first) {
  const auto is_ref = [](const OpCall::Input& input) {
    return std::holds_alternative<OutputRef>(input);
  };
  for (const OpCall& call : calls.subspan(first, kMaxWaveOps)) {
    if (call.def->cost_ahead == nullptr || std::ranges::any_of(call.inputs, is_ref)) return;
    std::shared_ptr<Resource> resource = ResourceOf(manager, call);
    if (resource == nullptr || std::ranges::count(work_, resource, &Work::resource) > 0 ||
        !accepts(call, *resource))
      return;
    const int64_t cost = call.def->cost_ahead(call, *resource);
    if (cost > kMaxWaveBytes - cost_bytes_) return;
    cost_bytes_ += cost;
    work_.push_back({std::move(resource)});
  }
}

void Wave::Run(absl::FunctionRef<Allocator(const OpCall&)> allocator_for, const WritePlan* plan) {
  std::atomic<bool> lacks_memory = false;
  ThreadPool::ForEach(size(), [&](size_t i) {
    const OpCall& call = calls_[first_ + i];
    Work& work = work_[i];
    work.version = work.resource->CurrentVersion().count;
    if (!work.resource->MayRunAhead() || !CurrentWork::CheckWanted().ok()) return;
    if (plan != nullptr) work.plan = plan->Fork();
    OpAhead context(manager_, call, allocator_for(call), work);
    if (absl::IsResourceExhausted(context.Run())) lacks_memory = true;
  });
  // One at a time the ops may fit, but not beside the work of the others.
  if (lacks_memory) std::ranges::generate(work_, [] { return Work(); });
}

std::optional<Wave::Work> Wave::Take(size_t index) {
  if (index < first_ || index >= end()) return std::nullopt;
  Work work = std::exchange(work_[index - first_], {});
  const bool holds = work.outputs && ResourceOf(manager_, calls_[index]) == work.resource &&
                     work.resource->CurrentVersion().count == work.version;
  return holds ? std::optional(std::move(work)) : std::nullopt;
}

}  // namespace tensoryard
