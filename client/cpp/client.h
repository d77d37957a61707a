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
#include "client/cpp/model.h"
#include "client/cpp/op.h"
#include "client/cpp/options.h"
#include "client/cpp/pipeline.h"
#include "client/cpp/quantile_stream.h"
#include "client/cpp/replay_buffer.h"
#include "client/cpp/staging_map.h"
#include "client/cpp/table.h"
#include "client/cpp/variable.h"

namespace tensoryard::v1 {
class ClusterInfo;
class ListOpsResponse;
}  // namespace tensoryard::v1

namespace tensoryard::client {

struct BackupOptions {
  // Called with the number of bytes of the file transferred so far.
  std::function<void(int64_t)> on_progress = {};
  CallOptions call = {};  // The timeout applies to each part of the file.
};

// A named instant of a container, which the daemon keeps on its disk.
struct SnapshotInfo {
  std::string name;
  absl::Time time;
  int64_t resource_count = 0;
  int64_t file_bytes = 0;
};

// A namespace of resources. Client::container gives one. Cheap to copy, and thread-safe.
class Container {
 public:
  const std::string& name() const { return name_; }

  // These open an existing resource. NOT_FOUND if there is none of that name and kind.
  absl::StatusOr<Table> OpenTable(const std::string& name, const CallOptions& options = {}) const;
  absl::StatusOr<Variable> OpenVariable(const std::string& name,
                                        const CallOptions& options = {}) const;
  absl::StatusOr<StagingMap> OpenStagingMap(const std::string& name,
                                            const CallOptions& options = {}) const;
  absl::StatusOr<QuantileStream> OpenQuantileStream(const std::string& name,
                                                    const CallOptions& options = {}) const;
  absl::StatusOr<Model> OpenModel(const std::string& name, const CallOptions& options = {}) const;
  absl::StatusOr<ReplayBuffer> OpenReplayBuffer(const std::string& name,
                                                const CallOptions& options = {}) const;
  absl::StatusOr<Dataset> OpenDataset(const std::string& name,
                                      const CallOptions& options = {}) const;

  // These create the resource if it is missing. An existing resource keeps its contents, and the
  // call fails if its layout differs.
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
  // A `keep` of 0 is 3 for a new model, and whatever an existing one has.
  absl::StatusOr<Model> OpenOrCreateModel(const std::string& name, int64_t keep = 0,
                                          const CallOptions& options = {}) const;
  absl::StatusOr<ReplayBuffer> OpenOrCreateReplayBuffer(const std::string& name,
                                                        const ReplayLayout& layout,
                                                        const CallOptions& options = {}) const;

  // Registers a dataset. If `name` is taken, opens that dataset, but fails if its pipeline differs.
  // With an empty `name` the daemon generates one, and the dataset expires after long disuse.
  absl::StatusOr<Dataset> RegisterDataset(const std::string& name, const Pipeline& pipeline,
                                          const CallOptions& options = {}) const;
  // Registers a dataset with the elements of `original`, which need only be readable, and with jobs
  // of its own.
  absl::StatusOr<Dataset> CopyDataset(const std::string& name, const Dataset& original,
                                      const CallOptions& options = {}) const;
  // Asks the daemon for the `columns` of its files, or all of them, and returns a source of their
  // rows for the dataset `name`. `format` is parquet, arrow or json_lines, and `patterns` are
  // files, folders or globs. An element's components are in the order of the columns' names.
  absl::StatusOr<Pipeline> ColumnSource(const std::string& name, const std::string& format,
                                        const StringList& patterns, const StringList& columns = {},
                                        const CallOptions& options = {}) const;
  // Like RegisterDataset, from a serialized Graph and Structure of tensoryard/v1/graph.proto, which
  // are TensorFlow's formats.
  absl::StatusOr<Dataset> RegisterGraph(const std::string& name, absl::string_view graph,
                                        const std::string& element_spec,
                                        const CallOptions& options = {}) const;

  // Starts an import into the table `name`. The table need not exist, but if it does, it must have
  // this layout.
  absl::StatusOr<TableImport> ImportTable(const std::string& name, const TableLayout& layout,
                                          const CallOptions& options = {}) const;

  // Runs ops on this container's resources as a transaction: in order, and all or none. Each op
  // sees the earlier ones' writes, and no other call sees only some of them. If an op has to wait,
  // nothing applies until all can. Returns each op's outputs. See docs/transactions.md.
  absl::StatusOr<std::vector<Outputs>> Transact(std::vector<Op> ops,
                                                const CallOptions& options = {}) const;

  // Returns about `max_bytes` of the changes after `position`, without waiting for new ones. An
  // empty `position` returns only the current position. OUT_OF_RANGE if `position` is too old.
  absl::StatusOr<ChangePage> ReadChanges(const std::string& position, int64_t max_bytes = 4 << 20,
                                         const CallOptions& options = {}) const;
  // Like ReadChanges, with the values of variables and with notice of transactions; see
  // Change::Type.
  absl::StatusOr<ChangePage> ReadChangesForMirror(const std::string& position, int64_t max_bytes,
                                                  const CallOptions& options = {}) const;

  // Sorted by name and kind.
  absl::StatusOr<std::vector<ResourceInfo>> ListResources(const CallOptions& options = {}) const;
  // Deletes every resource in the container, and returns how many there were.
  absl::StatusOr<int64_t> Reset(const CallOptions& options = {}) const;

