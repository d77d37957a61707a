#include "server/cluster/routing/cluster_dump.h"

#include "resources/durability/backup.h"

namespace tensoryard::cluster {

absl::Status ClusterDump::Ask(size_t shard, peer::Task::Step step) {
  peer::Task task;
  task.set_step(step);
  if (step == peer::Task::WRITE_JOURNAL) ending_count_ = shard + 1;
  return shards_[shard]->Send(task);
}

absl::StatusOr<peer::TaskReply> ClusterDump::AwaitStep(size_t shard, const OnData& on_data) {
  for (peer::TaskReply reply;;) {
    TY_ASSIGN_OR_RETURN(const bool came, shards_[shard]->Receive(reply));
    if (!came) return absl::UnavailableError("a shard ended its dump early");
    if (reply.is_done()) return reply;
    if (on_data != nullptr) TY_RETURN_IF_ERROR(on_data(reply.data()));
    if (Now() < kept_alive_ + std::chrono::seconds(5)) continue;
    kept_alive_ = Now();
    for (size_t other = ending_count_; other < shards_.size(); ++other)
      TY_RETURN_IF_ERROR(Ask(other, peer::Task::KEEP_ALIVE));
  }
}

absl::StatusOr<peer::TaskReply> ClusterDump::TakeStep(peer::Task::Step step,
                                                      const OnData& on_data) {
  for (size_t shard = 0; shard < shards_.size(); ++shard) TY_RETURN_IF_ERROR(Ask(shard, step));
  peer::TaskReply total;
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    TY_ASSIGN_OR_RETURN(const peer::TaskReply reply, AwaitStep(shard, on_data));
    total.set_is_late(total.is_late() || reply.is_late());
    total.set_resource_count(total.resource_count() + reply.resource_count());
    total.set_file_bytes(total.file_bytes() + reply.file_bytes());
  }
  return total;
}

absl::Status ClusterDump::CutAtOneInstant() {
  if (shards_.size() == 1) return TakeStep(peer::Task::CUT, nullptr).status();
  constexpr int kMaxAttempts = 5;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    TY_RETURN_IF_ERROR(TakeStep(peer::Task::PAUSE, nullptr).status());
    TY_ASSIGN_OR_RETURN(const peer::TaskReply cut, TakeStep(peer::Task::CUT, nullptr));
    if (!cut.is_late()) return absl::OkStatus();
  }
  return absl::UnavailableError("the shards answer too slowly to agree on one instant");
}

absl::StatusOr<int64_t> ClusterDump::WriteTo(storage::ByteSink& sink, MemoryBudget& budget) {
  int64_t count = 0;
  for (const auto step : {peer::Task::WRITE_RESOURCES, peer::Task::WRITE_JOURNAL}) {
    const bool resumes = step == peer::Task::WRITE_JOURNAL;
    if (resumes) TY_RETURN_IF_ERROR(CutAtOneInstant());
    for (size_t shard = 0; shard < shards_.size(); ++shard) {
      if (shards_.size() > 1)
        TY_RETURN_IF_ERROR(WritePartStart(resumes ? shard + 1 : 0, budget, sink));
      TY_RETURN_IF_ERROR(Ask(shard, step));
      TY_ASSIGN_OR_RETURN(const peer::TaskReply last,
                          AwaitStep(shard, std::bind_front(&storage::ByteSink::Write, &sink)));
      count += last.resource_count();
    }
  }
  return count;
}

absl::StatusOr<peer::TaskReply> ClusterDump::WriteFiles(
    const std::function<absl::Status()>& check_wanted) {
  const auto on_progress = [&](absl::string_view) { return check_wanted(); };
  TY_RETURN_IF_ERROR(TakeStep(peer::Task::WRITE_RESOURCES, on_progress).status());
  TY_RETURN_IF_ERROR(CutAtOneInstant());
  return TakeStep(peer::Task::WRITE_JOURNAL, on_progress);
}

}  // namespace tensoryard::cluster
