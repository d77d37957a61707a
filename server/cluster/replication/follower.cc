#include "server/cluster/replication/follower.h"

#include "absl/cleanup/cleanup.h"
#include "base/log.h"
#include "base/small_file.h"
#include "base/text.h"
#include "resources/replication/copy.h"
#include "server/cluster/membership/succession.h"
#include "server/cluster/replication/floor_keeper.h"
#include "storage/file.h"

namespace tensoryard::cluster {

Follower::Follower(const Context& context)
    : context_(context),
      marker_(context.store.path() + "/PARTIAL"),
      is_marked_(ReadSmallFile(marker_).ok()),
      is_whole_(!is_marked_) {}

absl::Status Follower::SetMarked(bool is_marked) {
  if (is_marked == is_marked_) return absl::OkStatus();
  // Only a rename is made durable here, so rename the file before removing it.
  TY_RETURN_IF_ERROR(is_marked ? storage::ReplaceFile(marker_, "")
                               : storage::RenameDurably(marker_, marker_ + ".old"));
  std::remove((marker_ + ".old").c_str());
  is_marked_ = is_marked;
  return absl::OkStatus();
}

void Follower::Reset() {
  // A daemon that an operator promotes may have a whole copy only in memory, so store it first.
  const bool is_stored = !is_marked_ || context_.store.Checkpoint().ok();
  if (is_stored) SetMarked(false).IgnoreError();
  replica_.reset();
  holds_more_ = false;
  unfinished_copies_ = 0;
  SetProblem(absl::OkStatus());
}

absl::Status Follower::problem() const {
  const MutexLock lock(mu_);
  return problem_;
}

void Follower::SetProblem(const absl::Status& problem) {
  const MutexLock lock(mu_);
  if (!problem.ok() && problem.code() != problem_.code()) LogError("%s", problem.message());
  problem_ = problem;
}

void Follower::Start() {
  if (!thread_.joinable()) thread_ = std::jthread(std::bind_front(&Follower::Run, this));
}

void Follower::Stop() {
  thread_.request_stop();
  context_.directory.Wake();
  thread_ = {};
}

void Follower::Run(const std::stop_token& stop) {
  using std::chrono::milliseconds;
  constexpr milliseconds kShortestPause(20);
  constexpr milliseconds kLongestPause(2000);
  milliseconds pause = kShortestPause;
  for (absl::Status last; !stop.stop_requested();) {
    const ViewPtr view = context_.directory.view();
    const state::Member* primary = view->PrimaryOf(context_.shard());
    // The primary would end the call of a daemon that has yet to join, in the middle of its copy.
    const bool has_joined = view->MemberWith(context_.directory.session()) != nullptr;
    if (!has_joined || primary == nullptr || primary->id() == context_.directory.self().id() ||
        !CheckMayFollow(*view, *primary).ok()) {
      context_.directory.AwaitChange(view, pause = kShortestPause);
      continue;
    }
    const Instant began = Now();
    const absl::Status status = Follow(*view, *primary, stop);
    if (stop.stop_requested()) return;
    NoteEnd(status);
    const bool is_outage = absl::IsUnavailable(status);
    pause = is_outage && Now() - began > kLongestPause ? kShortestPause
                                                       : std::min(2 * pause, kLongestPause);
    // Warn only after repeated failures, since a new primary refuses calls for a moment.
    if (is_outage && pause == kLongestPause && std::exchange(last, status) != status) {
      LogWarning("cannot follow the primary at %s, and keeps trying: %s",
                 Printable(primary->address()), status.message());
    }
    if (is_outage) {
      context_.directory.AwaitChange(view, pause);
      continue;
    }
    // Each copy costs the primary a scan. So after a failed copy, pause for as long as it took.
    const Instant end = Now() + std::max<Instant::duration>(
                                    kLongestPause, is_whole_ ? milliseconds(0) : Now() - began);
    while (Now() < end && !stop.stop_requested())
      context_.directory.AwaitChange(context_.directory.view(), 10 * kShortestPause);
  }
}

absl::Status Follower::CheckMayFollow(const View& view, const state::Member& primary) {
  const state::Member& self = context_.directory.self();
  const bool may_drop = !is_whole_ || context_.manager.catalog().entry_count() == 0 ||
                        MayDrop(view.shards.at(context_.shard()), self.id(),
                                ToPosition(context_.store.stream()->acknowledged()), contents_);
  if (holds_more_.exchange(!may_drop) && may_drop) SetProblem(absl::OkStatus());
  if (may_drop) return absl::OkStatus();
  const absl::Status refusal = Error(
      absl::StatusCode::kAborted,
      "it %s writes that the primary lacks, so it keeps them and does not follow. To go on with "
      "its copy, run `cluster promote %s`; to give that up, `cluster promote %s`. Both first show "
      "what would be lost",
      context_.store.stream()->position().term == 0 ? "may hold" : "holds",
      Printable(self.address()), Printable(primary.address()));
  SetProblem(refusal);
  return refusal;
}

void Follower::NoteEnd(const absl::Status& outcome) {
  // A failover or a restart can interrupt one or two copies, so only a third is a problem.
  constexpr int kCopiesInVain = 3;
  if (!absl::IsUnavailable(outcome)) {
    SetProblem(Annotate(outcome, "it cannot catch up, and keeps trying"));
  } else if (unfinished_copies_ >= kCopiesInVain) {
    SetProblem(Error(absl::StatusCode::kUnavailable,
                     "its copy keeps starting over (%s); if the primary's log says that it fell "
                     "behind, raise --replication-buffer there",
                     outcome.message()));
  }
}

peer::Hello Follower::MakeHello(const View& view) const {
  peer::Hello hello;
  hello.set_id(context_.directory.self().id());
  hello.set_run(context_.directory.self().run());
  hello.set_address(context_.directory.self().address());
  hello.set_term(view.TermOf(context_.shard()));
  hello.set_revision(view.revision);
  hello.set_default_is_memory(context_.manager.catalog().default_durability() ==
                              Durability::kMemory);
  if (replica_ == nullptr || !replica_->can_go_on()) return hello;
  const StreamPosition position = context_.store.stream()->position();
  if (context_.store.stream()->lacks_memory()) {
    hello.set_stored_history(position.history);
    hello.set_stored_sequence(position.sequence);
  } else {
    hello.set_history(position.history);
    hello.set_sequence(position.sequence);
  }
  hello.set_memory_containers(MemoryContainersFingerprint(context_.manager.catalog()));
  return hello;
}

absl::Status Follower::Follow(const View& view, const state::Member& primary,
                              const std::stop_token& stop) {
  EffectStream& stream = *context_.store.stream();
  if (replica_ == nullptr && is_whole_ && !is_marked_) replica_ = Replica::Resume(context_.store);
  const absl::Cleanup drop_partial_copy = [this] {
    if (replica_ == nullptr) return;
    replica_->Interrupt();
    is_whole_ = replica_->is_whole();
    if (is_whole_) return;
    replica_.reset();
    SetMarked(true).IgnoreError();
  };
  TY_ASSIGN_OR_RETURN(
      auto peer_stream,
      context_.shards.OpenStream(primary, "Follow", 2 * context_.settings().lease(), [&] {
        return stop.stop_requested() ? absl::CancelledError() : absl::OkStatus();
      }));
  FlowReceiver receiver(std::move(peer_stream));
  TY_RETURN_IF_ERROR(receiver.Greet(MakeHello(view)));
  while (true) {
    TY_ASSIGN_OR_RETURN(const FlowReceiver::Delivery delivery, receiver.Receive());
    if (delivery.dump_after) TY_RETURN_IF_ERROR(ReceiveDump(receiver, delivery, primary));
    if (replica_ == nullptr) return absl::InternalError("it sent no dump");
    TY_RETURN_IF_ERROR(replica_->Apply(delivery.items));
    is_whole_ = replica_->is_whole();
    const absl::StatusOr<bool> is_stored = replica_->IsStored();
    if (!is_stored.ok()) SetProblem(Annotate(is_stored.status(), "it cannot store its copy"));
    TY_RETURN_IF_ERROR(SetMarked(!is_stored.value_or(false)));
    const bool is_ready = !is_marked_ && !stream.lacks_memory();
    if (is_ready) unfinished_copies_ = 0;
    if (is_ready && !problem().ok() &&
        IsInSync(*context_.directory.view(), context_.directory.self()))
      SetProblem(absl::OkStatus());
    TY_RETURN_IF_ERROR(receiver.Answer(stream.position().sequence, is_ready));
  }
}

absl::Status Follower::ReceiveDump(FlowReceiver& receiver,
                                   const FlowReceiver::Delivery& announcement,
                                   const state::Member& primary) {
  ++unfinished_copies_;
  if (announcement.memory_through) {
    if (replica_ == nullptr) return absl::InternalError("it sent only a part of a dump");
    LogInfo("goes on from its own data, and follows the primary at %s",
            Printable(primary.address()));
    replica_->BeginMemoryCopy(*announcement.dump_after, *announcement.memory_through);
  } else {
    LogInfo("drops what it holds, and copies the primary at %s", Printable(primary.address()));
    TY_RETURN_IF_ERROR(SetMarked(true));
    is_whole_ = false;
    replica_.reset();
    TY_ASSIGN_OR_RETURN(replica_, Replica::BeginCopy(context_.store, *announcement.dump_after));
  }
  TY_ASSIGN_OR_RETURN(const uint64_t whole_at,
                      receiver.ReadDump(std::bind_front(&Replica::Load, replica_.get())));
  return replica_->ExpectWholeAt(whole_at);
}

}  // namespace tensoryard::cluster
