#pragma once

#include <vector>

#include "client/cpp/internal/daemon_connection.h"
#include "client/cpp/op.h"
#include "wire/framing.h"

namespace tensoryard::client {

// An ExecuteRequest, which may be sent several times, and its last reply. Private to the library.
class Request {
  InlineArena arena_;
  Attachments attachments_;

 public:
  // `ops` must outlive it.
  Request(absl::Span<const Op> ops, uint64_t scope);

  // The daemon is told `deadline`.
  absl::Status Encode(absl::Time deadline, int64_t max_bytes, grpc::ByteBuffer& bytes);
  // Sets `outputs` and `status`.
  absl::Status AwaitReply(Stream& stream, absl::Time deadline);
  bool is_retry() const { return proto.id().retry_age_micros() != 0; }
  // gRPC can say why a retry fails, and its connection holds the scopes, so it sees them lost.
  bool needs_grpc() const { return is_retry() || proto.scope() != 0; }

  const absl::Span<const Op> ops;
  // It gets the ops when it is first encoded.
  v1::ExecuteRequest& proto = arena_.Make<v1::ExecuteRequest>();
  int64_t revision = -1;  // Of a cluster's map, at the last attempt.

  std::vector<Outputs> outputs;  // Of the ops that have succeeded.
  absl::Status status;
};

// One attempt, for which the daemon has `grace` beyond the deadline. OK if it has replied.
absl::Status Exchange(DaemonConnection& link, Request& request, absl::Time deadline,
                      absl::Duration grace, int64_t max_bytes);

}  // namespace tensoryard::client
