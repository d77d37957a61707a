// The interface between a kernel and the code that runs it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "kernels/op_call.h"
#include "resources/resource_manager.h"

namespace tensoryard {

class DatasetEngine;
class FileRoot;

// Returns the shape attribute `name`. Fails if its rank or any of its sizes is unknown.
absl::StatusOr<Shape> KnownShapeOf(const OpCall& call, absl::string_view name);

// The hash slots for which this shard runs an op on a sharded table.
struct ShardPart {
  HashSlotSet hash_slots;
  // Whether the op's keys may include some outside `hash_slots`, which an earlier attempt has
  // written.
  bool has_other_keys = false;
};

// A kernel's view of one op: its arguments, the resources, an allocator, and the ways to finish.
// RunningOp implements it for requests, transaction.cc for the ops of a transaction, and
// Frame::Step for the nodes of a pipeline.
//
// A kernel either returns an error, or returns OK and makes sure that Finish is called exactly
// once, usually through Return, Compute or Commit. The context stays valid until Finish. The op may
// move between threads, but only one may use the context at a time. A kernel must not block the
// thread that starts it: long work goes through Compute or Continue, and waiting through Commit.
//
// Asking for an attribute or input that the op does not declare is a bug, and throws.
class OpContext {
 public:
  virtual ~OpContext() = default;

  template <typename T>
  const T& attr(absl::string_view name) const {
    return call().attr<T>(name);
  }
  absl::StatusOr<Shape> KnownShape(absl::string_view name) const {
    return KnownShapeOf(call(), name);
  }

  const Tensor& input(absl::string_view name) const { return std::get<Tensor>(argument(name)); }
  std::optional<Tensor> optional_input(absl::string_view name) const;
  const TensorList& list_input(absl::string_view name) const {
    return std::get<TensorList>(argument(name));
  }
  // An input that must be an int32 or int64 scalar.
  absl::StatusOr<int64_t> IntegerInput(absl::string_view name) const;
  // The elements of an int32 or int64 input of any shape.
  absl::StatusOr<std::vector<int64_t>> IntegersInput(absl::string_view name,
                                                     int64_t max_count) const;

  const Handle& handle(absl::string_view name) const { return std::get<Handle>(argument(name)); }
  const Handle* optional_handle(absl::string_view name) const {
    return std::get_if<Handle>(&argument(name));
  }
  template <typename Kind>
  absl::StatusOr<std::shared_ptr<Kind>> resource(absl::string_view name) const {
    TY_ASSIGN_OR_RETURN(const EntryPtr entry,
                        Resolve(manager().FindEntry(handle(name), Kind::kKind), name));
    return std::static_pointer_cast<Kind>(entry->resource);
  }
  // Every entry whose contents a kernel reads must pass through here, as those of `resource` do. In
  // a transaction, an op that only reads it gets a preview with the earlier ops' changes. `input`
  // names the input that the entry came from, if any.
  virtual absl::StatusOr<EntryPtr> Resolve(absl::StatusOr<EntryPtr> found,
                                           absl::string_view /*input*/) const {
    return found;
  }
  // The plan of the transaction that the op is part of, or null.
  virtual WritePlan* transaction() const { return nullptr; }
  // The handle of the resource that the attributes `container` and `shared_name` name.
  absl::StatusOr<Handle> NamedHandle(absl::string_view kind) const;

  // The scope that is to own a private resource; FAILED_PRECONDITION if the request has none.
  absl::StatusOr<uint64_t> RequireScope() const;
  // The size limit for one page of a paged read: the attribute `max_bytes`, lowered if necessary so
  // that the page fits a message.
  absl::StatusOr<int64_t> PageBytes() const;

