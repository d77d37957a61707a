// The base of gRPC services whose calls a cluster forwards to the right shard.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "server/rpc/call_router.h"
#include "server/rpc/service.h"

namespace tensoryard {

// A service whose calls each belong to one hash slot. If this daemon serves the hash slot, the
// handler runs here under a permit, which is checked again when the call ends. Otherwise the call
// is forwarded, at most once. Outside a cluster, every call runs here.
class RoutedService : public Service {
 public:
  struct Options {
    CallRouter* router = nullptr;  // Null outside a cluster.
    // The service receives forwarded calls, and never forwards them again.
    bool is_for_peers = false;
  };

 protected:
  // `name` excludes the package. A service for peers uses CallRouter::kPackage in place of
  // `package`.
  RoutedService(const std::string& package, std::string name, const Params& params,
                const Options& routing)
      : Service((routing.is_for_peers ? CallRouter::kPackage : package) + "." + name, params),
        name_(std::move(name)),
        routing_(routing) {}

  // Like Service::Add, but routes each call by the hash slot that `hash_slot_of` returns.
  // `hash_slot_of` must also check the caller's rights, because a forwarded call carries the
  // daemon's token instead.
  template <typename Self, typename Request, typename Reply>
  void AddRouted(const char* method,
                 absl::Status (Self::*handler)(UnaryCall&, const Request&, Reply&),
                 absl::StatusOr<int> (*hash_slot_of)(const Access&, const Request&)) {
    AddUnary(method, &Request::default_instance(), &Reply::default_instance(),
             /*even_in_recovery=*/false,
             [=, this](UnaryCall& call, const Message* message, Message* reply) {
               const auto& request = *static_cast<const Request*>(message);
               TY_ASSIGN_OR_RETURN(const int hash_slot, hash_slot_of(*call.access(), request));
               return Route(call, method, hash_slot, request, [&](UnaryCall& here) {
                 return (static_cast<Self*>(this)->*handler)(here, request,
                                                             *static_cast<Reply*>(reply));
               });
             });
  }

  const Options& routing() const { return routing_; }

 private:
  absl::Status Route(UnaryCall& call, const char* method, int hash_slot, const Message& request,
                     absl::FunctionRef<absl::Status(UnaryCall&)> handle);

  const std::string name_;
  const Options routing_;
};

}  // namespace tensoryard
