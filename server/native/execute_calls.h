// The handlers of Execute and ExecuteStream, which run ops, and of OpenScope, which keeps a
// client's private resources alive.
#pragma once

#include "server/native/backend.h"
#include "server/rpc/service.h"

namespace tensoryard {

absl::Status ServeExecute(const Backend& backend, UnaryCall& call);

// The stream checks the token again for each request, so withdrawing a token ends the stream.
ByteStream* StartExecuteStream(const Backend& backend, grpc::CallbackServerContext& context);

ByteStream* StartScope(const Backend& backend, grpc::CallbackServerContext& context);

}  // namespace tensoryard
