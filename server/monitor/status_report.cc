#include "server/monitor/status_report.h"

#include "base/version.h"
#include "server/machine.h"

namespace tensoryard {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxContainers = 100;
constexpr size_t kMaxSnapshots = 24;

void AddContainers(const Monitored& daemon, const Access& access, Json& report) {
  const std::vector<ContainerInfo> infos =
      daemon.store.manager().ListContainers(access, "", kMaxContainers + 1);
  report["has_more_containers"] = infos.size() > kMaxContainers;
  Json& containers = report["containers"] = Json::array();
  for (const ContainerInfo& info : absl::MakeSpan(infos).subspan(0, kMaxContainers)) {
    Json& json = containers.emplace_back();
    json["name"] = info.name;
    json["resources"] = info.resource_count;
    json["bytes"] = info.bytes;
    json["durability"] = std::string(DurabilityName(info.durability));
  }
  Json& quotas = report["quotas"] = Json::array();
  for (const MemoryBudget* quota : daemon.QuotasFor(access)) {
    Json& json = quotas.emplace_back();
    json["pattern"] = quota->pattern();
    json["used"] = quota->used();
    json["limit"] = quota->limit();
  }
}

void AddCluster(const v1::ClusterInfo& info, Json& report) {
  Json& cluster = report["cluster"];
  cluster["name"] = info.name();
  cluster["address"] = info.address();
  cluster["slots_to_move"] = info.slots_to_move();
  cluster["activity"] = info.activity();
  cluster["problem"] = info.problem();
  Json& notes = cluster["notes"] = Json::array();
  if (!info.etcd_problem().empty()) notes.push_back(info.etcd_problem());
  Json& shards = cluster["shards"] = Json::array();
  for (const v1::ShardInfo& shard : info.shards()) {
    Json& json = shards.emplace_back();
    json["name"] = shard.name();
    json["term"] = shard.term();
    json["slots"] = shard.slot_count();
    json["planned_slots"] = shard.planned_slot_count();
    json["drained"] = shard.drained();
    Json& daemons = json["daemons"] = Json::array();
    if (!shard.problem().empty())
      notes.push_back("Shard " + shard.name() + " has no primary: " + shard.problem());
    for (const v1::DaemonInfo& daemon : shard.daemons()) {
      daemons.push_back(
          {{"address", daemon.address()}, {"role", v1::DaemonInfo::Role_Name(daemon.role())}});
      if (!daemon.problem().empty()) notes.push_back(daemon.address() + ": " + daemon.problem());
    }
  }
}

void AddOps(const Activity& activity, Json& report) {
  report["latency_bounds"] = Activity::kLatencyBounds;
  Json& ops = report["ops"] = Json::object();
  for (const auto& [def, counts] : activity.ops()) {
    Json& json = ops[def->name];
    json["waits"] = def->waits;
    uint64_t errors = 0;
    for (size_t code = 0; code < Activity::kCodes; ++code) {
      if (IsFailure(static_cast<absl::StatusCode>(code), def->waits))
        errors += counts.by_code.at(code);
    }
    json["errors"] = errors;
    json["by_latency"] = counts.by_latency;
  }
}

// Clients ask whether a resource exists before they create it. So its absence is shown only while
// it lasts and a client keeps asking.
bool IsPastProbe(const Monitored& daemon, const FailureLog::Entry& entry) {
  constexpr double kShownSeconds = 60;
  return entry.op == "DescribeResource" && entry.code == absl::StatusCode::kNotFound &&
         (SecondsSince(entry.latest) > kShownSeconds ||
          !absl::IsNotFound(daemon.store.manager().FindEntry(entry.subject).status()));
}

void AddFailures(const Monitored& daemon, const Access& access, const StatusView& view,
                 Json& report) {
  Json& failures = report["failures"] = Json::array();
  for (const FailureLog::Entry& entry : daemon.activity.failures().VisibleTo(access)) {
    const Handle& subject = entry.subject;
    if (!view.name.empty() && (subject.container != view.container || subject.name != view.name))
      continue;
    if (IsPastProbe(daemon, entry)) continue;
    failures.push_back({{"op", entry.op},
                        {"resource", subject.name.empty() ? subject.container
                                                          : subject.container + "/" + subject.name},
                        {"code", absl::StatusCodeToString(entry.code)},
                        {"message", entry.message},
                        {"sender", entry.sender},
                        {"seconds", SecondsSince(entry.latest)},
                        {"count", entry.count}});
  }
}

// Latest first.
void AddSnapshots(const Snapshots& snapshots, const Access& access, const StatusView& view,
                  Json& report) {
  const std::vector<v1::SnapshotInfo> infos = snapshots.Known();
  Json rows = Json::array();
  size_t total = 0;
  for (auto info = infos.rbegin(); info != infos.rend(); ++info) {
    if (!view.container.empty() && info->container() != view.container) continue;
    if (!access.Allows(Right::kRead, info->container()) || ++total > kMaxSnapshots) continue;
    rows.push_back({{"container", info->container()},
                    {"name", info->name()},
                    {"time_micros", info->time_micros()},
                    {"resources", info->resource_count()},
                    {"bytes", info->file_bytes()}});
  }
  report["snapshots"] = {{"rows", rows}, {"total", total}};
}

}  // namespace

std::string StatusReport(const Monitored& daemon, const AccessPtr& access, const StatusView& view) {
  ResourceManager& manager = daemon.store.manager();
  const Store::Health health = daemon.store.health();
  const Committer::Backlog backlog = manager.committer().backlog();
  Json report;
  report["version"] = kVersion;
  report["address"] = daemon.address;
  report["has_tokens"] = daemon.gate.has_tokens();
  report["started"] = std::to_string(daemon.started.time_since_epoch().count());
  report["uptime"] =
      std::chrono::duration<double>(std::chrono::system_clock::now() - daemon.started).count();
  AddOps(daemon.activity, report);
  report["memory_used"] = manager.budget().used();
  report["memory_limit"] = manager.budget().limit();
  report["resident"] = MeasureProcess().resident_bytes;
  report["disk_used"] = health.disk_used_bytes;
  report["disk_problem"] = std::string(health.disk_problem.message());
  report["waiters"] = backlog.waiters;
  report["oldest_waiter"] = SecondsSince(backlog.oldest_waiter);
  report["streams"] = daemon.calls.size();
  if (const auto cluster = daemon.admin.DescribeCluster(); cluster.ok())
    AddCluster(*cluster, report);
  AddContainers(daemon, *access, report);
  report["workers"] = daemon.attached_workers();
  AddFailures(daemon, *access, view, report);
  AddSnapshots(daemon.snapshots, *access, view, report);
  AddResources(daemon, access, view, report);
  return report.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace tensoryard
