// Unary implements UnaryCall on gRPC's callback API, for Service.
#pragma once

#include <atomic>
#include <utility>

#include "grpcpp/impl/codegen/server_callback_handlers.h"
#include "server/net/address.h"
#include "server/rpc/service.h"
#include "server/rpc/stream.h"
#include "wire/framing.h"

namespace tensoryard {

// One unary call, from its admission until its reply has been sent. gRPC then calls Release, which
// deletes it.
class Unary final : public UnaryCall,
                    public grpc::MessageHolder<grpc::ByteBuffer, grpc::ByteBuffer>,
                    OpenCalls::Call {
 public:
  explicit Unary(const Service::Params& params) : params_(params) {
    set_request(&request_bytes_);
    set_response(&reply_bytes_);
  }

  template <typename Handler>
  grpc::ServerUnaryReactor* Serve(grpc::CallbackServerContext& context, const char* method,
                                  absl::StatusOr<AccessPtr> access,
                                  const google::protobuf::Message* request,
                                  const google::protobuf::Message* reply, const Handler& handler) {
    context_ = &context;
    method_ = method;
    const absl::Status status = [&] {
      TY_ASSIGN_OR_RETURN(access_, std::move(access));
      if (request == nullptr) return handler(*this, nullptr, nullptr);
      google::protobuf::Message* parsed = request->New(&arena_);
      TY_ASSIGN_OR_RETURN(request_room_,
                          ParseWeighed(request_bytes_, ForRequests(params_.budget), *parsed));
      return handler(*this, parsed, reply_ = reply->New(&arena_));
    }();
    if (!is_later_) End(status);
    // gRPC's default reactor is cheaper, since it wakes no other thread, but it does not report
    // cancellation. Use it if the call has already ended or has nothing to cancel.
    grpc::ServerUnaryReactor* reactor = reactor_ =
        parties_ == 1 || cancellation_ == nullptr ? context.DefaultReactor() : &waiting_;
    Arrive();
    return reactor;
  }

  const AccessPtr& access() const override { return access_; }
  std::chrono::system_clock::time_point deadline() const override { return context_->deadline(); }
  grpc::ByteBuffer& request_bytes() override { return request_bytes_; }
  grpc::ByteBuffer& reply_bytes() override { return reply_bytes_; }

  std::string peer_host() const override { return HostOf(client_address()); }

  void AddTrailer(const std::string& name, const std::string& value) override {
    context_->AddTrailingMetadata(name, value);
  }

  absl::Status Open(std::shared_ptr<Cancellation> cancellation, bool waits) override {
    if (recall_ != nullptr) {
      recall_->Watch([cancellation] { cancellation->Cancel(); });
      if (!recall_->Check().ok()) cancellation->Cancel();
    }
    cancellation_ = std::move(cancellation);
    waits_ = waits;
    is_open_ = true;
    return params_.calls.Enter(*this);
  }

  void RunUnder(std::unique_ptr<Router::Permit> permit,
                std::shared_ptr<Cancellation> recall) override {
    permit_ = std::move(permit);
    recall_ = std::move(recall);
  }

  absl::Status Later() override {
    is_later_ = true;
    return absl::OkStatus();
  }

  void End(const absl::Status& outcome) override {
    absl::Status status =
        permit_ ? std::exchange(permit_, nullptr)->Check(outcome) : absl::OkStatus();
    status.Update(outcome);
    const bool is_stopped = absl::IsCancelled(status) && params_.gate != nullptr &&
                            params_.gate->phase() == Phase::kStopping;
    status_ = is_stopped ? CheckServing(Phase::kStopping) : status;
    if (params_.gate != nullptr) params_.gate->NoteEnd(*context_, method_, status_);
    if (status_.ok() && reply_ != nullptr && !reply_bytes_.Valid())
      EncodeFrame(*reply_, {}, reply_bytes_, &params_.budget);
    if (const size_t bytes = reply_bytes_.Length(); bytes >= kMinWatchedReplyBytes) {
      if (!std::exchange(is_open_, true)) params_.calls.EnterAnyway(*this);
      NoteSending(bytes);
      NoteUnread(bytes);
      NoteProgress(bytes);
    }
    Arrive();
  }

 private:
  // A smaller reply fits HTTP/2's initial window, so it is sent whether or not the client reads.
  static constexpr size_t kMinWatchedReplyBytes = 64 << 10;

  class Waiting final : public grpc::ServerUnaryReactor {
   public:
    explicit Waiting(Unary& call) : call_(call) {}

   private:
    void OnCancel() override { call_.cancellation_->Cancel(); }
    void OnDone() override {}

    Unary& call_;
  };

  // End and the handler's return race. Whichever comes second finishes the call.
  void Arrive() {
    if (parties_.fetch_sub(1) != 1) return;
    arena_.Reset();
    request_room_.Resize(0);
    reactor_->Finish(ToGrpc(status_));
  }

  void Stop() override {
    if (waits_) cancellation_->Cancel();
  }
  void Drop() override { context_->TryCancel(); }
  std::string client_address() const override { return PeerAddress(*context_); }
  void Release() override {
    if (is_open_) params_.calls.Leave(*this);
    delete this;
  }

  const Service::Params& params_;
  grpc::CallbackServerContext* context_ = nullptr;
  const char* method_ = nullptr;
  AccessPtr access_;
  grpc::ByteBuffer request_bytes_;
  grpc::ByteBuffer reply_bytes_;
  google::protobuf::Arena arena_;
  Reservation request_room_;
  google::protobuf::Message* reply_ = nullptr;
  std::shared_ptr<Cancellation> cancellation_;
  std::unique_ptr<Router::Permit> permit_;
  std::shared_ptr<Cancellation> recall_;
  Waiting waiting_{*this};
  grpc::ServerUnaryReactor* reactor_ = nullptr;
  std::atomic<int> parties_ = 2;
  absl::Status status_;
  bool is_later_ = false;
  bool is_open_ = false;
  bool waits_ = false;
};

}  // namespace tensoryard
