#include "client/cpp/call.h"

namespace tensoryard::client {

Call::Call(grpc::GenericStub& stub, const std::string& method, bool wait_for_ready) {
  context_.set_wait_for_ready(wait_for_ready);
  // The headers go out with the first request, so starting the call is no operation of its own.
  context_.set_initial_metadata_corked(true);
  stream_ = stub.PrepareCall(&context_, method, &queue_);
  stream_->StartCall(nullptr);
}

Call::~Call() {
  context_.TryCancel();
  Await(absl::InfiniteFuture());
  queue_.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (queue_.Next(&tag, &ok)) continue;
}

bool Call::Await(absl::Time deadline) {
  for (; pending_ > 0; --pending_) {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(deadline)) !=
        grpc::CompletionQueue::GOT_EVENT) {
      return false;
    }
    if (tag == &incoming_) {
      reading_ = false;
      failed_ |= !ok;
    }
  }
  return true;
}

void Call::StartRead() {
  if (reading_ || failed_) return;
  reading_ = true;
  ++pending_;
  stream_->Read(&incoming_, &incoming_);
}

absl::Status Call::Exchange(const grpc::ByteBuffer& request, bool last, absl::Time deadline,
                            grpc::ByteBuffer& reply) {
  ++pending_;
  stream_->Write(request, last ? grpc::WriteOptions().set_last_message() : grpc::WriteOptions(),
                 this);
  StartRead();
  if (!Await(deadline)) return absl::DeadlineExceededError("no reply");
  if (!failed_) {
    reply.Swap(&incoming_);
    return absl::OkStatus();
  }
  ++pending_;
  stream_->Finish(&ending_, this);
  if (!Await(deadline)) return absl::DeadlineExceededError("no status");
  if (ending_.ok()) return absl::InternalError("the call ended without a reply");
  return {static_cast<absl::StatusCode>(ending_.error_code()), ending_.error_message()};
}

bool Call::IsOpen() {
  StartRead();  // It stays pending for the next reply, unless the call has ended.
  Await(absl::UnixEpoch());
  return !failed_;
}

}  // namespace tensoryard::client
