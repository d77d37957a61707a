#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "wire/grpc_channel.h"

namespace tensoryard {

// Whatever says that the connection was lost becomes UNAVAILABLE.
absl::Status FromGrpc(const grpc::Status& status);

// One gRPC call of any shape, with a deadline for each exchange. For one thread at a time, which
// does the polling itself and so gets its reply with no hand-over.
class GrpcCall {
 public:
  GrpcCall(GrpcChannel& channel, const std::string& method, bool wait_for_ready = false);
  // Cancels the call if it is still open.
  ~GrpcCall();

  // Sends `request`, as the last one if `last`, and waits for a reply. After a failure the call is
  // of no further use.
  absl::Status Exchange(const grpc::ByteBuffer& request, bool last, absl::Time deadline,
                        grpc::ByteBuffer& reply);

  // The two halves, for calls that stream one way. Both give false once the daemon has ended the
  // call: Send however it did, and Receive if it did so with OK.
  absl::StatusOr<bool> Send(const grpc::ByteBuffer& request, bool last, absl::Time deadline);
  absl::StatusOr<bool> Receive(absl::Time deadline, grpc::ByteBuffer& reply);

  // If not, a Receive that has passed its deadline can be called again.
  bool has_ended() const { return has_ended_; }

  // Between exchanges: false once the daemon is seen to have ended the call.
  bool IsOpen();

  // Where the daemon is, once it has replied.
  std::string peer() const { return context_.peer(); }

 private:
  // Waits for every pending operation, or all but a read. False if `deadline` passes first.
  bool Await(absl::Time deadline, bool spares_read = false);
  // The same, as a status, and only as long as the channel finds it worth it.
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
  bool succeeded_ = false;  // Whether the last write did.
  bool failed_ = false;
  bool is_finishing_ = false;
  bool has_ended_ = false;
};

}  // namespace tensoryard
