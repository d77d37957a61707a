// Authenticates incoming calls, and refuses them while the daemon starts or stops.
#pragma once

#include <atomic>

#include "resources/access/access.h"
#include "server/access/tokens.h"
#include "server/access/watched_files.h"
#include "server/monitor/activity.h"

namespace grpc {
class ServerContextBase;
}

namespace tensoryard {

enum class Phase { kRecovering, kServing, kStopping };

// Returns UNAVAILABLE unless `phase` is kServing.
absl::Status CheckServing(Phase phase);

// The check that a call passes before its request is parsed. A gate turns the caller's bearer token
// into an Access, the caller's rights, and counts the call for the metrics. It does not check those
// rights against the request; the handler or the executor does. Thread-safe.
class Gate {
 public:
  // Callers must present one of `tokens`. If `tokens` is null, every caller gets `everyone`, which
  // may be an error that refuses them all. `phase`, `activity` and `tokens` must outlive the gate.
  Gate(const std::atomic<Phase>& phase, Activity& activity, const Watched<Tokens>* tokens,
       absl::StatusOr<AccessPtr> everyone = Access::Unrestricted())
      : phase_(phase), activity_(activity), tokens_(tokens), everyone_(std::move(everyone)) {}

  // Returns a copy for the services that a cluster's daemons call on each other. If the daemon has
  // tokens, the copy accepts only those with admin:*.
  Gate ForPeers() const {
    Gate gate = *this;
    gate.is_for_peers_ = true;
    return gate;
  }

  // Returns the call's `authorization` metadata, or "" if it has none.
  static absl::string_view AuthorizationOf(const grpc::ServerContextBase& context);
  // The client's address, without the marks of gRPC's own notation.
  static std::string PeerOf(const grpc::ServerContextBase& context);

  // Looks up "Bearer TOKEN" among the current tokens. Returns UNAUTHENTICATED if the token is
  // missing or unknown.
  absl::StatusOr<AccessPtr> Identify(absl::string_view authorization) const;
  // Identifies the caller and counts the call. Returns UNAVAILABLE while the daemon is stopping,
  // and while it is recovering unless `even_in_recovery`. `method` is kept, so it must be a
  // literal.
  absl::StatusOr<AccessPtr> Admit(absl::string_view authorization, absl::string_view method,
                                  bool even_in_recovery = false) const;

  Phase phase() const { return phase_; }
  bool has_tokens() const { return tokens_ != nullptr; }
  // Counts and logs a failed call, whether or not it was admitted. Does nothing if `status` is OK.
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
