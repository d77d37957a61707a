// The TensorFlow workers that have attached to this daemon.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/tf_data/host.h"
#include "server/tf_data/job_book.h"

namespace tensoryard::tf_data {

// Knows workers by their addresses. A worker is *attached* from each of its heartbeats until a call
// to it fails, and is *lost* once it has been silent for --worker-timeout. A file in the data
// folder lists the workers, since after a restart they may take half a minute to call. Thread-safe.
class Workers {
 public:
  static constexpr size_t kMaxCount = 4096;

  explicit Workers(const Host& host);

  // Notes a heartbeat, unless the daemon may not dial the worker.
  void Attach(const dispatch::Worker& worker, Callback<absl::Status> done);
  // Counts a stored worker as attached, after a restart, a failover or a move. Its heartbeats have
  // gone elsewhere until now, so its silence means nothing.
  void Remember(const dispatch::Worker& worker);

  // Calls every attached worker, so that those that have died no longer count. Takes at most a few
  // seconds.
  void Probe(std::function<void()> done);
  // Hands out tasks. A worker that misses its task gets it with its next heartbeat.
  void Send(const std::vector<tf::Assignment>& tasks, std::function<void()> done);

  // In the order of their addresses.
  JobBook::Workers Attached() const;
  bool IsLost(const std::string& address) const;
  bool AreAllLost() const;

  // An error that gives `reason`, and the command that starts a worker.
  absl::Status Needed(absl::StatusCode code, absl::string_view reason) const;

 private:
  struct Known {
    dispatch::Worker worker;
    Instant heard;
    bool has_failed = false;
  };

  bool IsSilent(const Known& known) const { return Now() - known.heard > host_.worker_timeout; }
  // Returns whether the worker was not attached before.
  absl::StatusOr<bool> Note(const dispatch::Worker& worker, bool is_heartbeat);
  void Save();
  void Call(const dispatch::Worker& worker, const char* method,
            std::shared_ptr<const google::protobuf::Message> request, Callback<absl::Status> done);

  const Host& host_;
  const std::string path_ = host_.data_dir + "/WORKERS";
  Mutex file_mu_;
  mutable Mutex mu_;
  std::map<std::string, Known> known_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::tf_data
