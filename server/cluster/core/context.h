#pragma once

#include "resources/durability/store.h"
#include "server/cluster/core/admission.h"
#include "server/cluster/core/shard_caller.h"
#include "server/cluster/membership/directory.h"

namespace tensoryard::cluster {

// What every part of a daemon's life in its cluster works with. All of it outlives them.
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
