// Maps the paths of --http to the health checks, the metrics and the status page.
#pragma once

#include "server/monitor/http_server.h"
#include "server/monitor/monitored.h"

namespace tensoryard {

// Answers one request. /healthz and /readyz need no token. With `only_localhost`, all other paths
// require the Host header to be localhost or an IP address. That prevents DNS rebinding, in which a
// web site points its own name at the loopback address to read the page.
HttpResponse Route(const Monitored& daemon, bool only_localhost, const HttpRequest& request);

}  // namespace tensoryard
