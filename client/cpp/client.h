// The C++ client of tensoryard. Start with Client::Connect.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/cpp/changes.h"
#include "client/cpp/dataset.h"
#include "client/cpp/op.h"
#include "client/cpp/options.h"
#include "client/cpp/pipeline.h"
#include "client/cpp/quantile_stream.h"
#include "client/cpp/staging_map.h"
#include "client/cpp/table.h"
#include "client/cpp/variable.h"

namespace tensoryard::v1 {
class ClusterInfo;
class ListOpsResponse;
}  // namespace tensoryard::v1

namespace tensoryard::client {

struct BackupOptions {
  // Hears how many bytes of the file have been moved.
  std::function<void(int64_t)> on_progress = {};
  CallOptions call = {};  // Its timeout is for each part of the file.
};

// A namespace of resources. Client::container gives one. Cheap to copy, and thread-safe.
class Container {
 public:
  const std::string& name() const { return name_; }

  // NOT_FOUND if there is none.
  absl::StatusOr<Table> OpenTable(const std::string& name, const CallOptions& options = {}) const;
  absl::StatusOr<Variable> OpenVariable(const std::string& name,
                                        const CallOptions& options = {}) const;
  absl::StatusOr<StagingMap> OpenStagingMap(const std::string& name,
                                            const CallOptions& options = {}) const;
  absl::StatusOr<QuantileStream> OpenQuantileStream(const std::string& name,
                                                    const CallOptions& options = {}) const;
  absl::StatusOr<Dataset> OpenDataset(const std::string& name,
                                      const CallOptions& options = {}) const;

  // These open one that exists, which keeps its contents, but fail if its layout differs.
  absl::StatusOr<Table> OpenOrCreateTable(const std::string& name, const TableLayout& layout,
                                          const CallOptions& options = {}) const;
  absl::StatusOr<Variable> OpenOrCreateVariable(const std::string& name,
                                                const Tensor& initial_value,
                                                const CallOptions& options = {}) const;
  absl::StatusOr<StagingMap> OpenOrCreateStagingMap(const std::string& name,
                                                    const StagingLayout& layout,
                                                    const CallOptions& options = {}) const;
  absl::StatusOr<QuantileStream> OpenOrCreateQuantileStream(const std::string& name,
                                                            const QuantileLayout& layout,
                                                            const CallOptions& options = {}) const;

  // These open one that exists, but fail if its content differs. An empty name gets a generated
  // one, and that dataset expires when it is long unused.
  absl::StatusOr<Dataset> RegisterDataset(const std::string& name, const Pipeline& pipeline,
                                          const CallOptions& options = {}) const;
  // From a serialized Graph and Structure of tensoryard/v1/graph.proto, which are TensorFlow's.
  absl::StatusOr<Dataset> RegisterGraph(const std::string& name, absl::string_view graph,
                                        const std::string& element_spec,
                                        const CallOptions& options = {}) const;

  // The table need not exist. If it does, it must have this layout.
  absl::StatusOr<TableImport> ImportTable(const std::string& name, const TableLayout& layout,
                                          const CallOptions& options = {}) const;

  // About `max_bytes` of the changes after `position`. An empty one gives only the present
  // position. It does not wait for changes. OUT_OF_RANGE if the position is too old.
  absl::StatusOr<ChangePage> ReadChanges(const std::string& position, int64_t max_bytes = 4 << 20,
                                         const CallOptions& options = {}) const;

  // Sorted by name and kind.
  absl::StatusOr<std::vector<ResourceInfo>> ListResources(const CallOptions& options = {}) const;
  // Deletes every resource in it, and says how many there were.
  absl::StatusOr<int64_t> Reset(const CallOptions& options = {}) const;

  absl::StatusOr<ContainerInfo> GetInfo(const CallOptions& options = {}) const;
  // None goes back to the daemon's default. Leaving kMemory stores the container first, which
  // takes time in proportion to its size, and entering it discards what was stored.
  absl::Status SetDurability(std::optional<Durability> durability,
                             const CallOptions& options = {}) const;

  // Saves the container as it was at one instant during the call, while writes go on. A file at
  // `path` is replaced only by a whole backup. "-" is standard output.
  absl::StatusOr<BackupInfo> Backup(const std::string& path,
                                    const BackupOptions& options = {}) const;
  // Replaces all that it holds with a backup of any container, at one instant. A failure, such as
  // DATA_LOSS for a cut or altered file, changes nothing. "-" is standard input.
  absl::StatusOr<BackupInfo> Restore(const std::string& path,
                                     const BackupOptions& options = {}) const;

