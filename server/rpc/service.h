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

// The caller's IP address, with brackets around one of IPv6.
std::string PeerHost(const grpc::ServerContextBase& context);

// The base of every gRPC service. Unlike generated code, it parses no byte of a call before the
// gate has let it in, and weighs each message first. A subclass adds its methods in its
// constructor.
class Service {
 public:
  // All must outlive the service's server.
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

  // Each `method` must be a literal.
  template <typename Self, typename Request, typename Reply>
  void Add(const char* method, absl::Status (Self::*handler)(UnaryCall&, const Request&, Reply&),
           bool even_in_recovery = false) {
    AddUnary(method, &Request::default_instance(), &Reply::default_instance(), even_in_recovery,
             [this, handler](UnaryCall& call, const Message* request, Message* reply) {
               return (static_cast<Self*>(this)->*handler)(
                   call, *static_cast<const Request*>(request), *static_cast<Reply*>(reply));
             });
  }
  // For one that parses its own request.
  void AddRaw(const char* method, std::function<absl::Status(UnaryCall&)> handler);
  // For a stream in either direction or both, which are the same on the wire.
  void AddStream(const char* method,
                 std::function<ByteStream*(grpc::CallbackServerContext&, AccessPtr)> start);
  // For a method of any kind that blocks. `handler` starts with the first message.
  template <typename Self, typename Request>
  void AddBlocking(const char* method, absl::Status (Self::*handler)(BlockingCall&, Request&)) {
    AddBlocking(method, Request::default_instance(),
                [this, handler](BlockingCall& call, Message& first) {
                  return (static_cast<Self*>(this)->*handler)(call, static_cast<Request&>(first));
                });
  }

  // What Add is made of.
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
