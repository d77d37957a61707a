#include "server/cluster/core/shard_caller.h"

#include <algorithm>
#include <list>

#include "absl/strings/ascii.h"
#include "base/small_file.h"
#include "base/text.h"

namespace tensoryard::cluster {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kFirstPause(2);
constexpr milliseconds kLongestPause(100);
// How long past its deadline a call waits for the reply. Hanging up at the deadline could lose a
// tuple that the shard has already taken from a staging map.
constexpr milliseconds kGrace(1500);
// Retries stop this long before the deadline, so that the caller learns why the shard did not
// serve.
constexpr milliseconds kTimeToAnswer(50);
constexpr milliseconds kShortestChannelLife(1000);

}  // namespace

// One Question in progress. Its calls and retry timers keep it alive.
class ShardCaller::PendingCall : public std::enable_shared_from_this<PendingCall> {
 public:
  PendingCall(ShardCaller& shards, Question question, Callback<absl::Status> done)
      : shards_(shards), question_(std::move(question)), done_(std::move(done)) {}

  void Start() {
    if (question_.waits && question_.cancellation != nullptr) {
      question_.cancellation->Watch([&pool = shards_.manager_.pool(), weak = weak_from_this()] {
        pool.Schedule([weak] {
          if (const auto self = weak.lock()) self->Interrupt([](uint64_t) { return true; });
        });
      });
    }
    Send(question_.hash_slots, {});
  }

  void Interrupt(const std::function<bool(uint64_t)>& is_gone) {
    std::vector<std::function<void()>> cancels;
    {
      const MutexLock lock(mu_);
      for (Call& call : calls_) {
        if (!is_gone(call.part.session)) continue;
        call.is_interrupted = true;
        if (call.cancel != nullptr) cancels.push_back(call.cancel);
      }
    }
    for (const auto& cancel : cancels) cancel();
  }

 private:
  // The retry state of some hash slots.
  struct Backoff {
    // When the first attempt was sent.
    std::optional<Instant> sent;
    // When the first attempt failed.
    std::optional<Instant> since;
    milliseconds pause = kFirstPause;
  };
  struct Call {
    Part part;
    std::function<void()> cancel;
    bool is_interrupted = false;
    bool has_ended = false;
  };

  absl::Status CheckWanted() const { return tensoryard::CheckWanted(question_.cancellation.get()); }

  // Sends a part to each owner of `hash_slots`. Consumes one count of `open_`.
  void Send(const HashSlotSet& hash_slots, const Backoff& backoff) {
    const ViewPtr view = shards_.directory_.view();
    std::vector<const View::Owner*> owners;
    for (const View::Owner& owner : view->owners) {
      if ((owner.hash_slots & hash_slots).any()) owners.push_back(&owner);
    }
    if (owners.size() > 1 && !question_.if_on_several_shards.ok())
      return Settle(question_.if_on_several_shards);
    open_ += std::ssize(owners);
    for (const View::Owner* owner : owners)
      SendPart(*owner, owner->hash_slots & hash_slots, backoff);
    Settle(absl::OkStatus());
  }

  void SendPart(const View::Owner& owner, const HashSlotSet& hash_slots, Backoff backoff) {
    const Instant now = Now();
    Part part = {hash_slots, owner.shard, owner.primary != nullptr ? owner.primary->session() : 0};
    part.is_given_up = !CheckWanted().ok();
    if (backoff.sent) part.age = std::chrono::ceil<std::chrono::microseconds>(now - *backoff.sent);
    if (owner.primary == nullptr)
      return Retry(part, backoff, absl::UnavailableError("it has no primary"));
    const absl::StatusOr<std::shared_ptr<PeerChannel>> channel = shards_.ChannelTo(*owner.primary);
    if (!channel.ok()) return Settle(channel.status());

    Instant deadline =
        question_.cancellation != nullptr ? question_.cancellation->deadline() : kNever;
    if (part.is_given_up || deadline != kNever)
      deadline = (part.is_given_up ? now : deadline) + kGrace;
    backoff.sent = backoff.sent.value_or(now);
    grpc::ByteBuffer request;
    mu_.lock();
    Call* const call = &calls_.emplace_back(Call{part});
    const absl::Status written = question_.write(part, request);
    mu_.unlock();
    if (!written.ok()) return Settle(written);
    const auto receive = std::bind_front(&PendingCall::Receive, shared_from_this(), std::ref(*call),
                                         backoff, now, channel->get());
    const std::function<void()> cancel =
        (*channel)->Start(question_.path, request, deadline, receive);
    {
      const MutexLock lock(mu_);
      call->cancel = cancel;
      // Cancel the call here if an interruption came before `call->cancel` was set.
      const bool is_late = question_.waits && !part.is_given_up && absl::IsCancelled(CheckWanted());
      if (call->has_ended || !(call->is_interrupted || is_late || shards_.IsGone(part.session))) {
        return;
      }
    }
    cancel();
  }

