#pragma once

#include <atomic>
#include <string>

#include "resources/access/access.h"
#include "server/access/tokens.h"
#include "server/access/watched_files.h"
#include "server/monitor/activity.h"

namespace grpc {
class ServerContextBase;
}

namespace tensoryard {

enum class Phase { kRecovering, kServing, kStopping };

// UNAVAILABLE unless it is kServing.
absl::Status CheckServing(Phase phase);

// Where every call of a door learns who is calling. Thread-safe.
class Gate {
 public:
  // Callers show one of `tokens` or, if that is null, all get `everyone`. The first three must
  // outlive the gate.
  Gate(const std::atomic<Phase>& phase, Activity& activity, const Watched<Tokens>* tokens,
       absl::StatusOr<AccessPtr> everyone = Access::Unrestricted())
      : phase_(phase), activity_(activity), tokens_(tokens), everyone_(std::move(everyone)) {}

  // The gate of the services that a cluster's daemons have for each other.
  Gate ForPeers() const {
    Gate gate = *this;
    gate.is_for_peers_ = true;
    return gate;
  }

  // The call's metadata `authorization`.
  static absl::string_view AuthorizationOf(const grpc::ServerContextBase& context);

  // From "Bearer TOKEN", by the tokens that are in force now. Otherwise UNAUTHENTICATED.
  absl::StatusOr<AccessPtr> Identify(absl::string_view authorization) const;
  // Identifies and counts a call, and refuses it unless the daemon serves. `method` must last
  // forever, as __func__ does.
  absl::StatusOr<AccessPtr> Admit(absl::string_view authorization, absl::string_view method,
                                  bool even_in_recovery = false) const;

  Phase phase() const { return phase_; }
  bool has_tokens() const { return tokens_ != nullptr; }
  // Counts and logs a call that has failed, whether or not it was let in.
  void NoteEnd(const grpc::ServerContextBase& context, absl::string_view method,
               const absl::Status& status) const;

 private:
  const std::atomic<Phase>& phase_;
  Activity& activity_;
  const Watched<Tokens>* const tokens_;
  const absl::StatusOr<AccessPtr> everyone_;
  bool is_for_peers_ = false;
};

}  // namespace tensoryard
