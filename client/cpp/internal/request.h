// Encodes a list of ops as a request, sends it once and decodes the reply.
#pragma once

#include <vector>

#include "client/cpp/internal/daemon_connection.h"
#include "client/cpp/op.h"
#include "wire/framing.h"

namespace tensoryard::client {

// An ExecuteRequest, which may be sent several times, and its last reply. Not thread-safe.
class Request {
  InlineArena arena_;
  Attachments attachments_;

 public:
  // `ops` must outlive the Request.
  Request(absl::Span<const Op> ops, uint64_t scope);

  // Serializes the request into `bytes`, with `deadline` as its timeout. RESOURCE_EXHAUSTED if it
  // would exceed `max_bytes`.
  absl::Status Encode(absl::Time deadline, int64_t max_bytes, grpc::ByteBuffer& bytes);
  // Receives the reply, and sets `outputs` and `status`. Returns OK even if an op failed.
  absl::Status AwaitReply(Stream& stream, absl::Time deadline);
  bool is_retry() const { return proto.id().retry_age_micros() != 0; }
  // Whether to send through gRPC's library rather than a SocketCall. A retry does, because only
  // gRPC reports why a call fails. So does a request with a scope: by sharing the connection of the
  // scope's call, it notices when that connection is lost.
  bool needs_grpc() const { return is_retry() || proto.scope() != 0; }

  const absl::Span<const Op> ops;
  // The first Encode adds the ops to this message.
  v1::ExecuteRequest& proto = arena_.Make<v1::ExecuteRequest>();
  int64_t revision = -1;  // The revision of the cluster's map at the last attempt.

  std::vector<Outputs> outputs;  // The outputs of the ops that succeeded.
  absl::Status status;
};

// Sends `request` once, and waits for the reply until `grace` after `deadline`. Returns OK if the
// daemon replied; the outcome of the ops is then in `request.status`.
absl::Status Exchange(DaemonConnection& daemon, Request& request, absl::Time deadline,
                      absl::Duration grace, int64_t max_bytes);

}  // namespace tensoryard::client
