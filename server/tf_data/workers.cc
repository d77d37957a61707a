#include "server/tf_data/workers.h"

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/small_file.h"
#include "base/text.h"
#include "server/tf_data/after_all.h"
#include "storage/file.h"

namespace tensoryard::tf_data {
namespace {

constexpr std::chrono::seconds kCallTimeout(5);

Dialer::Route RouteTo(const dispatch::Worker& worker) {
  return {worker.address(), worker.host(), worker.host()};
}

}  // namespace

Workers::Workers(const Host& host) : host_(host) {
  dispatch::Roster roster;
  if (!roster.ParseFromString(ReadSmallFile(path_).value_or(""))) return;
  for (const dispatch::Worker& worker : roster.workers()) Remember(worker);
}

void Workers::Save() {
  const MutexLock lock(file_mu_);
  dispatch::Roster roster;
  for (dispatch::Worker& worker : Attached()) *roster.add_workers() = std::move(worker);
  if (const absl::Status status = storage::ReplaceFile(path_, roster.SerializeAsString());
      !status.ok())
    LogWarning("cannot store the list of tf.data workers: %s", status.message());
}

void Workers::Attach(const dispatch::Worker& worker, Callback<absl::Status> done) {
  auto note = [this, worker, done = std::move(done)](const absl::Status& allowed) {
    if (!allowed.ok()) return done(allowed);
    const absl::StatusOr<bool> has_joined = Note(worker, /*is_heartbeat=*/true);
    if (has_joined.value_or(false)) {
      LogInfo("the tf.data worker %s has attached", Quote(worker.address()));
      Save();
    }
    done(has_joined.status());
  };
  host_.dialer.Check(RouteTo(worker), std::move(note));
}

void Workers::Remember(const dispatch::Worker& worker) {
  Note(worker, /*is_heartbeat=*/false).IgnoreError();
}

absl::StatusOr<bool> Workers::Note(const dispatch::Worker& worker, bool is_heartbeat) {
  const MutexLock lock(mu_);
  const bool is_new = !known_.contains(worker.address());
  if (is_new && known_.size() >= kMaxCount) {
    std::erase_if(known_, [this](const auto& entry) { return IsSilent(entry.second); });
    if (known_.size() >= kMaxCount) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "the daemon has %d workers, which is the limit", kMaxCount);
    }
  }
  Known& known = known_[worker.address()];
  const bool has_joined = is_new || known.has_failed || IsSilent(known);
  known = {is_new || is_heartbeat ? worker : known.worker, Now()};
  return has_joined;
}

void Workers::Call(const dispatch::Worker& worker, const char* method,
                   std::shared_ptr<const google::protobuf::Message> request,
                   Callback<absl::Status> done) {
  auto answered = [this, address = worker.address(), start = Now(),
                   done = std::move(done)](const absl::StatusOr<grpc::ByteBuffer*>& reply) {
    if (const MutexLock lock(mu_); !reply.ok() && known_.contains(address)) {
      // A heartbeat since the call's start shows that the worker has returned.
      if (Known& known = known_[address]; known.heard < start && !known.has_failed) {
        known.has_failed = true;
        LogWarning("the tf.data worker %s gets no new task before its next heartbeat: %s",
                   Quote(address), reply.status().message());
      }
    }
    done(reply.status());
  };
  host_.dialer.Call(RouteTo(worker), absl::StrCat("/tensorflow.data.WorkerService/", method),
                    std::move(request), Now() + kCallTimeout, nullptr, std::move(answered));
}

void Workers::Probe(std::function<void()> done) {
  const JobBook::Workers attached = Attached();
  const auto one_done =
      AfterAll(attached.size(), [done = std::move(done)](const absl::Status&) { done(); });
  for (const dispatch::Worker& worker : attached)
    Call(worker, "GetWorkerTasks", std::make_shared<tf::Nothing>(), one_done);
}

void Workers::Send(const std::vector<tf::Assignment>& tasks, std::function<void()> done) {
  const auto one_done =
      AfterAll(tasks.size(), [done = std::move(done)](const absl::Status&) { done(); });
  for (const tf::Assignment& task : tasks) {
    dispatch::Worker worker;
    if (const MutexLock lock(mu_); known_.contains(task.worker_address()))
      worker = known_[task.worker_address()].worker;
    auto request = std::make_shared<tf::NewTask>();
    *request->mutable_task() = task;
    Call(worker, "ProcessTask", std::move(request), one_done);
  }
}

JobBook::Workers Workers::Attached() const {
  JobBook::Workers attached;
  const MutexLock lock(mu_);
  for (const auto& [address, known] : known_) {
    if (!known.has_failed && !IsSilent(known)) attached.push_back(known.worker);
  }
  return attached;
}

bool Workers::IsLost(const std::string& address) const {
  const MutexLock lock(mu_);
  const auto found = known_.find(address);
  return found == known_.end() || IsSilent(found->second);
}

bool Workers::AreAllLost() const {
  const MutexLock lock(mu_);
  return std::ranges::all_of(known_, [this](const auto& entry) { return IsSilent(entry.second); });
}

absl::Status Workers::Needed(absl::StatusCode code, absl::string_view reason) const {
  return Error(code,
               "%s. TensorFlow's own workers can, but none is attached that the daemon can reach. "
               "Start one with: python -c \"import tensorflow as tf; s = "
               "tf.data.experimental.service; s.WorkerServer(s.WorkerConfig('%s')).join()\"",
               reason, host_.advertised);
}

}  // namespace tensoryard::tf_data
