#pragma once

#include <memory>
#include <string>

#include "server/cluster/membership/settings.h"
#include "server/native/backend.h"
#include "server/native/resource_admin.h"
#include "server/rpc/call_router.h"
#include "server/rpc/service.h"

namespace tensoryard {

// Makes this daemon a member of a cluster. It is the only interface to this folder that the rest of
// the daemon needs, and exists only with --etcd. Behind it:
// - membership/ keeps the lease and the cluster's state in etcd.
// - core/ admits ops here, and calls other shards.
// - replication/ runs the primary and standby roles, moves, and commits across shards.
// - routing/ takes ops and admin calls to the shards that they concern.
//
// Call Create, then Start after recovery, and Stop to shut down. Thread-safe.
// The ResourceAdmin methods that return a result block on etcd and on other daemons.
// docs/architecture.md explains the protocols.
class Cluster : public ResourceAdmin, public CallRouter {
 public:
  // Checks the TLS, login and token files, but calls nobody. The references must outlive the
  // result.
  static absl::StatusOr<std::unique_ptr<Cluster>> Create(const cluster::Settings& settings,
                                                         Store& store, DatasetEngine& datasets,
                                                         int64_t max_message_bytes);

  // For a daemon without --etcd: fails if `data_dir` belongs to a cluster's member, whose data must
  // not change without its shard's knowledge.
  static absl::Status CheckIsOutside(const std::string& data_dir);

  virtual Router& router() = 0;
  // The gRPC service that the other daemons call. The backend's gate must admit only them.
  virtual std::unique_ptr<Service> MakePeerService(const Backend& backend) = 0;

  // Starts joining in the background, as the daemon at `address`. Call it after recovery. Fails if
  // the data folder belongs to another shard, or has data from outside any cluster.
  virtual absl::Status Start(const std::string& address) = 0;
  // Frees the scopes and imports that clients have abandoned, and saves the cluster's state to the
  // data folder. Call it several times a second.
  virtual void Sweep() = 0;
  // Hands over to a standby, and ends the calls that wait for other daemons.
  virtual void Stop() = 0;

  // Whether this daemon has been its shard's primary, or in sync, at some time since it started.
  virtual bool HasCaughtUp() = 0;
};

}  // namespace tensoryard