  virtual const OpCall& call() const = 0;
  virtual ResourceManager& manager() const = 0;
  // UNIMPLEMENTED if datasets cannot be used in this context.
  virtual absl::StatusOr<DatasetEngine*> datasets() const {
    return absl::UnimplementedError("datasets cannot be used here");
  }
  // The daemon's --checkpoint-root. Null unless the op comes from a TensorFlow program.
  virtual const FileRoot* checkpoint_root() const { return nullptr; }
  // The cancellation, receipt and memory allowance with which the op's write is submitted.
  virtual Origin origin() const = 0;
  // The caller's access rights.
  virtual const Access& access() const { return *Access::Unrestricted(); }
  // Null unless the op is on a cluster's sharded table.
  virtual const ShardPart* part() const { return nullptr; }
  virtual bool is_in_cluster() const { return false; }
  // The allocator for outputs. It refuses a tensor that is too large for the reply.
  virtual Allocator allocator() const = 0;
  // The allocator for tensors that are not sent as they are. The reply's limit does not apply.
  Allocator scratch() const {
    Allocator unsent = allocator();
    unsent.max_reply_bytes = INT64_MAX;
    return unsent;
  }
  virtual int64_t max_message_bytes() const = 0;
  virtual ReplyRoom reply_room() const = 0;
  // In a retry, the result that the earlier attempt kept, as with WritePlan::SetResult; otherwise
  // null. If that result is the op's complete outputs, the executor returns it without running the
  // kernel. So a kernel sees only a partial result, from which it must rebuild the outputs.
  virtual const Outputs* earlier_result() const = 0;
  // Whether an earlier attempt at the request completed this op, which must then change nothing.
  virtual bool is_repeated() const { return false; }
  // Declares that the outputs are removed from their resource for good, so the reply must be sent
  // even if that exceeds the memory limit.
  virtual void MustDeliver() = 0;

  // As Committer::Submit. In a transaction, the write is only planned by the time `done` runs.
  virtual void Submit(Write write, Origin origin, Callback<absl::Status> done) {
    manager().committer().Submit(std::move(write), std::move(origin), std::move(done));
  }

  // Ends the op. The context may be gone by the time this returns.
  virtual void Finish(absl::StatusOr<Outputs> result) = 0;

  // Return, Continue, Compute and Commit finish the op, now or later. The kernel should return the
  // status that they return.

  absl::Status Return(Outputs outputs) {
    Finish(std::move(outputs));
    return absl::OkStatus();
  }
  // Runs `rest`, which has a kernel's contract: on this thread, or through RunLong if `cost_bytes`
  // exceeds kMaxInlineBytes.
  absl::Status Continue(int64_t cost_bytes, std::function<absl::Status()> rest);
  // Finishes with the result of `compute`, which runs where Continue would run it.
  absl::Status Compute(int64_t cost_bytes, std::function<absl::StatusOr<Outputs>()> compute);
  // Like Continue and Compute, but if `resource` is tiered, they first bring the rows of `keys`
  // into memory, where they stay until the op ends.
  absl::Status ContinueWithRows(const std::shared_ptr<Resource>& resource, const Tensor& keys,
                                int64_t cost_bytes, std::function<absl::Status()> rest);
  absl::Status ComputeWithRows(const std::shared_ptr<Resource>& resource, const Tensor& keys,
                               int64_t cost_bytes,
                               std::function<absl::StatusOr<Outputs>()> compute);
  // Submits `write`, and finishes when it has been applied or has failed. The op's outputs are
  // those that the write's planner left in `outputs`, or none if that is null.
  absl::Status Commit(absl::StatusOr<Write> write, std::shared_ptr<Outputs> outputs = nullptr);
  // Returns a callback that finishes the op with the opened resource's handle. `check`, if given,
  // can refuse a resource that already existed.
  ResourceManager::OpenCallback ReturnOpened(
      std::function<absl::Status(const Resource&)> check = nullptr);

 protected:
  // A value, or std::monostate for an optional input that was left out.
  const OpCall::Input& argument(absl::string_view name) const {
    return call().inputs.at(IndexOf(call().def->inputs, name));
  }

  virtual uint64_t scope() const = 0;
  // Adds to the work done on this thread, so that a long request eventually yields the thread.
  virtual void AddCost(int64_t bytes) = 0;
  // Runs `work`, which has a kernel's contract but may take long; a request's op moves to the pool
  // for it. `work` can poll CurrentWork to learn whether the op has been cancelled.
  virtual absl::Status RunLong(std::function<absl::Status()> work) = 0;
  // Sets `pin_` to a pin of the rows, and then runs `rest`, which has a kernel's contract. By
  // default, it waits for the disk through RunLong.
  virtual absl::Status LoadRows(const std::shared_ptr<Resource>& resource, const Tensor& keys,
                                std::function<absl::Status()> rest);
  Resource::LoadOptions load_options() const;

  std::shared_ptr<void> pin_;
};

// One tensor, or its error, as an op's result.
absl::StatusOr<Outputs> OneOutput(absl::StatusOr<Tensor> tensor);

// Two kernels for any kind of resource. The first returns the handle that the op's attributes name,
// and the second whether the op's first input names a resource that exists.
absl::Status ReturnHandle(OpContext& ctx);
absl::Status ReturnWhetherExists(OpContext& ctx);

}  // namespace tensoryard
