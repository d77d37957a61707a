// The body of /metrics.
#pragma once

#include <string>

#include "server/monitor/monitored.h"

namespace tensoryard {

// Returns the metrics in Prometheus's text format, with only the quotas that `access` may read. No
// label's value comes from a client, so clients cannot multiply the series.
std::string MetricsText(const Monitored& daemon, const Access& access);

}  // namespace tensoryard
