// The SnapshotBackend of a cluster, which keeps the list of snapshots in etcd.
#pragma once

#include <memory>

#include "resources/snapshots/snapshot_backend.h"
#include "server/cluster/routing/containers.h"

namespace tensoryard::cluster {

// The arguments must outlive the result. The directory's listener must close the containers.
std::unique_ptr<SnapshotBackend> MakeSnapshotBackend(const Context& context, Containers& containers,
                                                     Surveys& surveys);

}  // namespace tensoryard::cluster
