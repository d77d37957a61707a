#pragma once

#include "server/monitor/http_server.h"
#include "server/monitor/monitored.h"

namespace tensoryard {

// What --http serves. With `is_local` it answers only under the machine's own names, so that no web
// site can read it by pointing a name of its own at the loopback address.
HttpResponse Route(const Monitored& daemon, bool is_local, const HttpRequest& request);

}  // namespace tensoryard
