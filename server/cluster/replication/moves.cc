#include "server/cluster/replication/moves.h"

#include "absl/cleanup/cleanup.h"
#include "base/log.h"
#include "resources/replication/arrival.h"
#include "resources/replication/copy.h"
#include "resources/replication/shard_contents.h"
#include "server/cluster/membership/succession.h"
#include "server/cluster/replication/floor_keeper.h"

namespace tensoryard::cluster {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// Moves are sized to take about this long, since imports and backups wait for the one under way.
constexpr seconds kMoveTime(3);
constexpr int kMostHashSlotsPerMove = 64;
constexpr milliseconds kLookPeriod(20);
// Freeze only when the new owner lags by less than this, since the freeze lasts about as long as
// the lag.
constexpr milliseconds kLagToFreeze(50);
constexpr seconds kLongestCatchUp(30);

HashSlotSet HashSlotsOf(const state::Move& move) {
  return HashSlotsFromBytes(move.slots()).value_or(HashSlotSet());
}

}  // namespace

absl::Status Moves::CheckUnderWay(uint64_t move) const {
  if (context_.directory.view()->hash_slots.move().id() == move) return absl::OkStatus();
  return absl::AbortedError("the move has been aborted");
}

void Moves::FetchNext() {
  const ViewPtr view = context_.directory.view();
  if (NextMove(*view, context_.shard(), hash_slots_per_move_).from().empty()) return;
  const auto wait = std::make_shared<Cancellation>();
  const absl::StatusOr<Admission::PermitPtr> permit = context_.admission.Enter({.wait = wait});
  if (!permit.ok()) return;
  const uint64_t id = fetching_ = NewId();
  const absl::Cleanup end = [this] { fetching_ = 0; };
  const absl::StatusOr<ViewPtr> begun = context_.directory.Update([&](State& state) {
    if (state.hash_slots.move().id() == id) return absl::OkStatus();
    state::Move move = NextMove(state, context_.shard(), hash_slots_per_move_);
    if (move.from().empty() ||
        state.PrimaryOf(context_.shard())->session() != context_.directory.session())
      return absl::AbortedError("there is nothing to move now");
    move.set_id(id);
    *state.hash_slots.mutable_move() = move;
    return absl::OkStatus();
  });
  if (!begun.ok()) return;

  const state::Move& move = (*begun)->hash_slots.move();
  const Instant start = Now();
  const absl::Status status = Fetch(**begun, move, *wait);
  if (!status.ok()) {
    GiveUp(id, status);
    hash_slots_per_move_ = std::max(hash_slots_per_move_ / 2, 1);
    for (const Instant end = Now() + seconds(1); Now() < end && wait->Check().ok();)
      std::this_thread::sleep_for(kLookPeriod);
    return;
  }
  const std::chrono::duration<double> took = Now() - start;
  LogInfo("took %d slots from shard %s in %.2f s", HashSlotsOf(move).count(), move.from(),
          took.count());
  hash_slots_per_move_ = std::clamp<double>(hash_slots_per_move_ * std::min(kMoveTime / took, 2.0),
                                            1, kMostHashSlotsPerMove);
}

absl::Status Moves::Fetch(const View& view, const state::Move& move, const Cancellation& wait) {
  const state::Member* owner = view.PrimaryOf(move.from());
  if (owner == nullptr) return absl::UnavailableError("its shard has no primary");
  TY_ASSIGN_OR_RETURN(auto peer_stream, context_.shards.OpenStream(
                                            *owner, "Move", 2 * context_.settings().lease(), [&] {
                                              TY_RETURN_IF_ERROR(wait.Check());
                                              return CheckUnderWay(move.id());
                                            }));
  FlowReceiver receiver(std::move(peer_stream));
  peer::Hello hello;
  hello.set_move(move.id());
  hello.set_revision(view.revision);
  TY_RETURN_IF_ERROR(receiver.Greet(hello));

  const std::unique_ptr<Arrival> arrival = Arrival::Begin(
      context_.store, HashSlotsOf(move), /*is_new=*/view.HashSlotsOf(move.to()).none());
  TY_RETURN_IF_ERROR(receiver.Receive().status());
  TY_RETURN_IF_ERROR(receiver.ReadDump(std::bind_front(&Arrival::Load, arrival.get())).status());
  // Make the dump durable now, so that little is left to sync during the freeze.
  TY_RETURN_IF_ERROR(MakeDurable(context_.store).status());
  for (uint64_t sequence = 0;;) {
    TY_RETURN_IF_ERROR(receiver.Answer(sequence, /*is_stored=*/true));
    TY_ASSIGN_OR_RETURN(const FlowReceiver::Delivery delivery, receiver.Receive());
    if (delivery.dump_after) break;
    TY_RETURN_IF_ERROR(arrival->Apply(delivery.items));
    if (!delivery.items.empty()) sequence = delivery.items.back()->position.sequence;
  }
  TY_RETURN_IF_ERROR(receiver.ReadDump(std::bind_front(&Arrival::Finish, arrival.get())).status());
  TY_ASSIGN_OR_RETURN(const StreamPosition secured, MakeDurable(context_.store));
  const auto complete = [&](State& state) {
    Tidy(state);
    if (state.hash_slots.move().id() == move.id()) {
      CompleteMove(state);
      RaiseFloor(state, move.to(), ToPosition(secured));
    }
    if (Includes(state.HashSlotsOf(move.to()), HashSlotsOf(move))) return absl::OkStatus();
    return absl::AbortedError("the move has been aborted");
  };
  return context_.directory.Update(complete).status();
}

