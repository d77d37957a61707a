#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "resources/replication/replica.h"
#include "server/cluster/parts.h"

namespace tensoryard::cluster {

// Keeps this daemon a copy of its shard's primary, whichever that is. For one thread.
class Following {
 public:
  explicit Following(const Parts& parts);

  // Both do nothing the second time.
  void Start();
  void Stop();

  // False from when it drops its state until it has a whole copy, through restarts too.
  bool is_whole() const { return is_whole_; }
  // For after Stop, when it is promoted. Should it follow again, it starts with a copy, which drops
  // whatever it has not had acknowledged.
  void Forget();

 private:
  void Run(const std::stop_token& stop);
  absl::Status Follow(const View& view, const state::Member& primary, const std::stop_token& stop);
  absl::Status SetMarked(bool is_marked);

  const Parts parts_;
  std::unique_ptr<Replica> replica_;  // The thread's, while that runs.
  const std::string marker_;          // Exists until the copy is whole on the disk too.
  bool is_marked_;
  std::atomic<bool> is_whole_;
  std::jthread thread_;
};

}  // namespace tensoryard::cluster
