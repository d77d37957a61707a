#include "server/cluster/following.h"

#include "absl/cleanup/cleanup.h"
#include "server/cluster/flow.h"
#include "storage/file.h"
#include "tensor/log.h"
#include "tensor/small_file.h"
#include "tensor/text.h"

namespace tensoryard::cluster {

Following::Following(const Parts& parts)
    : parts_(parts),
      marker_(parts.store.path() + "/PARTIAL"),
      is_marked_(ReadSmallFile(marker_).ok()),
      is_whole_(!is_marked_) {}

absl::Status Following::SetMarked(bool is_marked) {
  if (is_marked == is_marked_) return absl::OkStatus();
  // Only a rename is made durable, so the file changes its name rather than goes.
  TY_RETURN_IF_ERROR(is_marked ? storage::ReplaceFile(marker_, "")
                               : storage::RenameDurably(marker_, marker_ + ".old"));
  std::remove((marker_ + ".old").c_str());
  is_marked_ = is_marked;
  return absl::OkStatus();
}

void Following::Forget() {
  // One that is promoted by hand may be whole only in memory.
  const bool is_stored = !is_marked_ || parts_.store.Checkpoint().ok();
  if (is_stored) SetMarked(false).IgnoreError();
  replica_.reset();
}

void Following::Start() {
  if (!thread_.joinable()) thread_ = std::jthread(std::bind_front(&Following::Run, this));
}

void Following::Stop() {
  thread_.request_stop();
  parts_.directory.Wake();
  thread_ = {};
}

void Following::Run(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kShortestPause(20);
  constexpr std::chrono::milliseconds kLongestPause(2000);
  std::chrono::milliseconds pause = kShortestPause;
  for (absl::Status last; !stop.stop_requested();) {
    const ViewPtr view = parts_.directory.view();
    const state::Member* primary = view->PrimaryOf(parts_.shard());
    if (primary == nullptr || primary->id() == parts_.directory.self().id()) {
      parts_.directory.AwaitChange(view, pause = kShortestPause);
      continue;
    }
    const Instant began = Now();
    const absl::Status status = Follow(*view, *primary, stop);
    const bool is_outage = absl::IsUnavailable(status);
    pause = is_outage && Now() - began > kLongestPause ? kShortestPause
                                                       : std::min(2 * pause, kLongestPause);
    // A new primary refuses for a moment.
    if ((!is_outage || pause == kLongestPause) && std::exchange(last, status) != status &&
        !stop.stop_requested()) {
      LogWarning("cannot follow the primary at %s, and keeps trying: %s",
                 Printable(primary->address()), status.message());
    }
    parts_.directory.AwaitChange(view, is_outage ? pause : kLongestPause);
  }
}

absl::Status Following::Follow(const View& view, const state::Member& primary,
                               const std::stop_token& stop) {
  EffectStream& stream = *parts_.store.stream();
  const absl::Cleanup drop_partial_copy = [this] {
    if (replica_ == nullptr) return;
    is_whole_ = replica_->is_whole();
    if (!is_whole_) replica_.reset();
  };
  TY_ASSIGN_OR_RETURN(
      auto link, parts_.peers.OpenStream(primary, "Follow", 2 * parts_.settings().lease(), [&] {
        return stop.stop_requested() ? absl::CancelledError() : absl::OkStatus();
      }));
  FlowReceiver receiver(std::move(link));
  peer::Hello hello;
  hello.set_id(parts_.directory.self().id());
  hello.set_run(parts_.directory.self().run());
  hello.set_address(parts_.directory.self().address());
  hello.set_term(view.TermOf(parts_.shard()));
  hello.set_revision(view.revision);
  if (replica_ != nullptr) {
    hello.set_history(stream.position().history);
    hello.set_sequence(stream.position().sequence);
  }
  TY_RETURN_IF_ERROR(receiver.Greet(hello));

  while (true) {
    TY_ASSIGN_OR_RETURN(const FlowReceiver::Delivery delivery, receiver.Receive());
    if (delivery.snapshot_after) {
      LogInfo("drops what it holds, and copies the primary at %s", Printable(primary.address()));
      TY_RETURN_IF_ERROR(SetMarked(true));
      is_whole_ = false;
      replica_.reset();
      TY_ASSIGN_OR_RETURN(replica_, Replica::Begin(parts_.store, *delivery.snapshot_after));
      TY_ASSIGN_OR_RETURN(const uint64_t whole_at,
                          receiver.ReadSnapshot(std::bind_front(&Replica::Load, replica_.get())));
      TY_RETURN_IF_ERROR(replica_->ExpectWholeAt(whole_at));
    }
    if (replica_ == nullptr) return absl::InternalError("it sent no snapshot");
    TY_RETURN_IF_ERROR(replica_->Apply(delivery.items));
    is_whole_ = replica_->is_whole();
    TY_RETURN_IF_ERROR(SetMarked(!replica_->IsStored()));
    TY_RETURN_IF_ERROR(receiver.Answer(stream.position().sequence, !is_marked_));
  }
}

}  // namespace tensoryard::cluster
