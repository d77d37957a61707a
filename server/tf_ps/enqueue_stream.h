// The stream on which an eager client sends its ops.
#pragma once

#include "server/rpc/service.h"
#include "server/tf_ps/contexts.h"

namespace tensoryard::tf_ps {

// Serves StreamingEnqueue.
ByteStream* StartEnqueueStream(Contexts& contexts, OpenCalls& calls,
                               grpc::CallbackServerContext& context, AccessPtr access);

}  // namespace tensoryard::tf_ps
