// The data behind the status page.
#pragma once

#include <string>

#include "server/monitor/resource_report.h"

namespace tensoryard {

// Returns the JSON that the status page draws. Its format is no public API. It has only what
// `access` may read. Blocks. Call only after recovery.
std::string StatusReport(const Monitored& daemon, const AccessPtr& access, const StatusView& view);

}  // namespace tensoryard
