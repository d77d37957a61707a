#pragma once

#include <memory>

#include "server/cluster/replication/roles.h"
#include "server/cluster/routing/guest_scopes.h"
#include "server/cluster/routing/surveys.h"
#include "server/native/backend.h"
#include "server/rpc/service.h"

namespace tensoryard::cluster {

// Makes the gRPC service that the daemons of a cluster call on each other, as
// protos/cluster/peer.proto describes it. `roles` serves replication and moves, `surveys` answers
// listings, and `scopes` holds the private resources of other daemons' clients. The references must
// outlive the service's server.
std::unique_ptr<Service> MakePeerService(const Context& context, const Backend& backend,
                                         Roles& roles, Surveys& surveys, GuestScopes& scopes);

}  // namespace tensoryard::cluster
