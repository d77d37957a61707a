#include "server/access/gate.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/log.h"
#include "base/text.h"
#include "grpcpp/server_context.h"

namespace tensoryard {

absl::Status CheckServing(Phase phase) {
  if (phase == Phase::kServing) return absl::OkStatus();
  return absl::UnavailableError(phase == Phase::kRecovering
                                    ? "the daemon is still recovering its data"
                                    : "the daemon is stopping");
}

absl::string_view Gate::AuthorizationOf(const grpc::ServerContextBase& context) {
  const auto& metadata = context.client_metadata();
  const auto found = metadata.find("authorization");
  if (found == metadata.end()) return "";
  return {found->second.data(), found->second.size()};
}

std::string Gate::PeerOf(const grpc::ServerContextBase& context) {
  return absl::StrReplaceAll(
      context.peer(),
      {{"ipv4:", ""}, {"ipv6:", ""}, {"unix:", "a Unix socket"}, {"%5B", "["}, {"%5D", "]"}});
}

absl::StatusOr<AccessPtr> Gate::Identify(absl::string_view authorization) const {
  constexpr absl::string_view kScheme = "bearer ";
  if (tokens_ == nullptr) return everyone_;
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return absl::UnauthenticatedError(
        "this daemon needs a token, sent as \"authorization: Bearer TOKEN\"; tensoryard's clients "
        "take it from TENSORYARD_TOKEN");
  }
  AccessPtr access =
      tokens_->current()->Find(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  if (access != nullptr && is_for_peers_ && !access->Allows(Right::kAdmin, "*"))
    return absl::UnauthenticatedError(
        "this is for the cluster's daemons, whose token must have admin:*");
  if (access != nullptr) return access;
  return absl::UnauthenticatedError("this daemon does not know the token, or no longer does");
}

absl::StatusOr<AccessPtr> Gate::Admit(absl::string_view authorization, absl::string_view method,
                                      bool even_in_recovery) const {
  absl::StatusOr<AccessPtr> access = Identify(authorization);
  const Phase phase = phase_;
  const bool is_excused = even_in_recovery && phase == Phase::kRecovering;
  if (access.ok() && phase != Phase::kServing && !is_excused) access = CheckServing(phase);
  activity_.OnCall(method, access.status().code());
  return access;
}

void Gate::NoteEnd(const grpc::ServerContextBase& context, absl::string_view method,
                   const absl::Status& status) const {
  if (status.ok()) return;
  const AccessPtr access = Identify(AuthorizationOf(context)).value_or(nullptr);
  const std::string peer = PeerOf(context);
  activity_.OnCallError({method, access.get(), peer}, status);
  if (!ShouldLog(LogLevel::kDebug)) return;
  LogDebug("%s from %s failed with %s: %s", method, peer, absl::StatusCodeToString(status.code()),
           Printable(status.message()));
}

}  // namespace tensoryard