absl::Status Moves::Serve(BlockingCall& call, const peer::Hello& hello) {
  TY_ASSIGN_OR_RETURN(const ViewPtr view, context_.directory.ViewFrom(hello.revision()));
  const auto wait = std::make_shared<Cancellation>();
  TY_ASSIGN_OR_RETURN(const Admission::PermitPtr permit, context_.admission.Enter({.wait = wait}));
  const state::Move& move = view->hash_slots.move();
  {
    const MutexLock lock(mu_);
    if (move.id() != hello.move() || move.from() != context_.shard() || serving_ != 0 ||
        move.from_term() != context_.directory.view()->TermOf(move.from())) {
      return absl::AbortedError("that move is not under way here");
    }
    serving_ = move.id();
    call_ = wait;
  }
  wait->Watch([&call] { call.Cancel(); });
  if (!wait->Check().ok()) call.Cancel();
  const absl::Status status = SendHashSlots(call, move);
  wait->Watch(nullptr);
  // If the new owner hung up, let it abort the move, since it knows the reason. But frozen hash
  // slots cannot wait for that.
  const bool is_frozen = [this] {
    const MutexLock lock(mu_);
    return frozen_since_ != kNever;
  }();
  if (is_frozen || !absl::IsCancelled(status)) {
    context_.directory.Refresh().IgnoreError();
    GiveUp(move.id(),
           status.ok() ? absl::AbortedError("the new owner hung up at the end") : status);
  }
  const MutexLock lock(mu_);
  serving_ = 0;
  frozen_since_ = kNever;
  return status;
}

absl::Status Moves::SendHashSlots(BlockingCall& call, const state::Move& move) {
  const HashSlotSet hash_slots = HashSlotsOf(move);
  EffectStream& stream = *context_.store.stream();
  const auto progress = std::make_shared<ReceiverProgress>();
  TY_ASSIGN_OR_RETURN(progress->reader, OpenReaderForCopy(context_.store));
  const EffectStream::Reader& reader = *progress->reader;
  FlowSender sender(call, progress);
  TY_RETURN_IF_ERROR(sender.SendDump(stream, reader.start(), [&](storage::ByteSink& sink) {
    return WriteHashSlots(context_.manager, hash_slots, sink);
  }));

  const auto set_frozen_since = [this](Instant since) {
    const MutexLock lock(mu_);
    frozen_since_ = since;
  };
  for (const Instant end = Now() + kLongestCatchUp;;) {
    TY_RETURN_IF_ERROR(sender.SendItems(Now() + kLookPeriod));
    const bool is_close = progress->is_stored && reader.lag() < kLagToFreeze;
    if (is_close && !HasUnfinishedUpload(context_.manager, hash_slots)) {
      set_frozen_since(Now());
      context_.admission.Freeze(move);
      if (!HasUnfinishedUpload(context_.manager, hash_slots)) break;
      context_.admission.Thaw();
      set_frozen_since(kNever);
    }
    if (Now() < end) continue;
    return absl::AbortedError(is_close ? "an import into one of the slots has not ended"
                                       : "the new owner cannot keep up with the writes");
  }
  context_.manager.committer().Drain();
  for (const uint64_t last = stream.position().sequence; reader.read_through() < last;)
    TY_RETURN_IF_ERROR(sender.SendItems(Now() + kLookPeriod));
  TY_RETURN_IF_ERROR(CheckUnderWay(move.id()));
  TY_RETURN_IF_ERROR(
      sender.SendDump(stream, {}, std::bind_front(WriteLedger, std::ref(context_.manager))));
  while (!progress->has_ended) std::this_thread::sleep_for(milliseconds(1));
  return absl::OkStatus();
}

void Moves::GiveUp(uint64_t move, const absl::Status& cause) {
  {
    const MutexLock lock(mu_);
    given_up_ = move;
    cause_ = cause;
  }
  Maintain();
}

void Moves::Maintain() {
  const ViewPtr view = context_.directory.view();
  const state::Move& move = view->hash_slots.move();
  absl::Status cause;
  {
    const MutexLock lock(mu_);
    if (serving_ != 0 && !CheckUnderWay(serving_).ok()) call_->Cancel();
    if (!view->hash_slots.has_move()) return;
    if (move.id() == given_up_) cause = cause_;
    if (move.id() == serving_ && frozen_since_ < Now() - context_.settings().lease())
      cause = absl::AbortedError("the new owner took too long at the end");
  }
  const state::Member* fetcher = view->PrimaryOf(move.to());
  if (fetcher != nullptr && fetcher->session() == context_.directory.session() &&
      fetching_ != move.id())
    cause.Update(absl::AbortedError("etcd's answer was lost"));
  if (cause.ok()) return;
  const absl::StatusOr<ViewPtr> aborted = context_.directory.Update([&](State& state) {
    if (state.hash_slots.move().id() != move.id()) return absl::AbortedError("it has ended");
    AbortMove(state, cause.message());
    return absl::OkStatus();
  });
  if (aborted.ok())
    LogWarning("a move from shard %s to %s will be tried again: %s", move.from(), move.to(),
               cause.message());
}

}  // namespace tensoryard::cluster
