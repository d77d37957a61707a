#pragma once

#include <atomic>
#include <thread>

#include "server/cluster/following.h"
#include "server/cluster/holds.h"
#include "server/cluster/moves.h"
#include "server/cluster/standbys.h"

namespace tensoryard::cluster {

// Makes this daemon its shard's primary or a standby, as etcd has it. Thread-safe.
class Roles {
 public:
  Roles(const Parts& parts, Holds& holds) : parts_(parts), holds_(holds) {}

  void Start();
  // Steps down. The lease may be given up afterwards.
  void Stop();

  Standbys& standbys() { return standbys_; }
  Moves& moves() { return moves_; }

 private:
  void Run(const std::stop_token& stop);
  void Step(const View& view);
  void StandBy(const View& view);
  // While there is no lease, nobody can use a row.
  void HoldExpiries(bool holds);
  void TellIfPartial(const View& view);
  void Lead(uint64_t term);
  void StepDown();
  // A primary's work that may take long.
  void DoChores(const std::stop_token& stop);

  const Parts parts_;
  Holds& holds_;
  Standbys standbys_{parts_};
  Moves moves_{parts_};
  Following following_{parts_};
  uint64_t term_ = 0;  // In which it leads, if it does. The thread's.
  std::optional<std::vector<std::shared_ptr<void>>> expiry_holds_;
  std::jthread chores_;
  std::jthread thread_;
};

}  // namespace tensoryard::cluster
