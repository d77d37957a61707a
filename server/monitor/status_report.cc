#include "server/monitor/status_report.h"

#include <algorithm>
#include <numeric>

#include "base/await.h"
#include "base/text.h"
#include "base/version.h"
#include "kernels/executor.h"
#include "nlohmann/json.hpp"
#include "server/machine.h"

namespace tensoryard {
namespace {

using Json = nlohmann::json;

// These limits bound the work that an open status page causes with each refresh.
constexpr size_t kMaxContainers = 100;
constexpr size_t kMaxResources = 500;
constexpr int kMaxDetailed = 24;
constexpr int64_t kMaxFeaturesRead = 256;
constexpr int64_t kMaxRowsShown = 8;  // Features of a stream, or jobs of a dataset.
constexpr int kQuantileSteps = 100;
constexpr size_t kMaxAttrBytes = 120;

Json AttrsJson(const Attrs& attrs) {
  Json json = Json::object();
  for (const auto& [name, value] : attrs) {
    if (const auto* number = std::get_if<int64_t>(&value)) {
      json[name] = *number;
    } else if (const auto* text = std::get_if<std::string>(&value)) {
      json[name] = std::string(Truncate(*text, kMaxAttrBytes));
    } else {
      json[name] = std::string(Truncate(AttrString(value), kMaxAttrBytes));
    }
  }
  return json;
}

// Runs an ordinary op with the viewer's rights.
absl::StatusOr<TensorList> RunOp(const Monitored& daemon, const AccessPtr& access,
                                 const std::string& op, std::vector<OpCall::Input> inputs) {
  TY_ASSIGN_OR_RETURN(const OpDef* def, FindOp(op));
  OpList list = {.access = access, .datasets = &daemon.datasets};
  list.calls.emplace_back(*def, op).inputs = std::move(inputs);
  const auto result = Await<OpListResult>(
      [&](const auto& done) { Execute(daemon.store.manager(), std::move(list), done); });
  TY_RETURN_IF_ERROR(result.status);
  TensorList tensors;
  for (const Value& value : result.outputs.front()) tensors.push_back(std::get<Tensor>(value));
  return tensors;
}

absl::StatusOr<Json> FeaturesOf(const Monitored& daemon, const AccessPtr& access,
                                const ResourceInfo& stream) {
  std::vector<double> probabilities;
  for (int i = 0; i <= kQuantileSteps; ++i) probabilities.push_back(1.0 * i / kQuantileSteps);
  TY_ASSIGN_OR_RETURN(const TensorList outputs,
                      RunOp(daemon, access, "QuantileStreamQuantiles",
                            {stream.handle, Tensor::Vector<double>(probabilities)}));
  const auto& names = std::get<StringList>(stream.spec.at("names"));
  const int64_t count = outputs[0].shape()[1];
  Json features = Json::array();
  for (int64_t column = 0; column < std::min(count, kMaxRowsShown); ++column) {
    Json& feature = features.emplace_back();
    feature["name"] = column < std::ssize(names) ? names[column] : std::to_string(column);
    feature["count"] = outputs[3].values<int64_t>()[column];
    for (int i = 0; i <= kQuantileSteps; ++i) {
      feature["quantiles"].push_back(outputs[0].values<double>()[i * count + column]);
    }
  }
  return features;
}

absl::StatusOr<Json> JobsOf(const Monitored& daemon, const AccessPtr& access,
                            const ResourceInfo& dataset) {
  TY_ASSIGN_OR_RETURN(const TensorList outputs,
                      RunOp(daemon, access, "DatasetJobs", {dataset.handle}));
  Json jobs = Json::array();
  for (int64_t i = 0; i < std::min(outputs[0].size(), kMaxRowsShown); ++i) {
    Json& job = jobs.emplace_back();
    job["name"] = std::string(outputs[0].values<absl::string_view>()[i]);
    size_t output = 0;
    for (const char* name : {"epoch", "acknowledged", "leased", "length"}) {
      job[name] = outputs[++output].values<int64_t>()[i];
    }
  }
  return jobs;
}

void AddResources(const Monitored& daemon, const AccessPtr& access, const std::string& container,
                  Json& report) {
  ResourceManager& manager = daemon.store.manager();
  const std::vector<ResourceInfo> infos =
      manager.ListResources(*access, container, {}, kMaxResources + 1);
  report["has_more_resources"] = infos.size() > kMaxResources;
  Json& resources = report["resources"] = Json::array();
  int detailed = 0;
  for (const ResourceInfo& info : absl::MakeSpan(infos).subspan(0, kMaxResources)) {
    Json& json = resources.emplace_back();
    json["container"] = info.handle.container;
    json["name"] = info.handle.name;
    json["kind"] = info.handle.kind;
    json["size"] = info.size;
    json["bytes"] = info.bytes;
    json["spec"] = AttrsJson(info.spec);
    json["state"] = AttrsJson(info.state);
    // A resource that was deleted since the listing gets an empty list of details.
    if (info.handle.kind == "dataset" && ++detailed <= kMaxDetailed) {
      json["jobs"] = JobsOf(daemon, access, info).value_or(Json::array());
    } else if (info.handle.kind == "quantile_stream" &&
               std::get<int64_t>(info.spec.at("features")) <= kMaxFeaturesRead &&
               ++detailed <= kMaxDetailed) {
      json["features"] = FeaturesOf(daemon, access, info).value_or(Json::array());
    }
  }
}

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
    json["errors"] = std::accumulate(counts.by_code.begin() + 1, counts.by_code.end(), uint64_t{0});
    json["by_latency"] = counts.by_latency;
  }
}

}  // namespace

std::string StatusReport(const Monitored& daemon, const AccessPtr& access,
                         const std::string& container) {
  ResourceManager& manager = daemon.store.manager();
  const Store::Health health = daemon.store.health();
  const Committer::Backlog backlog = manager.committer().backlog();
  Json report;
  report["version"] = kVersion;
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
  AddResources(daemon, access, container, report);
  return report.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace tensoryard
