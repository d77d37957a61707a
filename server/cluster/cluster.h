#pragma once

#include <memory>
#include <string>

#include "server/cluster/membership/settings.h"
#include "server/native/backend.h"
#include "server/native/resource_admin.h"
#include "server/rpc/call_router.h"
#include "server/rpc/service.h"

namespace tensoryard {

// A daemon's life as a member of a cluster: all that the rest of the daemon sees of this folder.
// docs/architecture.md explains the protocols. Thread-safe.
class Cluster : public ResourceAdmin, public CallRouter {
 public:
  // Checks the files that it will need, and calls nobody. The references must outlive it.
  static absl::StatusOr<std::unique_ptr<Cluster>> Create(const cluster::Settings& settings,
                                                         Store& store, DatasetEngine& datasets,
                                                         int64_t max_message_bytes);

  // Fails for the data folder of a cluster's member, which must not change behind its shard's back.
  static absl::Status CheckIsOutside(const std::string& data_dir);

  virtual Router& router() = 0;
  // For the other daemons. The backend's gate must let only those in.
  virtual std::unique_ptr<Service> MakePeerService(const Backend& backend) = 0;

  // For after recovery. It joins in the background, as the daemon at `address`.
  virtual absl::Status Start(const std::string& address) = 0;
  // Frees what clients have left behind. For several times a second.
  virtual void Sweep() = 0;
  // Lets the standbys get every write so far, and keeps later ones waiting for Stop.
  virtual void FinishWrites() = 0;
  // Hands over to a standby, and ends the calls that wait for other daemons.
  virtual void Stop() = 0;

  // Whether it has been its shard's primary or in sync since it started.
  virtual bool HasCaughtUp() = 0;
};

}  // namespace tensoryard