  absl::StatusOr<ContainerInfo> GetInfo(const CallOptions& options = {}) const;
  // Sets the container's durability level, or with nullopt returns it to the daemon's default.
  // Changing from kMemory first writes the container to disk, which takes time in proportion to its
  // size. Changing to kMemory discards the copy on disk.
  absl::Status SetDurability(std::optional<Durability> durability,
                             const CallOptions& options = {}) const;

  // Saves the container as it was at one instant during the call, while writes go on. A file at
  // `path` is replaced only by a whole backup. "-" is standard output.
  absl::StatusOr<BackupInfo> Backup(const std::string& path,
                                    const BackupOptions& options = {}) const;
  // Atomically replaces the container's contents with a backup, which may be of any container. A
  // failure, such as DATA_LOSS for a truncated or altered file, changes nothing. "-" is standard
  // input.
  absl::StatusOr<BackupInfo> Restore(const std::string& path,
                                     const BackupOptions& options = {}) const;

  // Keeps the container as it is at one instant during the call, while writes go on. A name that is
  // taken is ALREADY_EXISTS, unless `replace`. This and Rollback have no default timeout.
  absl::StatusOr<SnapshotInfo> Snapshot(const std::string& name, bool replace = false,
                                        const CallOptions& options = {}) const;
  // Oldest first.
  absl::StatusOr<std::vector<SnapshotInfo>> ListSnapshots(const CallOptions& options = {}) const;
  // Like Restore, from one of the container's snapshots. All snapshots stay.
  absl::StatusOr<SnapshotInfo> Rollback(const std::string& name,
                                        const CallOptions& options = {}) const;
  absl::Status DeleteSnapshot(const std::string& name, const CallOptions& options = {}) const;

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
  std::string cluster;      // The name of the daemon's cluster, or empty.
  bool recovering = false;  // While this is true, the fields below are meaningless.
  Durability default_durability = Durability::kMemory;
  int64_t disk_used_bytes = 0;
  std::string disk_problem;  // Why a write would be refused now, if it would.
  // Both count from the daemon's start.
  int64_t sync_count = 0;
  int64_t checkpoint_count = 0;
};

struct RebalanceOptions {
  StringList drain = {};    // Shards that give up all their hash slots, and get no more.
  StringList include = {};  // Drained shards that are to get hash slots again.
  CallOptions call = {};
};

// A connection to a daemon or a cluster. Cheap to copy, and thread-safe. The connection closes when
// the last copy, and the last Container or resource obtained from it, are destroyed.
//
// Calls block. If the daemon is unreachable or restarting, a call is retried until its timeout. A
// retried write is applied only once.
class Client {
 public:
  // `address` is HOST:PORT or, for a cluster, a comma-separated list of such addresses. UNAVAILABLE
  // if no daemon answers, and UNAUTHENTICATED if the daemon refuses the token.
  static absl::StatusOr<Client> Connect(const std::string& address,
                                        const ClientOptions& options = {});

  // Runs CheckHealth on `address` without creating a Client. It needs no token.
  static absl::Status Probe(const std::string& address, const ClientOptions& options = {});

  // Sends nothing: a container exists once it holds a resource.
  Container container(const std::string& name) const;

  // Runs any op.
  absl::StatusOr<Outputs> Run(const Op& op, const CallOptions& options = {}) const;
  // Runs ops in order, in one round trip, and stops at the first that fails. The ops before it keep
  // their effects, and the error message names the op that failed.
  absl::StatusOr<std::vector<Outputs>> Execute(absl::Span<const Op> ops,
                                               const CallOptions& options = {}) const;
  // Like Execute, but after a failure `outputs` still has the outputs of the earlier ops. Use it
  // when an op takes tuples from a staging map, so that they are not lost.
  absl::Status ExecuteInto(absl::Span<const Op> ops, std::vector<Outputs>& outputs,
                           const CallOptions& options = {}) const;

  // A handle needs a kind only where two kinds share its name.
  absl::StatusOr<ResourceInfo> Describe(const Handle& handle,
                                        const CallOptions& options = {}) const;
  absl::Status Delete(const Handle& handle, const CallOptions& options = {}) const;

  // Sorted by name.
  absl::StatusOr<std::vector<ContainerInfo>> ListContainers(const CallOptions& options = {}) const;
  // The resources of every container, sorted by container, name and kind.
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
  // Plans the moves that spread the hash slots evenly, and returns without waiting for the daemons
  // to carry them out.
  absl::StatusOr<v1::ClusterInfo> Rebalance(const RebalanceOptions& options = {}) const;
  // Makes the daemon at `address` the primary of a shard whose in-sync daemons are gone for good.
  // Writes that this daemon lacks are lost. If another running daemon holds some of those writes,
  // the call fails, and its message gives a code to pass as `accept_loss` to proceed anyway.
  absl::Status Promote(const std::string& address, const CallOptions& options = {},
                       const std::string& accept_loss = "") const;

  // UNAVAILABLE unless the daemon reports that it is serving. Makes one attempt, with no retries.
  absl::Status CheckHealth(const CallOptions& options = {}) const;

 private:
  explicit Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  std::shared_ptr<Connection> connection_;
};

}  // namespace tensoryard::client
