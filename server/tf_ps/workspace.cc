#include "server/tf_ps/workspace.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/tf_ps/values.h"

namespace tensoryard::tf_ps {
namespace {

constexpr absl::string_view kAnonymousPrefix = "anonymous ";
constexpr int64_t kWorkspaceBytes = 4096;

bool IsCounter(absl::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

// Whether `name` ends as that of a table from a text file does: in a field's number and two dtypes.
bool EndsInColumns(absl::string_view name) {
  const std::vector<absl::string_view> parts =
      absl::StrSplit(name.substr(name.size() - std::min<size_t>(name.size(), 64)), '_');
  return parts.size() > 3 && IsCounter(parts.end()[-3]) && DTypeFromName(parts.end()[-2]).ok() &&
         DTypeFromName(parts.back()).ok();
}

// Whether TensorFlow generated `name` for this op. Unrelated programs can generate equal names, so
// such a resource must not be shared.
bool IsGenerated(absl::string_view name, absl::string_view op) {
  constexpr size_t kUuidLength = 36;
  // Loading a SavedModel adds _load_N or _load_N_N to every name.
  if (const size_t load = name.rfind("_load_"); load != name.npos) {
    const std::pair<absl::string_view, absl::string_view> counters =
        absl::StrSplit(name.substr(load + 6), absl::MaxSplits('_', 1));
    if (IsCounter(counters.first) && (counters.second.empty() || IsCounter(counters.second)))
      return true;
  }
  if (absl::StrContains(op, "HashTable")) {
    // The rest is a UUID, or a file name and column indices: -2 means the whole line, and -1 the
    // line's number.
    if (absl::ConsumePrefix(&name, "hash_table_")) {
      return (name.size() == kUuidLength && std::ranges::count(name, '-') == 4) ||
             absl::StrContains(name, "_-1") || absl::StrContains(name, "_-2") ||
             EndsInColumns(name);
    }
    return IsCounter(absl::StripPrefix(name, "table_"));
  }
  const bool is_map = absl::StrContains(op, "Map");
  return (is_map || absl::StartsWith(op, "Stage") || op == "Unstage") &&
         absl::ConsumePrefix(&name, is_map ? "MapStagingArea" : "StagingArea") &&
         (name.empty() || (absl::ConsumePrefix(&name, "_") && IsCounter(name)));
}

absl::Status Closed() { return absl::AbortedError("the context or session has been closed"); }

}  // namespace

Workspace::Workspace(const Host& host, std::string device, std::chrono::seconds max_idle)
    : host_(host), device_(std::move(device)), max_idle_(max_idle) {
  memory_.Resize(kWorkspaceBytes);
}

void Workspace::Prepare(OpCall& call, absl::string_view function) {
  if (call.FindAttr<int64_t>("drawn") != nullptr) return ContinueSequence(call, function);
  const auto* const name = call.FindAttr<std::string>("shared_name");
  if (name == nullptr) return;
  if (*name == kAnonymous) {
    call.SetAttr("shared_name", absl::StrCat(kAnonymousPrefix, absl::Hex(NewId()))).IgnoreError();
    call.is_private = true;
  } else {
    call.is_private =
        call.attr<std::string>("container").empty() && IsGenerated(*name, call.def->name);
  }
}

void Workspace::ContinueSequence(OpCall& call, absl::string_view function) {
  // Under a global seed, each eager op has its own seeds, so the map would grow without bound. At
  // this size, all sequences start over.
  constexpr size_t kMaxSequences = 100'000;
  constexpr int64_t kSequenceBytes = 40;
  const Tensor& shape = std::get<Tensor>(call.inputs.front());
  uint64_t count = 1;
  const auto multiply = [&](auto sizes) {
    for (const auto size : sizes.subspan(0, kMaxRank)) count *= size;
  };
  if (shape.dtype() == DType::kInt32) multiply(shape.values<int32_t>());
  if (shape.dtype() == DType::kInt64) multiply(shape.values<int64_t>());

  std::string op = absl::StrCat(function, " ", call.node_name);
  for (const auto& attr : call.attrs) absl::StrAppend(&op, " ", AttrString(*attr));
  const MutexLock lock(mu_);
  if (drawn_.size() >= kMaxSequences) drawn_.clear();
  uint64_t& drawn = drawn_[std::hash<std::string>()(op)];
  call.SetAttr("drawn", static_cast<int64_t>(std::exchange(drawn, drawn + count))).IgnoreError();
  memory_.Resize(kWorkspaceBytes + kSequenceBytes * std::ssize(drawn_));
}

HandlePtr Workspace::Hold(Handle handle) const {
  if (handle.scope == 0 || !absl::StartsWith(handle.name, kAnonymousPrefix))
    return std::make_shared<const Handle>(std::move(handle));
  return {new Handle(std::move(handle)), [&manager = host_.manager](const Handle* last) {
            manager.Delete(*last, {.share_of_spare = 1}, [](const absl::StatusOr<int64_t>&) {});
            delete last;
          }};
}

absl::StatusOr<GraphValue> Workspace::Decode(const graph::Tensor& proto) const {
  return tf_ps::Decode(proto, device_, scope_, host_.allocator());
}

absl::Status Workspace::Enter(const std::shared_ptr<GraphRuntime>& step) {
  const MutexLock lock(mu_);
  if (is_closed_) return Closed();
  steps_.emplace(step.get(), step);
  return absl::OkStatus();
}

void Workspace::Leave(const GraphRuntime& step) {
  NoteUse();
  {
    const MutexLock lock(mu_);
    steps_.erase(&step);
    if (!is_closed_) return;
  }
  host_.rendezvous->DropValuesOf(scope_);
}

bool Workspace::HasExpired() const {
  const MutexLock lock(mu_);
  return steps_.empty() && Now() - last_use_.load() > max_idle_;
}

void Workspace::Close() {
  decltype(steps_) steps;
  {
    const MutexLock lock(mu_);
    is_closed_ = true;
    steps.swap(steps_);
  }
  for (const auto& [address, weak] : steps) {
    if (const auto step = weak.lock()) step->Abort(Closed());
  }
  host_.rendezvous->DropValuesOf(scope_);
  host_.manager.CloseScope(scope_);
}

}  // namespace tensoryard::tf_ps
