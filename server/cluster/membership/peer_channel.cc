#include "server/cluster/membership/peer_channel.h"

#include "absl/time/clock.h"
#include "tensor/status.h"
#include "wire/framing.h"
#include "wire/grpc_call.h"

namespace tensoryard::cluster {
namespace {

using google::protobuf::Message;

absl::Time After(Instant::duration time) { return absl::Now() + absl::FromChrono(time); }

absl::Status Silent() { return absl::UnavailableError("it has stopped answering"); }

}  // namespace

absl::StatusOr<std::shared_ptr<PeerChannel>> PeerChannel::Open(const std::string& address,
                                                               const Settings::Tls& tls,
                                                               std::string authorization) {
  TY_ASSIGN_OR_RETURN(
      std::shared_ptr<GrpcChannel> channel,
      GrpcChannel::Open("dns:///" + address,
                        {"", tls.is_on, tls.authorities, tls.certificate, tls.key, tls.server_name},
                        GrpcChannel::Use::kDaemon));
  channel->authorization = std::move(authorization);
  return std::shared_ptr<PeerChannel>(new PeerChannel(std::move(channel)));
}

PeerChannel::~PeerChannel() = default;

void PeerChannel::Authorize(std::string authorization) {
  channel_->authorization = std::move(authorization);
}

absl::Status PeerChannel::Exchange(const std::string& path, const Message& request, Message& reply,
                                   Instant::duration timeout, bool is_last) {
  grpc::ByteBuffer sent;
  grpc::ByteBuffer received;
  EncodeFrame(request, {}, sent);
  const absl::Status status =
      GrpcCall(*channel_, path).Exchange(sent, is_last, After(timeout), received);
  TY_RETURN_IF_ERROR(absl::IsDeadlineExceeded(status) ? Silent() : status);
  return ParseWeighed(received, {}, reply).status();
}

std::function<void()> PeerChannel::Start(const std::string& path, const grpc::ByteBuffer& request,
                                         Instant deadline,
                                         Callback<absl::StatusOr<grpc::ByteBuffer*>> done) {
  return channel_->StartCall(
      path, request, deadline, nullptr,
      [done = std::move(done)](const grpc::Status& status, grpc::ByteBuffer& reply) {
        status.ok() ? done(&reply) : done(FromGrpc(status));
      });
}

PeerStream::PeerStream(std::shared_ptr<PeerChannel> channel, const std::string& path,
                       Instant::duration patience, std::function<absl::Status()> check_wanted)
    : channel_(std::move(channel)),
      call_(std::make_unique<GrpcCall>(*channel_->channel_, path)),
      patience_(patience),
      check_wanted_(std::move(check_wanted)) {}

PeerStream::~PeerStream() = default;

absl::Status PeerStream::Send(const Message& message, bool is_last) {
  TY_RETURN_IF_ERROR(check_wanted_());
  grpc::ByteBuffer bytes;
  EncodeFrame(message, {}, bytes);
  const absl::StatusOr<bool> went = call_->Send(bytes, is_last, After(patience_));
  if (!went.ok()) return Silent();
  // If the send failed, the call has ended. Read past the remaining messages to get its status.
  for (absl::StatusOr<bool> came = !*went; came.value_or(true);) {
    TY_RETURN_IF_ERROR(absl::IsDeadlineExceeded(came.status()) ? Silent() : came.status());
    came = call_->Receive(After(patience_), bytes);
  }
  return *went ? absl::OkStatus() : absl::UnavailableError("it has ended the call");
}

absl::StatusOr<bool> PeerStream::Receive(Message& message) {
  constexpr std::chrono::milliseconds kCheckPeriod(50);
  grpc::ByteBuffer bytes;
  for (const Instant end = Now() + patience_; Now() < end;) {
    TY_RETURN_IF_ERROR(check_wanted_());
    const absl::StatusOr<bool> came = call_->Receive(After(kCheckPeriod), bytes);
    if (absl::IsDeadlineExceeded(came.status()) && !call_->has_ended()) continue;
    if (came.value_or(false)) TY_RETURN_IF_ERROR(ParseWeighed(bytes, {}, message).status());
    return came;
  }
  return Silent();
}

}  // namespace tensoryard::cluster
