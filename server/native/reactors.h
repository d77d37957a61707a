// The calls of the native door that outlive their handler. Each reactor deletes itself.
#pragma once

#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "server/native/execute_request.h"
#include "tensoryard/v1/service.pb.h"

namespace tensoryard {

grpc::ServerUnaryReactor* StartExecute(const Backend& backend, AccessPtr access,
                                       grpc::CallbackServerContext& context,
                                       const grpc::ByteBuffer& request, grpc::ByteBuffer& response);

// It checks the token again for each request, so that a token that is withdrawn ends the stream.
grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* StartExecuteStream(
    const Backend& backend, grpc::CallbackServerContext& context);

grpc::ServerWriteReactor<v1::OpenScopeResponse>* StartScope(const Backend& backend,
                                                            grpc::CallbackServerContext& context);

}  // namespace tensoryard
