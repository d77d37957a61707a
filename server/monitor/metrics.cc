#include "server/monitor/metrics.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "base/version.h"
#include "prometheus/metric_family.h"
#include "prometheus/text_serializer.h"
#include "resources/table/table.h"
#include "server/machine.h"

namespace tensoryard {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

class Families {
 public:
  // Starts a metric family. The suffix of `name` decides its type.
  Families& Of(const std::string& name, std::string help) {
    using enum prometheus::MetricType;
    const auto type = name.ends_with("_total")              ? Counter
                      : name.ends_with("_duration_seconds") ? Histogram
                                                            : Gauge;
    families_.push_back(
        {name.starts_with("process_") ? name : "tensoryard_" + name, std::move(help), type});
    return *this;
  }

  prometheus::ClientMetric& Add(double value, Labels labels = {}) {
    return families_.back().metric.emplace_back(
        prometheus::ClientMetric{.label = std::move(labels), .counter = {value}, .gauge = {value}});
  }

  std::string Text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
};

void AddActivity(const Activity& activity, Families& all) {
  const auto ops = activity.ops();
  all.Of("ops_total", "Ops that have ended, by status code.");
  for (const auto& [def, counts] : ops) {
    for (size_t code = 0; code < Activity::kCodes; ++code) {
      if (code != 0 && counts.by_code.at(code) == 0) continue;
      const std::string name = absl::StatusCodeToString(static_cast<absl::StatusCode>(code));
      all.Add(counts.by_code.at(code), {{"op", def->name}, {"code", name}});
    }
  }
  all.Of("op_duration_seconds", "The time from an op's start to its end, including any wait.");
  for (const auto& [def, counts] : ops) {
    auto& histogram =
        all.Add(0, {{"op", def->name}, {"waits", def->waits ? "true" : "false"}}).histogram;
    histogram.sample_sum = counts.nanoseconds / 1e9;
    for (size_t i = 0; i < counts.by_latency.size(); ++i) {
      histogram.sample_count += counts.by_latency.at(i);
      histogram.bucket.push_back({histogram.sample_count, i < Activity::kLatencyBounds.size()
                                                              ? Activity::kLatencyBounds.at(i)
                                                              : INFINITY});
    }
  }
  all.Of("slow_ops_total", "Ops that took longer than --slow-op-threshold.")
      .Add(activity.slow_ops());
  all.Of("bad_requests_total", "Execute requests that were refused before any op ran.")
      .Add(activity.bad_requests());
  all.Of("calls_total", "gRPC calls, by whether they were let in.");
  for (const auto& [kind, count] : activity.calls()) {
    all.Add(count, {{"method", std::string(kind.first)},
                    {"admission", absl::StatusCodeToString(kind.second)}});
  }
  all.Of("call_errors_total", "gRPC calls that failed, other than streams that were let in.");
  for (const auto& [kind, count] : activity.call_errors()) {
    all.Add(count,
            {{"method", std::string(kind.first)}, {"code", absl::StatusCodeToString(kind.second)}});
  }
}

void AddMemory(const Monitored& daemon, const Access& access, Families& all) {
  const MemoryBudget& budget = daemon.store.manager().budget();
  all.Of("memory_used_bytes", "The memory that counts toward --memory-limit.").Add(budget.used());
  all.Of("memory_limit_bytes", "The value of --memory-limit.").Add(budget.limit());
  all.Of("shared_memory_bytes",
         "The part of that memory which is shared with clients on this host.")
      .Add(daemon.areas.used());
  const std::vector<const MemoryBudget*> quotas = daemon.QuotasFor(access);
  all.Of("quota_used_bytes", "The memory that counts toward each --quota.");
  for (const MemoryBudget* quota : quotas) all.Add(quota->used(), {{"quota", quota->pattern()}});
  all.Of("quota_limit_bytes", "The value of each --quota.");
  for (const MemoryBudget* quota : quotas) all.Add(quota->limit(), {{"quota", quota->pattern()}});
}

void AddQueues(const Monitored& daemon, Families& all) {
  ResourceManager& manager = daemon.store.manager();
  const Committer::Backlog backlog = manager.committer().backlog();
  all.Of("resources", "Resources, including private ones.").Add(manager.catalog().entry_count());
  all.Of("queue_depth", "Writes that are queued or committing, and tasks that wait for a thread.");
  all.Add(backlog.writes, {{"queue", "writes"}});
  all.Add(manager.pool().short_task_count() + manager.pool().long_task_count(),
          {{"queue", "pool"}});
  all.Of("waiters", "Ops that wait for a tuple, for room or for an element.").Add(backlog.waiters);
  all.Of("oldest_waiter_seconds", "How long the oldest waiting op has waited, or 0.")
      .Add(SecondsSince(backlog.oldest_waiter));
  int64_t failed_tuples = 0;
  int64_t failed_elements = 0;
  for (const EntryPtr& entry : manager.catalog().EntriesOf(0)) {
    const bool is_dataset = entry->handle.kind == "dataset";
    if (!is_dataset && !entry->handle.kind.ends_with("ordered_map")) continue;
    (is_dataset ? failed_elements : failed_tuples) +=
        std::get<int64_t>(entry->resource->Describe().state.at("failed"));
  }
  all.Of("failed_tuples", "Tuples that staging maps have set aside after their max_attempts.")
      .Add(failed_tuples);
  all.Of("failed_elements", "Elements that jobs have set aside after their max_attempts.")
      .Add(failed_elements);
  all.Of("streams", "Open calls that count toward --max-streams.").Add(daemon.calls.size());
  all.Of("stalled_streams_total", "Calls that were ended because their client read no reply.")
      .Add(daemon.calls.dropped_count());
}

void AddTables(Families& all) {
  const Table::Counters& totals = Table::Totals();
  all.Of("table_keys_read_total",
         "Keys that finds and lookups have asked for, by whether they had a row.");
  all.Add(totals.hits, {{"result", "hit"}});
  all.Add(totals.misses, {{"result", "miss"}});
  all.Of("table_rows_dropped_total", "Rows that tables have removed by themselves.");
  all.Add(totals.evicted, {{"cause", "evicted"}});
  all.Add(totals.expired, {{"cause", "expired"}});
}

void AddJournal(const Store::Health& health, Families& all) {
  all.Of("journal_written_bytes_total", "Bytes of records written to the journal.")
      .Add(health.journal_bytes);
  all.Of("journal_syncs_total", "Syncs of the journal.").Add(health.sync_count);
  all.Of("journal_failures_total", "I/O errors of the journal.").Add(health.journal_failures);
  all.Of("journal_writable", "0 while the disk is full or has failed.")
      .Add(health.disk_problem.ok());
  all.Of("checkpoints_total", "Checkpoints taken.").Add(health.checkpoint_count);
  all.Of("disk_used_bytes", "The size of the data folder.").Add(health.disk_used_bytes);
}

void AddClusterMetrics(const v1::ClusterInfo& info, Families& all) {
  all.Of("cluster_has_lease", "0 while etcd cannot be reached.").Add(info.problem().empty());
  all.Of("cluster_etcd_writable", "0 while etcd refuses writes, or has lost some.")
      .Add(info.etcd_problem().empty());
  all.Of("cluster_slots_to_move", "Hash slots that the last rebalance or drain has yet to move.")
      .Add(info.slots_to_move());
  const auto for_each_shard = [&](const auto& value_of) {
    for (const v1::ShardInfo& shard : info.shards())
      all.Add(value_of(shard), {{"shard", shard.name()}});
  };
  all.Of("shard_slots", "The hash slots that each shard owns.");
  for_each_shard(std::mem_fn(&v1::ShardInfo::slot_count));
  all.Of("shard_term", "Each shard's term, which rises with each new primary.");
  for_each_shard(std::mem_fn(&v1::ShardInfo::term));
  all.Of("shard_stuck_daemons", "Each shard's daemons that cannot take writes or catch up.");
  for_each_shard([](const v1::ShardInfo& shard) {
    return std::ranges::count_if(
        shard.daemons(), [](const v1::DaemonInfo& daemon) { return !daemon.problem().empty(); });
  });
  all.Of("shard_daemons", "Each shard's daemons, by role.");
  for (const v1::ShardInfo& shard : info.shards()) {
    for (int role = v1::DaemonInfo::PRIMARY; role <= v1::DaemonInfo::Role_MAX; ++role) {
      all.Add(std::ranges::count(shard.daemons(), role, &v1::DaemonInfo::role),
              {{"shard", shard.name()},
               {"role", absl::AsciiStrToLower(v1::DaemonInfo::Role_Name(role))}});
    }
  }
}

void AddProcess(const Monitored& daemon, Families& all) {
  const ProcessUse use = MeasureProcess();
  all.Of("process_resident_memory_bytes", "Resident memory.").Add(use.resident_bytes);
  all.Of("process_threads", "Threads.").Add(use.threads);
  all.Of("process_open_fds", "Open descriptors.").Add(use.descriptors);
  all.Of("process_cpu_seconds_total", "User and system time.").Add(use.cpu_seconds);
  all.Of("process_start_time_seconds", "When the daemon started, in seconds since 1970.")
      .Add(std::chrono::system_clock::to_time_t(daemon.started));
}

}  // namespace

std::string MetricsText(const Monitored& daemon, const Access& access) {
  const Phase phase = daemon.gate.phase();
  Families all;
  all.Of("build_info", "Always 1. The label has the version.").Add(1, {{"version", kVersion}});
  all.Of("serving", "As /readyz: 0 while it recovers, first catches up or stops.")
      .Add(phase == Phase::kServing && daemon.is_ready);
  all.Of("secrets_stale",
         "1 while the token file or the TLS files are bad, and older ones are in force.")
      .Add(std::ranges::any_of(daemon.secrets, &WatchedFiles::is_stale));
  AddActivity(daemon.activity, all);
  AddMemory(daemon, access, all);
  AddQueues(daemon, all);
  AddTables(all);
  if (phase != Phase::kRecovering) AddJournal(daemon.store.health(), all);
  if (phase != Phase::kRecovering && !daemon.admin.cluster_name().empty())
    AddClusterMetrics(daemon.admin.DescribeCluster().value(), all);
  AddProcess(daemon, all);
  return all.Text();
}

}  // namespace tensoryard
