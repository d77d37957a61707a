#pragma once

#include <string>

#include "server/monitor/monitored.h"

namespace tensoryard {

// In Prometheus's text format. No client can add a label's value.
std::string MetricsText(const Monitored& daemon, const Access& access);

}  // namespace tensoryard
