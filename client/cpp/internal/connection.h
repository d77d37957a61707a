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

// Owns the private resources that requests create under its id. Destroying it frees them.
class Scope {
 public:
  virtual ~Scope() = default;
  virtual uint64_t id() const = 0;
};

// One call that carries a file, with the caller's timeout for each message.
class Transfer {
 public:
  virtual ~Transfer() = default;

  // As in Call.
  virtual absl::StatusOr<bool> Send(const google::protobuf::Message& request, bool last) = 0;
  virtual absl::StatusOr<bool> Receive(google::protobuf::Message& reply) = 0;
};

// The way to a daemon or a cluster, shared by a Client and the objects that come from it.
// Thread-safe. Private to the library, and abstract so that gRPC's headers stay in one file.
//
// A call that cannot reach the daemon, or loses it, is sent again until its timeout.
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& address,
                                                          const ClientOptions& options);
  // As CheckHealth, without the first exchange that needs a token.
  static absl::Status Probe(const std::string& address, const ClientOptions& options);
  virtual ~Connection() = default;

  virtual int64_t max_message_bytes() const = 0;
  // The size of the pages that this client sends.
  int64_t page_bytes() const { return std::min<int64_t>(4 << 20, max_message_bytes() / 2); }

  // `method` is a name within the Tensoryard service. `id`, if any, is the field of `request` that
  // gets the request's id.
  virtual absl::Status Unary(const std::string& method, const google::protobuf::Message& request,
                             google::protobuf::Message& response, const CallOptions& options,
                             v1::RequestId* id = nullptr) = 0;
  // Makes one attempt only.
  virtual absl::Status CheckHealth(const CallOptions& options) = 0;

  // Runs `attempt` on a new call of `method`, and again while it gives UNAVAILABLE. The timeout
  // starts anew for each outage. Sets `id`, if any, before each attempt.
  virtual absl::Status RunTransfer(const std::string& method, const CallOptions& options,
                                   v1::RequestId* id,
                                   const std::function<absl::Status(Transfer&)>& attempt) = 0;

  // Appends the outputs of the ops that succeed to `outputs`.
  virtual absl::Status Execute(absl::Span<const Op> ops, uint64_t scope, const CallOptions& options,
                               std::vector<Outputs>& outputs) = 0;
  // For ops of which some wait by their nature. The daemon times the wait, and so can say what it
  // was for.
  virtual absl::Status ExecuteWaiting(absl::Span<const Op> ops, uint64_t scope,
                                      const CallOptions& options,
                                      std::vector<Outputs>& outputs) = 0;
  struct Traits {
    bool waits = false;
    bool uses_scope = false;
  };
  // Those that any of `ops` has, by the daemon's declarations, which are fetched once.
  virtual absl::StatusOr<Traits> TraitsOf(absl::Span<const Op> ops, const CallOptions& options) = 0;

  virtual absl::StatusOr<std::unique_ptr<Scope>> OpenScope(const CallOptions& options) = 0;
  // The id of a scope that lasts as long as the connection.
  virtual absl::StatusOr<uint64_t> OwnScope(const CallOptions& options) = 0;

  // Rises whenever the connection is found to have been lost, or a cluster to have changed.
  virtual int64_t CountOutages(bool after_failure) = 0;
  // So that the ops on a sharded table can be divided among the shards.
  virtual void NoteTable(const ResourceInfo& info) = 0;
  // For a paged transfer, which gives a Status or a StatusOr. Its scope or cursor does not outlive
  // the connection, so it starts over if it failed for that reason.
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
