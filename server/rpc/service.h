// The base class of the daemon's gRPC services.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/access/gate.h"
#include "server/rpc/calls.h"
#include "server/rpc/open_calls.h"

namespace grpc {
class CallbackServerContext;
class ServerContextBase;
class Service;
template <typename Request, typename Reply>
class ServerBidiReactor;
}  // namespace grpc

namespace tensoryard {

using ByteStream = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

// Returns the caller's HOST:PORT. The host is an IP address, in brackets if it is IPv6.
std::string PeerAddress(const grpc::ServerContextBase& context);

// Replaces gRPC's generated service code. Unlike that code, it parses no byte of a call until the
// Gate has admitted it, and reserves a message's memory from the budget before parsing it.
//
// A subclass adds its methods in its constructor. Unary and stream handlers run concurrently on
// gRPC's callback threads, and must not block. A blocking handler gets a thread of its own; beyond
// kMaxBlockingCalls at once, such calls fail with RESOURCE_EXHAUSTED.
class Service {
 public:
  // The objects must outlive the gRPC server.
  struct Params {
    const Gate* gate;  // Null lets everyone in, in every phase.
    OpenCalls& calls;
    MemoryBudget& budget;
  };

  static constexpr int kMaxBlockingCalls = 64;

  virtual ~Service();

  grpc::Service& for_grpc();
  const std::string& name() const;

 protected:
  using Message = google::protobuf::Message;

  // `name` includes the package.
  Service(std::string name, const Params& params);

  // Adds a unary method. Here and below, `method` is kept, so it must be a string literal.
  template <typename Self, typename Request, typename Reply>
  void Add(const char* method, absl::Status (Self::*handler)(UnaryCall&, const Request&, Reply&),
           bool even_in_recovery = false) {
    AddUnary(method, &Request::default_instance(), &Reply::default_instance(), even_in_recovery,
             [this, handler](UnaryCall& call, const Message* request, Message* reply) {
               return (static_cast<Self*>(this)->*handler)(
                   call, *static_cast<const Request*>(request), *static_cast<Reply*>(reply));
             });
  }
  // Adds a unary method whose handler parses the request's bytes itself.
  void AddRaw(const char* method, std::function<absl::Status(UnaryCall&)> handler);
  // Adds a client, server or bidirectional stream, which do not differ on the wire. `start` returns
  // the reactor of an admitted call.
  void AddStream(const char* method,
                 std::function<ByteStream*(grpc::CallbackServerContext&, AccessPtr)> start);
  // Adds a unary or streaming method whose handler may block. `handler` gets the first request.
  template <typename Self, typename Request>
  void AddBlocking(const char* method, absl::Status (Self::*handler)(BlockingCall&, Request&)) {
    AddBlocking(method, Request::default_instance(),
                [this, handler](BlockingCall& call, Message& first) {
                  return (static_cast<Self*>(this)->*handler)(call, static_cast<Request&>(first));
                });
  }

  // The untyped form of Add. `request` and `reply` are prototypes of the messages, or null for raw
  // bytes.
  using UnaryHandler = std::function<absl::Status(UnaryCall&, const Message*, Message*)>;
  void AddUnary(const char* method, const Message* request, const Message* reply,
                bool even_in_recovery, UnaryHandler handler);

  const Params& params() const;

 private:
  class Methods;

  void AddBlocking(const char* method, const Message& request,
                   std::function<absl::Status(BlockingCall&, Message&)> handler);

  const std::unique_ptr<Methods> methods_;
};

}  // namespace tensoryard