 private:
  friend class Client;

  Container(std::shared_ptr<Connection> connection, std::string name)
      : connection_(std::move(connection)), name_(std::move(name)) {}

  std::shared_ptr<Connection> connection_;
  std::string name_;
};

struct ServerInfo {
  std::string version;
  int64_t max_message_bytes = 0;
  int64_t memory_limit_bytes = 0;
  int64_t memory_used_bytes = 0;
  std::string cluster;      // The name of the one that it is in, if any.
  bool recovering = false;  // While it is, the fields below say nothing.
  Durability default_durability = Durability::kMemory;
  int64_t disk_used_bytes = 0;
  std::string disk_problem;  // Why a write would be refused now, if it would.
  // Both since the daemon started.
  int64_t sync_count = 0;
  int64_t checkpoint_count = 0;
};

struct RebalanceOptions {
  StringList drain = {};  // Shards that are to give up all their slots, and get none from then on.
  StringList include = {};  // Drained shards that are to get slots again.
  CallOptions call = {};
};

// A connection to a daemon or a cluster. Cheap to copy, and thread-safe. It closes when the last
// copy, and the last object that came from it, are gone.
//
// A call waits for a daemon that is restarting, and is sent again, until its timeout. A write that
// is sent again applies once.
class Client {
 public:
  // `address` is HOST:PORT or, for a cluster, one or more of those with commas between. UNAVAILABLE
  // if no daemon answers, and UNAUTHENTICATED if it refuses the token.
  static absl::StatusOr<Client> Connect(const std::string& address,
                                        const ClientOptions& options = {});

  // As CheckHealth, and needs no token.
  static absl::Status Probe(const std::string& address, const ClientOptions& options = {});

  // Sends nothing: a container exists once it holds a resource.
  Container container(const std::string& name) const;

  // Runs any op.
  absl::StatusOr<Outputs> Run(const Op& op, const CallOptions& options = {}) const;
  // Runs ops in order, in one round trip, up to the first that fails. The ops before a failure
  // stand; its message says which op it was.
  absl::StatusOr<std::vector<Outputs>> Execute(absl::Span<const Op> ops,
                                               const CallOptions& options = {}) const;
  // The same, but `outputs` gets those of the ops before a failure too, as takes need.
  absl::Status ExecuteInto(absl::Span<const Op> ops, std::vector<Outputs>& outputs,
                           const CallOptions& options = {}) const;

  // A handle needs a kind only where two kinds share its name.
  absl::StatusOr<ResourceInfo> Describe(const Handle& handle,
                                        const CallOptions& options = {}) const;
  absl::Status Delete(const Handle& handle, const CallOptions& options = {}) const;

  // Sorted by name.
  absl::StatusOr<std::vector<ContainerInfo>> ListContainers(const CallOptions& options = {}) const;
  // Those of every container, sorted by container, name and kind.
  absl::StatusOr<std::vector<ResourceInfo>> ListResources(const CallOptions& options = {}) const;
  // To use the result, include "tensoryard/v1/ops.pb.h".
  absl::StatusOr<v1::ListOpsResponse> ListOps(const CallOptions& options = {}) const;

  // Restores into the container that the backup was made of. See Container::Restore.
  absl::StatusOr<BackupInfo> Restore(const std::string& path,
                                     const BackupOptions& options = {}) const;
  // Takes a checkpoint now. The daemon also does so by itself.
  absl::Status Checkpoint(const CallOptions& options = {}) const;

  absl::StatusOr<ServerInfo> GetServerInfo(const CallOptions& options = {}) const;

  // These three are FAILED_PRECONDITION outside a cluster. To use a ClusterInfo, include
  // "tensoryard/v1/cluster.pb.h".
  absl::StatusOr<v1::ClusterInfo> DescribeCluster(const CallOptions& options = {}) const;
  // Plans the moves that spread the slots evenly, and returns. The daemons carry them out.
  absl::StatusOr<v1::ClusterInfo> Rebalance(const RebalanceOptions& options = {}) const;
  // For a shard whose in-sync daemons are gone for good. The writes that this one lacks are lost.
  // If a running daemon holds some of those, it fails and says which, with a code for
  // `accept_loss`.
  absl::Status Promote(const std::string& address, const CallOptions& options = {},
                       const std::string& accept_loss = "") const;

  // UNAVAILABLE unless the daemon says that it is serving. It does not wait for one that is not.
  absl::Status CheckHealth(const CallOptions& options = {}) const;

 private:
  explicit Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  std::shared_ptr<Connection> connection_;
};

}  // namespace tensoryard::client
