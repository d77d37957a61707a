#pragma once

#include <string>
#include <vector>

#include "cluster/peer.pb.h"
#include "server/cluster/core/context.h"

namespace tensoryard::cluster {

// Describes and lists resources and containers across the cluster, by asking the shards and merging
// their answers into what a single daemon would say. Thread-safe. All methods but Answer block on
// other daemons, and fail with UNAVAILABLE if a shard does not serve within three leases.
class Surveys {
 public:
  // The pieces of a sharded table: one for each shard that has its share of the rows.
  struct Pieces {
    std::vector<ResourceInfo> infos;
    // The table's encoded spec, from which a missing piece can be made.
    std::string definition;
    HashSlotSet lacking;  // The hash slots of the shards that have no piece.
  };

  explicit Surveys(const Context& context) : context_(context) {}

  // These four behave like the ResourceManager's methods, for the whole cluster.
  absl::StatusOr<ResourceInfo> Describe(const Handle& handle);
  absl::StatusOr<ContainerInfo> DescribeContainer(const std::string& container);
  absl::StatusOr<std::vector<ResourceInfo>> ListResources(const Access& access,
                                                          const std::string& container,
                                                          const Handle& after, size_t limit);
  absl::StatusOr<std::vector<ContainerInfo>> ListContainers(const Access& access,
                                                            const std::string& after, size_t limit);
  absl::StatusOr<Pieces> FindPieces(const Handle& table);

  // Handles the peer service's Survey: answers for this shard alone, and calls no other daemon.
  absl::Status Answer(const peer::Survey& survey, peer::SurveyReply& reply) const;

 private:
  struct Reply {
    ShardCaller::Part part;
    peer::SurveyReply message;
  };

  // Sends `survey` to the owners of `hash_slots`. Returns no replies while the hash slots are
  // unassigned, since the cluster is then empty.
  absl::StatusOr<std::vector<Reply>> Ask(const peer::Survey& survey, const HashSlotSet& hash_slots);

  const Context context_;
};

}  // namespace tensoryard::cluster
