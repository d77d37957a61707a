#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "cluster/etcd.pb.h"
#include "server/cluster/membership/state.h"

namespace tensoryard::cluster {

// Encodes changes to a cluster's state as etcd requests, and decodes etcd's replies. It makes no
// calls. docs/formats.md lists the keys.
class EtcdKeys {
 public:
  static constexpr uint32_t kFormatVersion = 1;

  explicit EtcdKeys(const std::string& cluster)
      : cluster_(cluster), prefix_("/tensoryard/" + cluster + "/") {}

  // The request that reads all of the cluster's keys.
  etcd::Range All() const;
  // `revision` is the one at which etcd read the keys.
  absl::StatusOr<ViewPtr> Decode(const etcd::RangeReply& reply, int64_t revision) const;

  // A transaction that replaces `seen` by `state`, unless another has been written since `seen`. It
  // writes no member's key but that of the id `self`. Win or lose, its last step reads all keys.
  etcd::Transaction Replace(const View& seen, const State& state, uint64_t self) const;
  etcd::Transaction PutFloor(const std::string& shard, const state::Position& floor) const;
  etcd::Transaction PutObjection(uint64_t member, const state::Objection& objection,
                                 int64_t lease) const;
  // A transaction that changes nothing, but that etcd refuses if it takes no writes.
  etcd::Transaction Probe() const;

 private:
  etcd::Transaction Put(const std::string& key, const std::string& value, int64_t lease) const;
  void RequireWrittenAt(int64_t revision, etcd::Transaction& transaction) const;

  const std::string cluster_;
  const std::string prefix_;
};

}  // namespace tensoryard::cluster
