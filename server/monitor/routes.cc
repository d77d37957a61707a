#include "server/monitor/routes.h"

#include <arpa/inet.h>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "resources/names.h"
#include "server/monitor/metrics.h"
#include "server/monitor/page_files.h"
#include "server/monitor/status_report.h"

namespace tensoryard {
namespace {

HttpResponse Refuse(unsigned status, absl::string_view why) {
  return {status, absl::StrCat(why, "\n")};
}

bool NamesThisMachine(const std::string& host_and_port) {
  const std::string host = host_and_port.substr(0, host_and_port.find(':'));
  in_addr ignored = {};
  return host.empty() || host.starts_with('[') || absl::EqualsIgnoreCase(host, "localhost") ||
         inet_pton(AF_INET, host.c_str(), &ignored) == 1;
}

HttpResponse Status(const Monitored& daemon, const AccessPtr& access, const HttpRequest& request) {
  if (const absl::Status status = CheckServing(daemon.gate.phase()); !status.ok())
    return Refuse(503, status.message());
  StatusView view = {.container = request.argument("container"),
                     .name = request.argument("name"),
                     .search = request.argument("search"),
                     .is_by_memory = request.argument("order") == "memory"};
  if (!absl::SimpleAtoi(request.argument("page"), &view.page)) view.page = 1;
  if (!view.container.empty()) {
    if (const absl::Status status = CheckContainerName(view.container); !status.ok())
      return Refuse(400, status.message());
    if (const absl::Status status = access->Check(Right::kRead, view.container); !status.ok())
      return Refuse(403, status.message());
  }
  return {200, StatusReport(daemon, access, view), "application/json"};
}

HttpResponse PageFile(const std::string& path) {
  for (const auto& [name, text] : kPageFiles) {
    if (path != absl::StrCat("/page/", name)) continue;
    const char* type = path.ends_with(".js")    ? "javascript"
                       : path.ends_with(".css") ? "css"
                                                : "html";
    return {200, text, absl::StrCat("text/", type, "; charset=utf-8")};
  }
  return Refuse(404, "there is /, /metrics, /healthz and /readyz");
}

}  // namespace

HttpResponse Route(const Monitored& daemon, bool only_localhost, const HttpRequest& request) {
  const std::string& path = request.path;
  if (path == "/healthz") return {200, "ok\n"};
  if (path == "/readyz") {
    const absl::Status status = CheckServing(daemon.gate.phase());
    if (!status.ok()) return Refuse(503, status.message());
    return daemon.is_ready ? HttpResponse{200, "ok\n"}
                           : Refuse(503, "the daemon has not caught up with its shard yet");
  }

  if (only_localhost && !NamesThisMachine(request.host)) {
    return Refuse(
        403,
        "without tokens or --allow-anonymous, this answers only as localhost or an IP address");
  }
  if (request.lacks_certificate)
    return Refuse(403, "this needs a client certificate that the daemon trusts");
  const absl::StatusOr<AccessPtr> access = daemon.gate.Identify(request.authorization);
  if (!access.ok()) return Refuse(401, access.status().message());

  if (path == "/metrics")
    return {200, MetricsText(daemon, **access), "text/plain; version=0.0.4; charset=utf-8"};
  if (path == "/page/status.json") return Status(daemon, *access, request);
  return PageFile(path == "/" ? "/page/index.html" : path);
}

}  // namespace tensoryard
