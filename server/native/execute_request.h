// Runs a native request. Execute, ExecuteStream and SocketExecute all use this.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "grpcpp/support/byte_buffer.h"
#include "kernels/executor.h"
#include "server/native/backend.h"
#include "wire/framing.h"

namespace tensoryard {

// Takes one v1::ExecuteRequest from its bytes to the bytes of its reply: Parse decodes it, and Run
// binds its ops, hands them to the executor and encodes the result. Use each object once, from one
// thread.
class ExecuteRequest {
 public:
  struct Reply {
    // The serialized ExecuteResponse, which also reports any failure. It is held by pointer because
    // a ByteBuffer cannot be moved.
    std::unique_ptr<grpc::ByteBuffer> message = std::make_unique<grpc::ByteBuffer>();
    absl::Status status;
    std::optional<size_t> failed_op;
    // True if a request with an id failed with UNAVAILABLE. A stream that is ending omits such a
    // reply, since the client resends the request when the stream ends without one.
    bool may_be_put_off = false;
  };

  // `peer` is as in Sender.
  ExecuteRequest(const Backend& backend, AccessPtr access, absl::string_view peer = "")
      : backend_(backend), access_(std::move(access)), peer_(peer) {}
  // Wraps a request that was already parsed as part of another message. Skip Parse. `proto` must
  // outlive this object.
  ExecuteRequest(const Backend& backend, AccessPtr access, v1::ExecuteRequest& proto,
                 absl::StatusOr<Attachments> attachments)
      : backend_(backend),
        access_(std::move(access)),
        proto_(proto),
        attachments_(std::move(attachments)) {}

  // Parses and clears `bytes`. After a failure the request's tag is unknown, so the caller must
  // fail the whole call instead of replying.
  absl::Status Parse(grpc::ByteBuffer& bytes);
  // Parses a copy of `bytes`, which may change meanwhile and may be freed afterwards.
  absl::Status Parse(absl::Span<const uint8_t> bytes);
  // Lets a request that only reads make its outputs in `memory`, which must last until the reply is
  // sent.
  void OfferReplyMemory(ReplyMemory& memory) { reply_memory_ = &memory; }

  uint64_t tag() const { return proto_.tag(); }
  bool is_cancel() const { return proto_.cancel(); }
  // waits: whether any op can wait for other clients. writes: whether any op does not run as a
  // read.
  bool waits() const {
    return HasOpThat([](const OpDef& def) { return def.waits; });
  }
  bool writes() const {
    return HasOpThat([](const OpDef& def) { return !def.runs_as_read(); });
  }

  // Returns a cancellation that expires at the request's own timeout or at the call's `deadline`,
  // whichever is earlier.
  std::shared_ptr<Cancellation> MakeCancellation(
      std::chrono::system_clock::time_point deadline) const;

  // Runs the ops and calls `done` once, either before returning or later on any thread. This object
  // may be destroyed as soon as Run returns. `adjust`, if set, may change the ops before they run.
  void Run(std::shared_ptr<const Cancellation> cancellation, Callback<Reply> done,
           const std::function<void(OpList&)>& adjust = nullptr);

 private:
  const v1::ExecuteRequest& with_ops() const { return known_ops_ ? *known_ops_ : proto_; }
  bool is_transaction() const { return !with_ops().transaction().empty(); }
  const auto& ops() const { return is_transaction() ? with_ops().transaction() : with_ops().ops(); }
  bool HasOpThat(bool (*trait)(const OpDef&)) const;
  Allocator allocator() const { return ForRequests(backend_.manager.budget()); }
  absl::Status Bind(OpList& list, std::optional<size_t>& failed_op);
  absl::Status BindOp(const v1::Op& op, std::vector<OpCall>& calls);
  absl::StatusOr<Tensor> DecodeTensor(const v1::Tensor& tensor);
  absl::StatusOr<OpCall::Input> DecodeInput(const v1::Input& input);

  const Backend& backend_;
  const AccessPtr access_;
  const absl::string_view peer_;
  InlineArena arena_;
  v1::ExecuteRequest& proto_ = arena_.Make<v1::ExecuteRequest>();
  std::shared_ptr<const v1::ExecuteRequest> known_ops_;  // See DecodeRequest.
  ReplyMemory* reply_memory_ = nullptr;
  absl::StatusOr<Attachments> attachments_;
  absl::flat_hash_set<uint32_t> used_attachments_;
};

}  // namespace tensoryard
