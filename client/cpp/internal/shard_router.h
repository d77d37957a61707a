// Routes requests to a cluster's shards on the client, which saves a hop through the home daemon.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "client/cpp/internal/cluster_map.h"
#include "client/cpp/internal/request.h"
#include "client/cpp/internal/split.h"

namespace tensoryard::client {

// Sends a request straight to the primaries that own its data. If all its ops are keyed ops on
// known sharded tables, the request is split by key, and the replies are joined. If it names only
// shared resources on one shard, it goes there whole. Any other request is left to the ClusterMap's
// home daemon, which forwards it. Thread-safe.
class ShardRouter {
 public:
  // `cluster_map` must outlive the router.
  explicit ShardRouter(ClusterMap& cluster_map)
      : cluster_map_(cluster_map), max_message_bytes_(cluster_map.home()->max_message_bytes()) {}

  // Remembers the key and value shapes of a sharded table, and ignores any other resource.
  void NoteTable(const ResourceInfo& info);

  // Returns the rules by which ops are split, fetching them from the home daemon if it has none.
  // Returns null if that fails, and for some seconds afterwards.
  const SplitRules* Rules(absl::Time deadline);

  // Makes one blocking attempt, like Exchange, at the shards that the request concerns. Returns
  // nullopt, without sending the request, if the caller must send it to the home daemon instead.
  std::optional<absl::Status> TryDirect(Request& request, absl::Time deadline,
                                        absl::Duration grace);

 private:
  // A table's container, name and incarnation. For a draft, the scope replaces the incarnation.
  using TableKey = std::tuple<std::string, std::string, uint64_t>;

  // Returns a KeyedOp for each op, or an empty vector if any op cannot be split.
  std::vector<KeyedOp> AsKeyed(absl::Span<const Op> ops, absl::Time deadline);

  ClusterMap& cluster_map_;
  const int64_t max_message_bytes_;
  mutable std::mutex mu_;
  std::map<TableKey, KeyedOp::Layout> sharded_;  // Guarded by mu_.
  std::optional<SplitRules> rules_;              // Set once, under mu_.
  absl::Time next_rules_attempt_;                // Guarded by mu_.
};

}  // namespace tensoryard::client
