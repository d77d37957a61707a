#pragma once

#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "server/rpc/service.h"
#include "server/rpc/status_conversion.h"

namespace tensoryard {

// A stream that may enter the open calls. It leaves them and deletes itself when it is done.
class OpenStream : public ByteStream, public OpenCalls::Call {
 protected:
  OpenStream(OpenCalls& calls, grpc::CallbackServerContext& context)
      : calls_(calls), context_(context) {}

  void OnDone() override {
    calls_.Leave(*this);
    delete this;
  }

  OpenCalls& calls_;
  grpc::CallbackServerContext& context_;

 private:
  void Drop() final { context_.TryCancel(); }
};

// A stream that ends at once.
class RefusedStream final : public ByteStream {
 public:
  explicit RefusedStream(const absl::Status& status) { Finish(ToGrpc(status)); }

 private:
  void OnDone() override { delete this; }
};

}  // namespace tensoryard
