#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "kernels/op_call.h"
#include "resources/resource_manager.h"

namespace tensoryard {

class DatasetEngine;

// What the reply can still take. An op that consumes its outputs must check before it does.
struct ReplyRoom {
  int64_t bytes = INT64_MAX;
  std::function<int64_t(const Value&)> bytes_of = [](const Value&) { return 0; };
};

// A shape attribute with every size known.
absl::StatusOr<Shape> KnownShapeOf(const OpCall& call, absl::string_view name);

// A shard's share of an op on a sharded table.
struct ShardPart {
  HashSlotSet slots;
  // Whether the op's keys may include others, which an earlier attempt has dealt with.
  bool has_other_keys = false;
};

// What a kernel sees of one op. It stays valid until Finish. Each executor subclasses it.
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
    return manager().Find<Kind>(handle(name));
  }
  // The handle that the attributes `container` and `shared_name` spell.
  absl::StatusOr<Handle> NamedHandle(absl::string_view kind) const;

  // The scope that is to own a private resource; FAILED_PRECONDITION if the request has none.
  absl::StatusOr<uint64_t> RequireScope() const;
  // The bytes that a page may take, given the attribute `max_bytes`.
  absl::StatusOr<int64_t> PageBytes() const;

  virtual const OpCall& call() const = 0;
  virtual ResourceManager& manager() const = 0;
  // Null where there is none.
  virtual DatasetEngine* datasets() const { return nullptr; }
  virtual Origin origin() const = 0;
  // The rights of whoever has asked for the op.
  virtual const Access& access() const { return *Access::Unrestricted(); }
  // Null unless the op is on a cluster's sharded table.
  virtual const ShardPart* part() const { return nullptr; }
  // For outputs: it refuses what could not be sent.
  virtual Allocator allocator() const = 0;
  // For what is not sent as it is.
  Allocator scratch() const {
    Allocator terms = allocator();
    terms.max_reply_bytes = INT64_MAX;
    return terms;
  }
  virtual int64_t max_message_bytes() const = 0;
  virtual ReplyRoom reply_room() const = 0;
  // In a retry, what the op's write gave to WritePlan::SetResult. A kernel sees it only if it is
  // not the op's whole outputs, which it must then rebuild. Otherwise null.
  virtual const Outputs* earlier_result() const = 0;
  // Whether an earlier attempt at the request got past this op, which must then change nothing.
  virtual bool is_repeated() const { return false; }
  // Says that the outputs have left their resource for good, so that they go out even if that
  // overdraws the memory limit.
  virtual void MustDeliver() = 0;

  // Ends the op. The context may be gone by the time this returns.
  virtual void Finish(absl::StatusOr<Outputs> result) = 0;

  // Each of these finishes the op, now or later, and returns what the kernel should return.

  absl::Status Return(Outputs outputs) {
    Finish(std::move(outputs));
    return absl::OkStatus();
  }
  // As `rest` does, which is like a kernel, and runs on the pool if `cost_bytes` is large.
  absl::Status Continue(int64_t cost_bytes, std::function<absl::Status()> rest);
  // With the result of `compute`, which runs on the pool if `cost_bytes` is large.
  absl::Status Compute(int64_t cost_bytes, std::function<absl::StatusOr<Outputs>()> compute);
  // Once `write` has been applied: with what its planner left in `outputs`, or with none.
  absl::Status Commit(absl::StatusOr<Write> write, std::shared_ptr<Outputs> outputs = nullptr);
  // With the handle of what was opened. `check`, if there is one, can refuse a resource that
  // already existed.
  ResourceManager::OpenCallback ReturnOpened(
      std::function<absl::Status(const Resource&)> check = nullptr);

 protected:
  // A value, or std::monostate for an optional input that was left out.
  const OpCall::Input& argument(absl::string_view name) const {
    return call().inputs.at(IndexOf(call().def->inputs, name));
  }

  virtual uint64_t scope() const = 0;
  // Counts work toward how long the request has held its thread.
  virtual void AddCost(int64_t bytes) = 0;
  // Runs `work`, which is like a kernel but may take long. It can ask CurrentWork whether to go on.
  virtual absl::Status RunLong(std::function<absl::Status()> work) = 0;
};

// One tensor, or its error, as an op's result.
absl::StatusOr<Outputs> OneOutput(absl::StatusOr<Tensor> tensor);

}  // namespace tensoryard