  void Receive(Call& call, Backoff backoff, Instant sent, const PeerChannel* channel,
               const absl::StatusOr<grpc::ByteBuffer*>& reply) {
    absl::Status status = reply.status();
    {
      const MutexLock lock(mu_);
      call.has_ended = true;
      if (status.ok()) status = question_.read(call.part, **reply);
    }
    if (absl::IsUnauthenticated(status) || absl::IsUnavailable(status))
      shards_.DropChannel(call.part.session, channel);
    if (absl::IsUnauthenticated(status)) {
      status = Error(absl::StatusCode::kFailedPrecondition,
                     "shard %s refuses this daemon's --peer-token: %s", call.part.shard,
                     status.message());
    }
    if (!absl::IsUnavailable(status)) return Settle(status);
    // If the shard kept a waiting op open for long, the shard was serving, and the op cannot have
    // run until recently. So restart the outage clock and cap the retry's age.
    if (const Instant lately = Now() - kLongestOutage; question_.waits && Now() - sent > kGrace)
      backoff = {.sent = std::max(*backoff.sent, lately)};
    Retry(call.part, backoff, status);
  }

  void Retry(const Part& part, Backoff backoff, const absl::Status& cause) {
    const auto give_up = [&](absl::StatusCode code) {
      Settle(Error(code, "shard %s is not serving: %s", part.shard, cause.message()));
    };
    backoff.since = backoff.since.value_or(Now());
    if (part.is_given_up) return give_up(CheckWanted().code());
    if (shards_.is_stopping_ || has_failed_ || Now() > *backoff.since + kLongestOutage)
      return give_up(absl::StatusCode::kUnavailable);
    if (backoff.pause < kLongestPause) shards_.directory_.Poke();
    const Instant next =
        Now() + std::exchange(backoff.pause, std::min(2 * backoff.pause, kLongestPause));
    if (!question_.waits && question_.cancellation != nullptr &&
        next + kTimeToAnswer > question_.cancellation->deadline()) {
      return give_up(absl::StatusCode::kDeadlineExceeded);
    }
    shards_.manager_.timer().Set(next, [self = shared_from_this(), hash_slots = part.hash_slots,
                                        backoff] { self->Send(hash_slots, backoff); });
  }

  // Releases one count of `open_`. The last release runs `done_`.
  void Settle(const absl::Status& status) {
    absl::Status outcome;
    {
      const MutexLock lock(mu_);
      status_.Update(status);
      has_failed_ = !status_.ok();
      outcome = status_;
      if (--open_ > 0) return;
    }
    if (question_.waits && question_.cancellation != nullptr)
      question_.cancellation->Watch(nullptr);
    question_.write = question_.read = nullptr;
    const auto self = shared_from_this();
    std::exchange(done_, nullptr)(outcome);
    const MutexLock lock(shards_.mu_);
    shards_.pending_calls_.erase(self);
    shards_.ended_.notify_all();
  }

  ShardCaller& shards_;
  Question question_;
  Callback<absl::Status> done_;
  std::atomic<int> open_ = 1;  // Calls in flight, plus sets of hash slots yet to be sent.
  std::atomic<bool> has_failed_ = false;

  Mutex mu_;
  std::list<Call> calls_ ABSL_GUARDED_BY(mu_);
  absl::Status status_ ABSL_GUARDED_BY(mu_);
};

ShardCaller::~ShardCaller() {
  const MutexLock lock(mu_);
  while (!pending_calls_.empty()) ended_.wait(mu_);
}

std::set<std::shared_ptr<ShardCaller::PendingCall>> ShardCaller::pending_calls() {
  const MutexLock lock(mu_);
  return pending_calls_;
}

