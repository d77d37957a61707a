// The commands cluster status, cluster rebalance, cluster drain and cluster promote.
#include <unistd.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "tensor/status.h"
#include "tensoryard/v1/cluster.pb.h"

namespace tensoryard::cli {
namespace {

std::string RoleOf(const v1::DaemonInfo& daemon) {
  return absl::AsciiStrToLower(v1::DaemonInfo::Role_Name(daemon.role()));
}

std::string DescribeRole(const v1::ShardInfo& shard, const v1::DaemonInfo& daemon) {
  std::string role = absl::StrReplaceAll(RoleOf(daemon), {{"_", " "}});
  if (daemon.role() == v1::DaemonInfo::CATCHING_UP) {
    if (!daemon.problem().empty()) role = "stuck";
    if (!shard.problem().empty()) role = "waiting";
  }
  return daemon.holds().empty() ? role : absl::StrCat(role, ", holds ", Printable(daemon.holds()));
}

Json ClusterToJson(const v1::ClusterInfo& info) {
  Json shards = Json::array();
  for (const v1::ShardInfo& shard : info.shards()) {
    Json daemons = Json::object();
    Json admin = Json::object();
    Json problems = Json::object();
    for (const v1::DaemonInfo& daemon : shard.daemons()) {
      // If two daemons share an address, emplace keeps the first: the running one is listed before
      // the one that it replaced.
      daemons.emplace(daemon.address(), RoleOf(daemon));
      if (!daemon.holds().empty()) admin[daemon.address()] = daemon.holds();
      if (!daemon.problem().empty()) problems[daemon.address()] = daemon.problem();
    }
    shards.push_back({{"name", shard.name()},
                      {"term", shard.term()},
                      {"daemons", daemons},
                      {"slot_count", shard.slot_count()},
                      {"planned_slot_count", shard.planned_slot_count()},
                      {"drained", shard.drained()},
                      {"problem", shard.problem()},
                      {"holdings", admin},
                      {"daemon_problems", problems}});
  }
  return {{"name", info.name()},
          {"shards", shards},
          {"slots_to_move", info.slots_to_move()},
          {"activity", info.activity()},
          {"problem", info.problem()},
          {"etcd_problem", info.etcd_problem()}};
}

void PrintCluster(const Context& context, const v1::ClusterInfo& info) {
  std::vector<std::vector<std::string>> rows = {{"SHARD", "SLOTS", "TERM", "DAEMON", "ROLE"}};
  for (const v1::ShardInfo& shard : info.shards()) {
    std::string slots = std::to_string(shard.slot_count());
    if (shard.planned_slot_count() != shard.slot_count())
      absl::StrAppend(&slots, " -> ", shard.planned_slot_count());
    if (shard.drained()) slots += " (drained)";
    for (const v1::DaemonInfo& daemon : shard.daemons()) {
      const bool is_first = &daemon == &shard.daemons(0);
      rows.push_back({is_first ? Printable(shard.name()) : "", is_first ? slots : "",
                      is_first ? std::to_string(shard.term()) : "", Printable(daemon.address()),
                      DescribeRole(shard, daemon)});
    }
  }
  Print(context, ClusterToJson(info), rows);
  if (context.json) return;
  for (const v1::ShardInfo& shard : info.shards()) {
    for (const v1::DaemonInfo& daemon : shard.daemons()) {
      if (!daemon.problem().empty())
        PrintColumns({{Printable(daemon.address() + ": " + daemon.problem())}});
    }
  }
  if (info.slot_shards().empty() && info.problem().empty())
    PrintColumns(
        {{"the shards that are there when the first resource is made will share the slots"}});
  if (!info.activity().empty())
    PrintColumns(
        {{absl::StrCat(info.slots_to_move(), " slots to move: ", Printable(info.activity()))}});
}

absl::Status CheckAllServe(const v1::ClusterInfo& info) {
  std::vector<std::string> problems;
  if (!info.etcd_problem().empty()) problems.push_back(info.etcd_problem());
  for (const v1::ShardInfo& shard : info.shards()) {
    if (shard.slot_count() > 0 && !shard.problem().empty())
      problems.push_back(
          absl::StrCat("shard ", shard.name(), " has no primary; ", shard.problem()));
  }
  return problems.empty() ? absl::OkStatus()
                          : absl::UnavailableError(Printable(absl::StrJoin(problems, ". Also, ")));
}

}  // namespace

absl::Status ShowCluster(const Context& context) {
  TY_ASSIGN_OR_RETURN(const v1::ClusterInfo info, context.client.DescribeCluster());
  PrintCluster(context, info);
  if (info.problem().empty()) return CheckAllServe(info);
  return Error(absl::StatusCode::kUnavailable,
               "this may be out of date, since the daemon at %s has no lease: %s",
               Printable(info.address()), Printable(info.problem()));
}

absl::Status Rebalance(const Context& context, const client::RebalanceOptions& options,
                       bool waits) {
  TY_ASSIGN_OR_RETURN(v1::ClusterInfo info, context.client.Rebalance(options));
  const int64_t planned_at = info.revision();
  const int64_t total = info.slots_to_move();
  {
    Progress progress("moving", total);
    absl::Time next_line = absl::Now();
    std::string last_line;
    while (waits && (info.revision() < planned_at || !info.activity().empty())) {
      const int64_t moved = std::max<int64_t>(total - info.slots_to_move(), 0);
      const std::string line =
          absl::StrCat(moved, " of ", total, " slots; ",
                       Printable(info.problem().empty() ? info.activity() : info.problem()));
      progress.Update(moved, absl::StrCat(moved, " of ", total, " slots"));
      // A terminal shows the progress bar, so print a line there only when the move has stalled.
      const bool is_news = isatty(STDERR_FILENO) == 0 || line == last_line;
      if (absl::Now() >= next_line) {
        if (is_news) PrintNotice(line);
        last_line = line;
        next_line = absl::Now() + absl::Seconds(5);
      }
      absl::SleepFor(absl::Milliseconds(100));
      TY_ASSIGN_OR_RETURN(info, context.client.DescribeCluster());
    }
  }
  if (waits && total > 0) PrintNotice(absl::StrCat("moved ", total, " slots"));
  PrintCluster(context, info);
  return absl::OkStatus();
}

absl::Status Promote(const Context& context, const std::string& address,
                     const std::string& accept_loss) {
  TY_ASSIGN_OR_RETURN(const v1::ClusterInfo before, context.client.DescribeCluster());
  TY_RETURN_IF_ERROR(context.client.Promote(address, {}, accept_loss));
  std::string outcome = address + " is its shard's primary";
  for (const v1::ShardInfo& shard : before.shards()) {
    for (const v1::DaemonInfo& daemon : shard.daemons()) {
      if (daemon.address() == address && !daemon.holds().empty())
        absl::StrAppend(&outcome, "; it holds ", daemon.holds());
    }
  }
  Print(context, {{"address", address}}, {{Printable(outcome)}});
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
