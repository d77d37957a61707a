// A shard's side of a backup or a snapshot. routing/cluster_dump.h explains the steps.
#include "absl/cleanup/cleanup.h"
#include "resources/durability/backup.h"
#include "server/cluster/replication/tasks.h"
#include "storage/backup_file.h"
#include "storage/snapshot_files.h"

namespace tensoryard::cluster {
namespace {

// A pause ends by itself after this long, so that a coordinator that stalls cannot stop writes.
constexpr std::chrono::milliseconds kLongestDumpPause(900);
constexpr std::chrono::seconds kProgressPeriod(1);

class DumpTask {
 public:
  DumpTask(const Context& context, const AdmittedTask& admitted, BlockingCall& call)
      : context_(context),
        admitted_(admitted),
        call_(call),
        dump_(context.store.context(), admitted.hold.container(), admitted.hold.undo() != 0) {}
  DumpTask(const DumpTask&) = delete;
  ~DumpTask() { Resume(); }

  absl::Status Run(const peer::Task& first) {
    if (first.has_part()) {
      part_ = {first.part().snapshot(), first.part().part()};
      TY_ASSIGN_OR_RETURN(file_, context_.store.snapshot_files().Create());
    }
    for (peer::Task task; task.step() != peer::Task::WRITE_JOURNAL;) {
      TY_ASSIGN_OR_RETURN(const bool came, call_.Read(task, /*is_timed=*/false));
      if (!came) return absl::CancelledError("the coordinator has gone");
      TY_RETURN_IF_ERROR(dump_.KeepAlive());
      if (task.step() == peer::Task::KEEP_ALIVE) continue;
      peer::TaskReply reply;
      TY_RETURN_IF_ERROR(admitted_.End(TakeStep(task.step(), reply)));
      reply.set_is_done(true);
      TY_RETURN_IF_ERROR(call_.Write(reply));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status TakeStep(peer::Task::Step step, peer::TaskReply& reply) {
    storage::FunctionSink sink(std::bind_front(&DumpTask::Emit, this));
    switch (step) {
      case peer::Task::WRITE_RESOURCES:
        TY_RETURN_IF_ERROR(dump_.WriteResources(admitted_.hash_slots, sink));
        return sink.Close();
      case peer::Task::PAUSE:
        Resume();
        context_.admission.Pause(admitted_.hold.container(),
                                 paused_until_ = Now() + kLongestDumpPause);
        return absl::OkStatus();
      case peer::Task::CUT:
        TY_RETURN_IF_ERROR(dump_.Cut());
        reply.set_is_late(Now() >= paused_until_);
        Resume();
        return absl::OkStatus();
      case peer::Task::WRITE_JOURNAL: {
        TY_ASSIGN_OR_RETURN(const int64_t count, dump_.WriteJournal(sink));
        reply.set_resource_count(count);
        TY_RETURN_IF_ERROR(sink.Close());
        if (file_ == nullptr) return absl::OkStatus();
        TY_RETURN_IF_ERROR(frames_.Close());
        reply.set_file_bytes(file_->size());
        return file_->Publish(part_);
      }
      default:
        return Invalid("there is no step %d", static_cast<int>(step));
    }
  }

  // Sends records to the coordinator, or writes them to the file and only reports progress.
  absl::Status Emit(absl::string_view records) {
    TY_RETURN_IF_ERROR(admitted_.CheckWanted());
    peer::TaskReply reply;
    if (file_ == nullptr) {
      reply.set_data(records.data(), records.size());
    } else {
      TY_RETURN_IF_ERROR(frames_.Write(records));
      if (Now() < next_progress_) return absl::OkStatus();
      next_progress_ = Now() + kProgressPeriod;
    }
    return call_.Write(reply);
  }

  void Resume() { context_.admission.Resume(admitted_.hold.container(), paused_until_); }

  const Context& context_;
  const AdmittedTask& admitted_;
  BlockingCall& call_;
  ContainerDump dump_;
  Instant paused_until_;

  // These are used only for a snapshot.
  storage::SnapshotFiles::Part part_;
  std::unique_ptr<storage::SnapshotFiles::Writer> file_;
  storage::BackupWriter frames_{[this](const std::string& bytes) { return file_->Append(bytes); }};
  Instant next_progress_;
};

}  // namespace

absl::Status DumpInSteps(const Context& context, const peer::Task& task, BlockingCall& call) {
  TY_ASSIGN_OR_RETURN(const AdmittedTask admitted, AdmittedTask::Begin(context, task));
  admitted.wait->Watch([&call] { call.Cancel(); });
  const absl::Cleanup unwatch = [&] { admitted.wait->Watch(nullptr); };
  return DumpTask(context, admitted, call).Run(task);
}

}  // namespace tensoryard::cluster
