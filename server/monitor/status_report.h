#pragma once

#include <string>

#include "server/monitor/monitored.h"

namespace tensoryard {

// The JSON that the status page draws, which is private to the two. It has what `access` may read,
// of one container unless that is empty. It blocks, and is for a daemon that has recovered.
std::string StatusReport(const Monitored& daemon, const AccessPtr& access,
                         const std::string& container);

}  // namespace tensoryard
