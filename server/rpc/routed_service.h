#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "server/rpc/call_router.h"
#include "server/rpc/service.h"

namespace tensoryard {

// A service whose calls each belong to one slot of a cluster.
class RoutedService : public Service {
 public:
  struct Way {
    CallRouter* router = nullptr;  // Null outside a cluster.
    bool is_for_peers = false;     // Its calls have been forwarded, and are not again.
  };

 protected:
  // `name` is without its `package`.
  RoutedService(const std::string& package, std::string name, const Params& params, const Way& way)
      : Service((way.is_for_peers ? CallRouter::kPackage : package) + "." + name, params),
        name_(std::move(name)),
        way_(way) {}

  // As Add. `slot_of` must also check the caller's rights, since a daemon forwards with its own.
  template <typename Self, typename Request, typename Reply>
  void AddRouted(const char* method,
                 absl::Status (Self::*handler)(UnaryCall&, const Request&, Reply&),
                 absl::StatusOr<int> (*slot_of)(const Access&, const Request&)) {
    AddUnary(method, &Request::default_instance(), &Reply::default_instance(),
             /*even_in_recovery=*/false,
             [=, this](UnaryCall& call, const Message* message, Message* reply) {
               const auto& request = *static_cast<const Request*>(message);
               TY_ASSIGN_OR_RETURN(const int slot, slot_of(*call.access(), request));
               return Route(call, method, slot, request, [&](UnaryCall& here) {
                 return (static_cast<Self*>(this)->*handler)(here, request,
                                                             *static_cast<Reply*>(reply));
               });
             });
  }

 private:
  absl::Status Route(UnaryCall& call, const char* method, int slot, const Message& request,
                     absl::FunctionRef<absl::Status(UnaryCall&)> handle);

  const std::string name_;
  const Way way_;
};

}  // namespace tensoryard
