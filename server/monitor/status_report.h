// The data behind the status page.
#pragma once

#include <string>

#include "server/monitor/monitored.h"

namespace tensoryard {

// Returns the JSON that the status page draws. Its format is no public API. It lists only the
// containers and resources that `access` may read, and only the resources of `container` unless
// that is empty. Blocks. Call only after recovery.
std::string StatusReport(const Monitored& daemon, const AccessPtr& access,
                         const std::string& container);

}  // namespace tensoryard
