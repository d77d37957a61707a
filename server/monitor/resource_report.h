// The part of the status page's data that is about resources.
#pragma once

#include <string>

#include "nlohmann/json.hpp"
#include "server/monitor/monitored.h"

namespace tensoryard {

// Which resources the viewer has asked for. An empty field leaves none out.
struct StatusView {
  std::string container;
  std::string name;
  std::string search;  // A kind, or a part of "container/name" in any case.
  bool is_by_memory = false;
  int64_t page = 1;  // Of the list of all resources.
};

// Adds one page of the list of resources, a section for each kind, and the waiting ops. Each is an
// object with the `rows` that are shown and the `total` that there are. Blocks.
void AddResources(const Monitored& daemon, const AccessPtr& access, const StatusView& view,
                  nlohmann::json& report);

}  // namespace tensoryard
