#include "server/tf_ps/enqueue_stream.h"

#include <utility>

#include "server/net/address.h"
#include "server/rpc/stream.h"
#include "server/tf_ps/lane.h"
#include "wire/framing.h"

namespace tensoryard::tf_ps {
namespace {

// One StreamingEnqueue call. It reads ahead of its lane, because batches that are still unread when
// the client exits are lost.
class EnqueueStream final : public ReplyingStream {
 public:
  EnqueueStream(Contexts& contexts, OpenCalls& calls, grpc::CallbackServerContext& context,
                AccessPtr access)
      : ReplyingStream(calls, context, contexts.host().manager.budget()),
        host_(contexts.host()),
        lane_(std::make_shared<Lane>(contexts,
                                     Caller{std::move(access), HostOf(PeerAddress(context))},
                                     /*is_stream=*/true)) {
    Open();
  }

 private:
  struct Exchange {
    eager::Batch batch;
    Reservation room;
    eager::BatchReply reply;
  };

  static constexpr size_t kMaxUnanswered = 4096;

  absl::Status Dispatch(grpc::ByteBuffer& request) override {
    const size_t bytes = request.Length();
    {
      const MutexLock lock(mu_);
      if (ends_early()) return absl::OkStatus();
      ++unanswered_;
      unanswered_bytes_ += bytes;
    }
    const auto exchange = std::make_shared<Exchange>();
    absl::StatusOr<Reservation> room =
        ParseWeighed(request, ForRequests(host_.manager.budget()), exchange->batch);
    auto answer = [this, exchange, bytes](const absl::Status& status) {
      grpc::ByteBuffer reply;
      if (status.ok()) EncodeFrame(exchange->reply, {}, reply, &host_.manager.budget());
      *exchange = {};
      Advance([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
        --unanswered_;
        unanswered_bytes_ -= bytes;
        status.ok() ? Reply(reply) : EndEarly(status);
      });
    };
    if (room.ok()) {
      exchange->room = *std::move(room);
      lane_->Add(exchange->batch, exchange->reply, std::move(answer));
    } else {
      lane_->AddFailure(room.status(), std::move(answer));
    }
    return absl::OkStatus();
  }

  bool WantsMore() const override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    return unanswered_ + unread_replies() < kMaxUnanswered && unanswered_bytes_ < max_held_bytes();
  }
  bool IsIdle() const override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return unanswered_ == 0; }
  void CancelRequests(bool) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (!std::exchange(is_cut_off_, true)) lane_->NoteBreak();
    if (!IsIdle()) host_.manager.pool().Schedule([lane = lane_] { lane->Abandon(); });
  }

  const Host& host_;
  const std::shared_ptr<Lane> lane_;
  bool is_cut_off_ ABSL_GUARDED_BY(mu_) = false;
  size_t unanswered_ ABSL_GUARDED_BY(mu_) = 0;
  size_t unanswered_bytes_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace

ByteStream* StartEnqueueStream(Contexts& contexts, OpenCalls& calls,
                               grpc::CallbackServerContext& context, AccessPtr access) {
  return new EnqueueStream(contexts, calls, context, std::move(access));
}

}  // namespace tensoryard::tf_ps
