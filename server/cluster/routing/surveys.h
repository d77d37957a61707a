#pragma once

#include <string>
#include <vector>

#include "cluster/peer.pb.h"
#include "server/cluster/core/context.h"

namespace tensoryard::cluster {

// Describes and lists what the shards hold, as one daemon would. Thread-safe. It blocks.
class Surveys {
 public:
  // What each shard has of a sharded table.
  struct Pieces {
    std::vector<ResourceInfo> infos;
    std::string definition;
    HashSlotSet lacking;  // The slots of the shards that have none.
  };

  explicit Surveys(const Context& context) : context_(context) {}

  // As the ResourceManager's.
  absl::StatusOr<ResourceInfo> Describe(const Handle& handle);
  absl::StatusOr<ContainerInfo> DescribeContainer(const std::string& container);
  absl::StatusOr<std::vector<ResourceInfo>> ListResources(const Access& access,
                                                          const std::string& container,
                                                          const Handle& after, size_t limit);
  absl::StatusOr<std::vector<ContainerInfo>> ListContainers(const Access& access,
                                                            const std::string& after, size_t limit);
  absl::StatusOr<Pieces> FindPieces(const Handle& table);

  // One shard's part in any of these. It needs no other daemon.
  absl::Status Answer(const peer::Survey& survey, peer::SurveyReply& reply) const;

 private:
  struct Reply {
    ShardCaller::Part part;
    peer::SurveyReply message;
  };

  // None while the slots have no owners, when there is nothing.
  absl::StatusOr<std::vector<Reply>> Ask(const peer::Survey& survey, const HashSlotSet& slots);

  const Context context_;
};

}  // namespace tensoryard::cluster
