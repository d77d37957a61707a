#include "resources/model/model.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

int64_t BytesOf(const TensorList& chunks) {
  int64_t bytes = 0;
  for (const Tensor& chunk : chunks) bytes += chunk.size();
  return bytes;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Model>> Model::Create(const Handle& handle, int64_t keep,
                                                     const Allocator& allocator) {
  if (keep < 1 || keep > kMaxKeep)
    return Invalid("keep must be from 1 to %d, got %d", kMaxKeep, keep);
  return std::shared_ptr<Model>(new Model(handle, keep, allocator.budget));
}

VersionPtr Model::State::Apply(const Event& event, int64_t keep) {
  for (const int64_t upload : event.dropped) uploads.erase(upload);
  for (const Tensor& chunk : event.chunks) uploads[event.upload].Append(chunk);
  if (event.published.number == 0) return nullptr;
  auto version = std::make_shared<ModelVersion>(event.published);
  if (auto upload = uploads.extract(event.upload)) version->data = std::move(upload.mapped());
  versions.push_back(std::move(version));
  if (std::ssize(versions) <= keep) return nullptr;
  VersionPtr oldest = std::move(versions.front());
  versions.pop_front();
  return oldest;
}

int64_t Model::State::SizeOf(int64_t upload) const {
  const auto found = uploads.find(upload);
  return found != uploads.end() ? found->second.size() : 0;
}

const Model::State& Model::Planned(WritePlan& plan) const {
  struct Copy {
    State state;
    size_t effect_count = 0;
  };
  if (plan.pending(*this).empty()) return state_;
  std::any& scratch = plan.scratch(*this);
  if (!scratch.has_value()) scratch = Copy{state_};
  auto& [state, effect_count] = std::any_cast<Copy&>(scratch);
  for (const Effect* effect : plan.pending(*this).subspan(effect_count)) {
    state.Apply(static_cast<const Event&>(*effect), keep_);
    ++effect_count;
  }
  return state;
}

void Model::Apply(Effect& effect) {
  auto& event = static_cast<Event&>(effect);
  event.displaced = state_.Apply(event, keep_);
  for (const int64_t upload : event.dropped) upload_ends_.Erase(upload);
  upload_ends_.Erase(event.upload);
  if (state_.uploads.contains(event.upload)) upload_ends_.Set(event.upload, Now() + kUploadLife);
  int64_t overhead = 0;
  for (const VersionPtr& version : state_.versions) overhead += version->data.overhead();
  for (const auto& [upload, data] : state_.uploads) overhead += data.overhead();
  overhead_.Resize(overhead);
}

absl::Status Model::Add(std::unique_ptr<Event> event, WritePlan& plan) {
  event->only_removes = event->upload == 0;
  if (event->only_removes && event->dropped.empty()) return absl::OkStatus();
  TY_ASSIGN_OR_RETURN(event->room, Named(plan.allocator().Reserve(ByteChunks::kChunkOverhead *
                                                                  std::ssize(event->chunks))));
  plan.Add(shared_from_this(), std::move(event));
  return absl::OkStatus();
}

absl::StatusOr<TensorList> Model::ChunksOf(const TensorList& values) const {
  TensorList chunks;
  for (const Tensor& value : values) {
    if (value.dtype() == DType::kString)
      return Reject("its tensors must hold numbers, got %s", value.spec());
    if (value.size() == 0) continue;
    TY_ASSIGN_OR_RETURN(chunks.emplace_back(), value.Pack());
  }
  return chunks;
}

absl::Status Model::CheckUpload(const State& state, int64_t upload, int64_t bytes) const {
  if (upload == 0) return Reject("an upload's id must not be 0");
  if (state.SizeOf(upload) == bytes) return absl::OkStatus();
  if (state.uploads.contains(upload))
    return Reject("upload %d has %d bytes, where %d were expected", upload, state.SizeOf(upload),
                  bytes);
  return Fail(absl::StatusCode::kAborted,
              "upload %d is gone: it was idle for too long, or the model was restored", upload);
}

absl::StatusOr<Write> Model::Upload(int64_t upload, int64_t start, const TensorList& values) {
  TY_ASSIGN_OR_RETURN(const TensorList chunks, ChunksOf(values));
  return MakeWrite(BytesOf(chunks), [this, upload, start, chunks](WritePlan& plan) {
    const State& state = Planned(plan);
    TY_RETURN_IF_ERROR(CheckUpload(state, upload, start));
    auto event = std::make_unique<Event>();
    if (start == 0)
      event->dropped = upload_ends_.Due(Now() + kUploadLife - kAbandoned, kMaxUploads);
    if (start == 0 && event->dropped.empty() && state.uploads.size() >= kMaxUploads)
      return Fail(absl::StatusCode::kResourceExhausted,
                  "%d uploads are under way, which is the limit", kMaxUploads);
    event->upload = upload;
    event->chunks = chunks;
    return Add(std::move(event), plan);
  });
}

absl::StatusOr<Write> Model::Publish(ModelLayout layout, int64_t upload, const TensorList& values,
                                     OnVersion on_published) {
  TY_ASSIGN_OR_RETURN(const int64_t bytes, Named(layout.Check()));
  TY_ASSIGN_OR_RETURN(const TensorList chunks, ChunksOf(values));
  const int64_t given = BytesOf(chunks);
  if (upload == 0 ? given != bytes : given > bytes)
    return Reject("its tensors take %d bytes, got %d", bytes, given);
  return MakeWrite(given, [=, this, layout = std::move(layout),
                           on_published = std::move(on_published)](WritePlan& plan) {
    auto event = std::make_unique<Event>();
    const auto stamp = static_cast<int64_t>(NewId());
    event->upload = upload != 0 ? upload : stamp;
    TY_RETURN_IF_ERROR(CheckUpload(Planned(plan), event->upload, bytes - given));
    event->chunks = chunks;
    event->published = {Planned(plan).latest() + 1, stamp, layout};
    on_published(event->published, plan);
    return Add(std::move(event), plan);
  });
}

Write Model::DropUpload(int64_t upload) {
  return MakeWrite(0, [this, upload](WritePlan& plan) {
    auto event = std::make_unique<Event>();
    if (Planned(plan).uploads.contains(upload)) event->dropped = {upload};
    return Add(std::move(event), plan);
  });
}

std::optional<Write> Model::VoidLeases() {
  return MakeWrite(0, [this](WritePlan& plan) {
    auto event = std::make_unique<Event>();
    for (const auto& [upload, data] : Planned(plan).uploads) event->dropped.push_back(upload);
    return Add(std::move(event), plan);
  });
}

Instant Model::UpkeepDue() const { return std::min(upload_ends_.First(), holds_.NextExpiry()); }

absl::Status Model::PlanUpkeep(WritePlan& plan) {
  holds_.Expire();
  for (const auto& [upload, data] : state_.uploads) {
    if (upload_ends_.Of(upload) == kNever) upload_ends_.Set(upload, Now() + kUploadLife);
  }
  auto event = std::make_unique<Event>();
  event->dropped = upload_ends_.Due(Now(), kMaxUploads);
  return Add(std::move(event), plan);
}

Model::Page Model::PageOf(const VersionPtr& version, int64_t reader, int64_t start,
                          int64_t max_bytes) {
  Page page = {version, version->data.Read(start, max_bytes)};
  page.is_last = start + BytesOf(page.data) == version->data.size();
  if (page.is_last) {
    holds_.Release(version->stamp, reader);
  } else {
    holds_.Hold(version, reader);
    RequestUpkeep(shared_from_this(), holds_.NextExpiry());
  }
  return page;
}

absl::StatusOr<Model::Page> Model::Get(std::optional<int64_t> number, int64_t reader,
                                       int64_t max_bytes) {
  VersionPtr version;
  {
    const ReaderLock lock(mu_);
    if (state_.versions.empty())
      return Fail(absl::StatusCode::kNotFound, "no version has been published yet");
    const int64_t oldest = state_.versions.front()->number;
    const int64_t wanted = number.value_or(state_.latest());
    if (wanted < oldest || wanted > state_.latest())
      return Fail(absl::StatusCode::kNotFound, "it has the versions %d to %d, but not %d", oldest,
                  state_.latest(), wanted);
    version = state_.versions[wanted - oldest];
  }
  return PageOf(version, reader, 0, max_bytes);
}

absl::StatusOr<Model::Page> Model::Read(int64_t stamp, int64_t reader, int64_t start,
                                        int64_t max_bytes) {
  VersionPtr version = holds_.Find(stamp);
  if (version == nullptr) {
    const ReaderLock lock(mu_);
    const auto found = std::ranges::find(state_.versions, stamp, &ModelVersion::stamp);
    if (found != state_.versions.end()) version = *found;
  }
  if (version == nullptr)
    return Fail(
        absl::StatusCode::kAborted,
        "the version that was being read is gone, as after a restart, a restore or a long pause");
  if (start < 0 || start > version->data.size())
    return Reject("start must be from 0 to %d, got %d", version->data.size(), start);
  return PageOf(version, reader, start, max_bytes);
}

Write Model::Wait(int64_t newer_than, std::optional<int64_t> stamp, OnVersion on_found) {
  const auto leave = [this](const WritePlan& plan) {
    waiters_.Remove(plan.ticket());
    waiter_count_ = waiters_.size();
  };
  Write write = MakeWrite(0, [=, this, on_found = std::move(on_found)](WritePlan& plan) {
    leave(plan);
    const State& state = Planned(plan);
    if (state.latest() > 0 &&
        (state.latest() > newer_than || (stamp && state.versions.back()->stamp != *stamp))) {
      on_found(*state.versions.back(), plan);
      return absl::OkStatus();
    }
    if (plan.is_transaction() && !plan.pending(*this).empty()) return plan.ParkUntilChange(kNever);
    const int64_t passed =
        stamp ? state.latest() : std::clamp<int64_t>(newer_than, 0, INT64_MAX - 1);
    waiters_.Add(plan.ticket(), passed + 1);
    waiter_count_ = waiters_.size();
    return plan.Park();
  });
  const auto awaited = [this, newer_than](WritePlan& plan) {
    const int64_t latest = Planned(plan).latest();
    return absl::StrCat("a version above ", newer_than, "; ",
                        latest > 0 ? absl::StrCat("the latest is ", latest) : "it has none");
  };
  LetWait(write, awaited, leave);
  return write;
}

std::optional<Ticket> Model::NextToWake(WritePlan& plan) {
  return waiters_.size() == 0 ? std::nullopt : waiters_.Pop(Planned(plan).latest());
}

ResourceInfo Model::Describe() const {
  const ReaderLock lock(mu_);
  const VersionPtr latest = state_.versions.empty() ? nullptr : state_.versions.back();
  ResourceInfo info = {.spec = {{"keep", keep_}},
                       .size = std::ssize(state_.versions),
                       .state = {{"version", state_.latest()},
                                 {"tensors", latest != nullptr ? latest->layout.names.size() : 0},
                                 {"version_bytes", latest != nullptr ? latest->data.size() : 0},
                                 {"uploads", std::ssize(state_.uploads)},
                                 {"waiting", waiter_count_.load()}}};
  for (const VersionPtr& version : state_.versions) info.bytes += version->held_bytes();
  for (const auto& [upload, data] : state_.uploads) info.bytes += data.size();
  return info;
}

absl::Status Model::CheckReplacement(const Resource& draft) const {
  return Named(CheckSameSpec(Describe().spec, draft.Describe().spec));
}

}  // namespace tensoryard
