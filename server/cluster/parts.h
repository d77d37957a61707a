#pragma once

#include "resources/durability/store.h"
#include "server/cluster/admission.h"
#include "server/cluster/directory.h"
#include "server/cluster/peers.h"

namespace tensoryard::cluster {

// What every part of a daemon's life in its cluster works with. All of it outlives them.
struct Parts {
  const Settings& settings() const { return directory.settings(); }
  const std::string& shard() const { return settings().shard; }

  Store& store;
  ResourceManager& manager;
  Directory& directory;
  Admission& admission;
  Peers& peers;
  int64_t max_message_bytes;
};

}  // namespace tensoryard::cluster
