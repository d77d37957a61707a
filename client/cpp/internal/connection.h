// The transport behind the public client classes: request ids, retries, timeouts and scopes.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/cpp/internal/coalescer.h"
#include "client/cpp/op.h"
#include "client/cpp/options.h"

namespace google::protobuf {
class Message;
}

namespace tensoryard::v1 {
class RequestId;
}

namespace tensoryard::client {

// A positive int64 scalar, by which the daemon tells a reader or an upload from the others.
Tensor RandomId();

// An open call that owns the private resources that requests create under its id. Destroying the
// Scope ends the call, and the daemon frees those resources.
class Scope {
 public:
  virtual ~Scope() = default;
  virtual uint64_t id() const = 0;
};

// One call that carries a file, with the caller's timeout for each message.
class Transfer {
 public:
  virtual ~Transfer() = default;

  // These behave as GrpcCall::Send and GrpcCall::Receive do.
  virtual absl::StatusOr<bool> Send(const google::protobuf::Message& request, bool last) = 0;
  virtual absl::StatusOr<bool> Receive(google::protobuf::Message& reply) = 0;
};

// A connection to one daemon or to a cluster, shared by a Client and the objects obtained from it.
// Thread-safe. It is abstract to keep gRPC's headers out of the files that use it.
//
// Calls block. A call that cannot reach the daemon, or loses it, is retried until its timeout. The
// retries carry the same request id, so the daemon applies a write only once. An *outage* is a lost
// connection, or a failover or move in a cluster. It may end scopes and cursors, so a paged
// transfer must start over (see StartOverAfterOutage).
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& address,
                                                          const ClientOptions& options);
  // Runs CheckHealth without Open's first exchange, which needs a token. OK if any address serves.
  static absl::Status Probe(const std::string& address, const ClientOptions& options);
  virtual ~Connection() = default;

  virtual int64_t max_message_bytes() const = 0;
  // The size of the pages that this client sends.
  int64_t page_bytes() const { return std::min<int64_t>(4 << 20, max_message_bytes() / 2); }

  // Makes a unary call of `method`, a name within the Tensoryard service. `id`, if not null, points
  // to the field of `request` that is to receive the request id.
  virtual absl::Status Unary(const std::string& method, const google::protobuf::Message& request,
                             google::protobuf::Message& response, const CallOptions& options,
                             v1::RequestId* id = nullptr) = 0;
  // Like Unary, for a call that takes as long as its container is large. It has no default timeout,
  // but waits out an outage only for the client's.
  virtual absl::Status LongUnary(const std::string& method,
                                 const google::protobuf::Message& request,
                                 google::protobuf::Message& response, const CallOptions& options,
                                 v1::RequestId* id) = 0;
  // Asks whether the daemon is serving. Makes one attempt, with no retries.
  virtual absl::Status CheckHealth(const CallOptions& options) = 0;

  // Runs `attempt` on a new call of `method`, and again while it returns UNAVAILABLE. The timeout
  // starts anew for each outage. Updates `id`, if not null, before each attempt.
  virtual absl::Status RunTransfer(const std::string& method, const CallOptions& options,
                                   v1::RequestId* id,
                                   const std::function<absl::Status(Transfer&)>& attempt) = 0;

  // Runs `ops` in one request, and appends the outputs of those that succeed to `outputs`.
  virtual absl::Status Execute(absl::Span<const Op> ops, uint64_t scope, const CallOptions& options,
                               std::vector<Outputs>& outputs) = 0;
  // Like Execute, for requests with an op that waits by design, such as a take. There is no default
  // timeout. The daemon times the wait, so that its error can say what the op waited for.
  virtual absl::Status ExecuteWaiting(absl::Span<const Op> ops, uint64_t scope,
                                      const CallOptions& options,
                                      std::vector<Outputs>& outputs) = 0;
  struct Traits {
    bool waits = false;
    bool uses_scope = false;
  };
  // Returns the traits that any of `ops` has. The daemon's op declarations are fetched on first
  // use.
  virtual absl::StatusOr<Traits> TraitsOf(absl::Span<const Op> ops, const CallOptions& options) = 0;

  virtual absl::StatusOr<std::unique_ptr<Scope>> OpenScope(const CallOptions& options) = 0;
  // Returns the id of the connection's own scope, which is opened on first use and after an outage.
  virtual absl::StatusOr<uint64_t> OwnScope(const CallOptions& options) = 0;

  // Returns a counter that rises with each outage that is noticed. With `after_failure`, it first
  // refreshes a cluster's map, which blocks.
  virtual int64_t CountOutages(bool after_failure) = 0;
  // Remembers a sharded table's shapes, so that the client can split its ops among the shards.
  virtual void NoteTable(const ResourceInfo& info) = 0;
  // Runs `work`, a paged transfer that returns a Status or a StatusOr. An outage destroys the
  // transfer's scope or cursor, so `work` is run again if an outage may have caused its failure.
  template <typename Work>
  auto StartOverAfterOutage(Work work) {
    while (true) {
      const int64_t before = CountOutages(/*after_failure=*/false);
      auto result = work();
      if (!MayComeOfOutage(result) || CountOutages(/*after_failure=*/true) == before) return result;
    }
  }

  absl::StatusOr<ResourceInfo> Describe(const Handle& handle, const CallOptions& options);
  absl::Status Delete(const Handle& handle, const CallOptions& options);

  absl::StatusOr<Outputs> Run(const Op& op, const CallOptions& options, uint64_t scope = 0);
  absl::StatusOr<Outputs> RunWaiting(const Op& op, const CallOptions& options);
  // For an op whose first output is a T, one of the types of a Value.
  template <typename T>
  absl::StatusOr<T> RunFor(const Op& op, const CallOptions& options, uint64_t scope = 0) {
    absl::StatusOr<Outputs> outputs = Run(op, options, scope);
    if (!outputs.ok()) return outputs.status();
    return std::get<T>(std::move(outputs->at(0)));
  }

  Coalescer& coalescer() { return coalescer_; }

 private:
  static bool MayComeOfOutage(const absl::Status& status) {
    return absl::IsNotFound(status) || absl::IsFailedPrecondition(status) ||
           absl::IsAborted(status);
  }
  template <typename T>
  static bool MayComeOfOutage(const absl::StatusOr<T>& result) {
    return MayComeOfOutage(result.status());
  }

  Coalescer coalescer_;
};

}  // namespace tensoryard::client
