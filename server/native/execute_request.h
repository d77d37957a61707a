#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "grpcpp/support/byte_buffer.h"
#include "kernels/executor.h"
#include "server/native/backend.h"
#include "wire/framing.h"

namespace tensoryard {

// One ExecuteRequest, from its bytes to those of its reply.
class ExecuteRequest {
 public:
  struct Reply {
    // An ExecuteResponse, which also tells of a failure. A ByteBuffer itself can only be copied.
    std::unique_ptr<grpc::ByteBuffer> message = std::make_unique<grpc::ByteBuffer>();
    absl::Status status;
    std::optional<size_t> failed_op;
    // Its client sends it again if the stream ends in place of this, so one that is ending does.
    bool may_be_put_off = false;
  };

  ExecuteRequest(const Backend& backend, AccessPtr access)
      : backend_(backend), access_(std::move(access)) {}
  // For one that has come within another message, which must outlive this.
  ExecuteRequest(const Backend& backend, AccessPtr access, v1::ExecuteRequest& proto,
                 absl::StatusOr<Attachments> attachments)
      : backend_(backend),
        access_(std::move(access)),
        proto_(proto),
        attachments_(std::move(attachments)) {}

  // Consumes `bytes`. A failure here leaves nothing to run or to tag a reply with.
  absl::Status Parse(grpc::ByteBuffer& bytes);
  // It copies what it keeps.
  absl::Status Parse(const Tensor& bytes);

  uint64_t tag() const { return proto_.tag(); }
  bool is_cancel() const { return proto_.cancel(); }
  // Whether it has an op that can wait for others, or one that does not run as a read.
  bool waits() const {
    return HasOpThat([](const OpDef& def) { return def.waits; });
  }
  bool writes() const {
    return HasOpThat([](const OpDef& def) { return !def.runs_as_read(); });
  }

  // The earlier of the request's own timeout and its call's `deadline`.
  std::shared_ptr<Cancellation> MakeCancellation(
      std::chrono::system_clock::time_point deadline) const;

  // Calls `done` once, possibly before returning. This object need not live that long. `adjust`
  // sees the ops before they run.
  void Run(std::shared_ptr<const Cancellation> cancellation, Callback<Reply> done,
           const std::function<void(OpList&)>& adjust = nullptr);

 private:
  bool HasOpThat(bool (*trait)(const OpDef&)) const;
  Allocator allocator() const { return ForRequests(backend_.manager.budget()); }
  absl::Status Bind(OpList& list, std::optional<size_t>& failed_op);
  absl::Status BindOp(const v1::Op& op, std::vector<OpCall>& calls);
  absl::StatusOr<Tensor> DecodeTensor(const v1::Tensor& tensor);
  absl::StatusOr<OpCall::Input> DecodeInput(const v1::Input& input);

  const Backend& backend_;
  const AccessPtr access_;
  InlineArena arena_;
  v1::ExecuteRequest& proto_ = arena_.Make<v1::ExecuteRequest>();
  absl::StatusOr<Attachments> attachments_;
  absl::flat_hash_set<uint32_t> used_attachments_;
};

}  // namespace tensoryard
