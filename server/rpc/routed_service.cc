#include "server/rpc/routed_service.h"

#include "absl/strings/str_cat.h"

namespace tensoryard {

absl::Status RoutedService::Route(UnaryCall& call, const char* method, int hash_slot,
                                  const Message& request,
                                  absl::FunctionRef<absl::Status(UnaryCall&)> handle) {
  if (routing_.router == nullptr) return handle(call);
  const auto wait = std::make_shared<Cancellation>();
  absl::StatusOr<std::unique_ptr<Router::Permit>> permit = routing_.router->Enter(hash_slot, wait);
  if (permit.ok()) {
    call.RunUnder(*std::move(permit), wait);
    return handle(call);
  }
  if (routing_.is_for_peers) return permit.status();
  TY_RETURN_IF_ERROR(call.Open(wait, /*waits=*/true));
  routing_.router->Forward(hash_slot, absl::StrCat(name_, "/", method), request, wait,
                           call.reply_bytes(), std::bind_front(&UnaryCall::End, &call));
  return call.Later();
}

}  // namespace tensoryard
