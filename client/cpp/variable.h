// The client of a variable.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "client/cpp/resource.h"

namespace tensoryard::client {

// The parts of a NumPy index: `v[1:3, ::2, -1]` is `{Range{1, 3}, Range{.step = 2}, -1}`.
struct Range {
  std::optional<int64_t> begin = {};
  std::optional<int64_t> end = {};
  int64_t step = 1;
};
struct Ellipsis {};
struct NewAxis {};
using Slice = std::vector<std::variant<int64_t, Range, Ellipsis, NewAxis>>;

// A tensor on the daemon. Container::OpenVariable gives one. Each call is atomic: a read never sees
// half a write. Reads and Assign take any size; the other calls must fit the message limit.
class Variable : public Resource {
 public:
  DType dtype() const { return dtype_; }
  absl::StatusOr<Shape> GetShape(const CallOptions& options = {}) const;

  absl::StatusOr<Tensor> Read(const CallOptions& options = {}) const;
  // Reads part of the variable. Only that part crosses the network.
  absl::StatusOr<Tensor> ReadSlice(const Slice& slice, const CallOptions& options = {}) const;
  // The rows at int32 or int64 `indices`.
  absl::StatusOr<Tensor> Gather(const Tensor& indices, const CallOptions& options = {}) const;

  // These three take a value of the variable's shape.
  absl::Status Assign(const Tensor& value, const CallOptions& options = {}) const;
  absl::Status AssignAdd(const Tensor& value, const CallOptions& options = {}) const;
  absl::Status AssignSub(const Tensor& value, const CallOptions& options = {}) const;
  // `value` is broadcast to the slice.
  absl::Status AssignSlice(const Slice& slice, const Tensor& value,
                           const CallOptions& options = {}) const;
  // Adds updates[i] to row indices[i]. Repeated indices all count.
  absl::Status ScatterAdd(const Tensor& indices, const Tensor& updates,
                          const CallOptions& options = {}) const;

  // These return the calls above as ops, to send several in one round trip with Client::Execute.
  Op ReadOp() const;
  Op ReadSliceOp(const Slice& slice) const;
  Op AssignOp(const Tensor& value) const;
  Op AssignAddOp(const Tensor& value) const;
  Op AssignSliceOp(const Slice& slice, const Tensor& value) const;
  // An op that is ABORTED unless the variable holds exactly `value`, for Container::Transact.
  Op ExpectOp(const Tensor& value) const;

 private:
  friend class Container;

  Variable(std::shared_ptr<Connection> connection, Handle handle, DType dtype)
      : Resource(std::move(connection), std::move(handle)), dtype_(dtype) {}

  bool FitsOneMessage(const Tensor& value) const;
  absl::Status Upload(const Tensor& value, bool keep_existing, const CallOptions& options) const;
  // Runs `read`, and again in pages if its output outgrows one message.
  absl::StatusOr<Tensor> Download(Op read, const CallOptions& options) const;

  DType dtype_;
};

}  // namespace tensoryard::client
