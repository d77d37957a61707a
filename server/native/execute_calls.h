// The calls that run ops, and the one that holds their private resources.
#pragma once

#include "server/native/backend.h"
#include "server/rpc/service.h"

namespace tensoryard {

absl::Status ServeExecute(const Backend& backend, UnaryCall& call);

// It checks the token again for each request, so that a token that is withdrawn ends the stream.
ByteStream* StartExecuteStream(const Backend& backend, grpc::CallbackServerContext& context);

ByteStream* StartScope(const Backend& backend, grpc::CallbackServerContext& context);

}  // namespace tensoryard
