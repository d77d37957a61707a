#pragma once

#include "resources/durability/store.h"
#include "server/cluster/core/admission.h"
#include "server/cluster/core/shard_caller.h"
#include "server/cluster/membership/directory.h"

namespace tensoryard::cluster {

// The objects that the replication and routing classes share. They outlive those classes.
struct Context {
  const Settings& settings() const { return directory.settings(); }
  const std::string& shard() const { return settings().shard; }

  Store& store;
  ResourceManager& manager;
  Directory& directory;
  Admission& admission;
  ShardCaller& shards;
  int64_t max_message_bytes;
};

}  // namespace tensoryard::cluster
