// A blocking client call through gRPC's library.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "wire/grpc_channel.h"

namespace tensoryard {

// Converts a gRPC status. Every code by which gRPC reports a lost connection becomes UNAVAILABLE.
absl::Status FromGrpc(const grpc::Status& status);

// One unary or streaming gRPC call, whose methods block until a deadline that each is given. Use it
// from one thread at a time. That thread polls the completion queue itself, so a reply needs no
// thread switch. The channel must outlive the call.
class GrpcCall {
 public:
  GrpcCall(GrpcChannel& channel, const std::string& method, bool wait_for_ready = false);
  // Cancels the call if it is still open.
  ~GrpcCall();

  // Sends `request`, as the last one if `last`, and waits for a reply. After a failure the call is
  // of no further use.
  absl::Status Exchange(const grpc::ByteBuffer& request, bool last, absl::Time deadline,
                        grpc::ByteBuffer& reply);

  // The two halves of Exchange, for calls that stream one way. Send returns false once the daemon
  // has ended the call, with any status. Receive returns false if the daemon ended it with OK, and
  // the daemon's error otherwise.
  absl::StatusOr<bool> Send(const grpc::ByteBuffer& request, bool last, absl::Time deadline);
  absl::StatusOr<bool> Receive(absl::Time deadline, grpc::ByteBuffer& reply);

  // Whether Receive has seen the call end. Until then, a Receive that timed out can be called
  // again.
  bool has_ended() const { return has_ended_; }

  // Returns false once the daemon is seen to have ended the call. Call it only between exchanges.
  bool IsOpen();

  // The daemon's address as gRPC reports it. Valid once the daemon has replied.
  std::string peer() const { return context_.peer(); }

 private:
  // Waits for every pending operation, except a read if `spares_read`. Returns false if `deadline`
  // passes first.
  bool Await(absl::Time deadline, bool spares_read = false);
  // Like Await, but returns a status, and gives up when the channel's is_worth_waiting says to.
  absl::Status AwaitWhileAlive(absl::Time deadline, bool spares_read = false);
  void StartWrite(const grpc::ByteBuffer& request, bool last);
  void StartRead();

  const GrpcChannel& channel_;
  grpc::ClientContext context_;
  grpc::CompletionQueue queue_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  grpc::ByteBuffer incoming_;
  grpc::Status ending_;
  int pending_ = 0;
  bool reading_ = false;
  bool succeeded_ = false;  // Whether the last write succeeded.
  bool failed_ = false;
  bool is_finishing_ = false;
  bool has_ended_ = false;
};

}  // namespace tensoryard