void ShardCaller::Adopt(const View& view) {
  std::set<uint64_t> gone;
  {
    const MutexLock lock(mu_);
    for (const uint64_t session : std::exchange(sessions_, {})) {
      if (view.MemberWith(session) == nullptr) gone.insert(session);
    }
    for (const auto& [id, member] : view.members) sessions_.insert(member.session());
    std::erase_if(channels_,
                  [&](const auto& channel) { return view.MemberWith(channel.first) == nullptr; });
  }
  if (gone.empty()) return;
  manager_.pool().Schedule([pending_calls = pending_calls(), gone] {
    for (const auto& pending_call : pending_calls)
      pending_call->Interrupt([&](uint64_t to) { return gone.contains(to); });
  });
}

bool ShardCaller::IsGone(uint64_t session) {
  const MutexLock lock(mu_);
  return is_stopping_ || !sessions_.contains(session);
}

void ShardCaller::Stop() {
  is_stopping_ = true;
  for (const auto& pending_call : pending_calls())
    pending_call->Interrupt([](uint64_t) { return true; });
}

absl::Status ShardCaller::CheckRunning() const {
  return is_stopping_ ? absl::UnavailableError("the daemon is stopping") : absl::OkStatus();
}

absl::StatusOr<ViewPtr> ShardCaller::AwaitLatestView() {
  for (const Instant end = Now() + kLongestOutage;; std::this_thread::sleep_for(kLongestPause)) {
    absl::StatusOr<ViewPtr> view = directory_.Refresh();
    if (!absl::IsUnavailable(view.status()) || is_stopping_ || Now() > end) return view;
  }
}

void ShardCaller::Ask(Question question, Callback<absl::Status> done) {
  const auto pending_call =
      std::make_shared<PendingCall>(*this, std::move(question), std::move(done));
  {
    const MutexLock lock(mu_);
    pending_calls_.insert(pending_call);
  }
  pending_call->Start();
}

void ShardCaller::Tell(uint64_t session, const std::string& method,
                       const google::protobuf::Message& message) {
  const ViewPtr view = directory_.view();
  const state::Member* member = view->MemberWith(session);
  if (member == nullptr) return;
  const absl::StatusOr<std::shared_ptr<PeerChannel>> channel = ChannelTo(*member);
  if (!channel.ok()) return;
  grpc::ByteBuffer request;
  EncodeFrame(message, {}, request);
  (*channel)->Start(PeerPath(method), request, Now() + kGrace, [](const auto&) {});
}

absl::StatusOr<std::unique_ptr<PeerStream>> ShardCaller::OpenStream(
    const state::Member& member, const std::string& method, Instant::duration patience,
    std::function<absl::Status()> check_wanted) {
  TY_ASSIGN_OR_RETURN(std::shared_ptr<PeerChannel> channel, Connect(member.address()));
  return std::make_unique<PeerStream>(
      std::move(channel), PeerPath(method), patience,
      [this, member, check_wanted = std::move(check_wanted)] {
        TY_RETURN_IF_ERROR(CheckRunning());
        if (directory_.view()->MemberWith(member.session()) != nullptr) return check_wanted();
        return Error(absl::StatusCode::kUnavailable, "the daemon at %s has lost its lease",
                     member.address());
      });
}

absl::StatusOr<std::shared_ptr<PeerChannel>> ShardCaller::Connect(
    const std::string& address) const {
  const Settings& settings = directory_.settings();
  if (settings.peer_token_file.empty()) return PeerChannel::Open(address, settings.peer_tls, "");
  TY_ASSIGN_OR_RETURN(std::string token, ReadSmallFile(settings.peer_token_file));
  absl::StripAsciiWhitespace(&token);
  if (token.empty() || !std::ranges::all_of(token, absl::ascii_isgraph))
    return Invalid("%s must hold one token and nothing else", Printable(settings.peer_token_file));
  return PeerChannel::Open(address, settings.peer_tls, "Bearer " + token);
}

absl::StatusOr<std::shared_ptr<PeerChannel>> ShardCaller::ChannelTo(const state::Member& member) {
  const MutexLock lock(mu_);
  auto& [channel, opened] = channels_[member.session()];
  if (channel != nullptr) return channel;
  opened = Now();
  TY_ASSIGN_OR_RETURN(channel, Connect(member.address()));
  return channel;
}

void ShardCaller::DropChannel(uint64_t session, const PeerChannel* channel) {
  const MutexLock lock(mu_);
  const auto found = channels_.find(session);
  if (found != channels_.end() && found->second.first.get() == channel &&
      Now() > found->second.second + kShortestChannelLife) {
    channels_.erase(found);
  }
}

}  // namespace tensoryard::cluster
