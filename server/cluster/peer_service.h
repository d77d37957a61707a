#pragma once

#include <memory>

#include "server/cluster/replication/roles.h"
#include "server/cluster/routing/guest_scopes.h"
#include "server/cluster/routing/surveys.h"
#include "server/native/backend.h"
#include "server/rpc/service.h"

namespace tensoryard::cluster {

// What protos/cluster/peer.proto describes. The references must outlive its server.
std::unique_ptr<Service> MakePeerService(const Context& context, const Backend& backend,
                                         Roles& roles, Surveys& surveys, GuestScopes& scopes);

}  // namespace tensoryard::cluster
