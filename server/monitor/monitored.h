// The view of the daemon that the HTTP handlers share.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "resources/durability/store.h"
#include "resources/snapshots/snapshots.h"
#include "server/access/gate.h"
#include "server/native/resource_admin.h"
#include "server/rpc/open_calls.h"
#include "wire/shared_memory/daemon_area.h"

namespace tensoryard {

// The parts of the daemon that the metrics and the status page report on.
struct Monitored {
  Store& store;
  DatasetEngine& datasets;
  const Gate& gate;
  const Activity& activity;
  const OpenCalls& calls;
  const AreaBudget& areas;
  std::vector<const WatchedFiles*> secrets;
  ResourceAdmin& admin;
  // In a cluster, false until the daemon has caught up with its shard.
  const std::atomic<bool>& is_ready;
  const Snapshots& snapshots;
  // The addresses of the TensorFlow workers that are attached.
  std::function<std::vector<std::string>()> attached_workers;
  std::string address;  // Where clients connect.
  std::chrono::system_clock::time_point started = std::chrono::system_clock::now();

  // Returns the quotas whose containers `access` may read.
  std::vector<const MemoryBudget*> QuotasFor(const Access& access) const {
    std::vector<const MemoryBudget*> visible;
    for (const auto& quota : store.manager().budget().quotas()) {
      if (access.Allows(Right::kRead, quota->pattern())) visible.push_back(quota.get());
    }
    return visible;
  }
};

inline double SecondsSince(Instant start) {
  return start == kNever ? 0 : std::chrono::duration<double>(Now() - start).count();
}

}  // namespace tensoryard
