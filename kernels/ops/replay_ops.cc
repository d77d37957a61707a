// The ops on a replay buffer.
#include <utility>

#include "kernels/ops/waiting_kernel.h"
#include "resources/names.h"
#include "resources/replay/replay_buffer.h"

namespace tensoryard {
namespace {

OpDef ReplayOp(const std::string& verb) {
  return OpDef("ReplayBuffer" + verb).Writes("buffer", ReplayBuffer::kKind);
}

Outputs ItemOutputs(ReplayBuffer::Items items) {
  return {std::move(items.keys), std::move(items.numbers), std::move(items.batch),
          Tensor::Scalar(items.buffer_size)};
}

absl::Status OpenReplayBuffer(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Handle handle, ctx.NamedHandle(ReplayBuffer::kKind));
  if (handle.name.empty()) return Invalid("a replay buffer needs a name");
  ReplaySpec spec = {.dtypes = ctx.attr<DTypeList>("dtypes"),
                     .names = ctx.attr<StringList>("names"),
                     .capacity = ctx.attr<int64_t>("capacity"),
                     .priority_exponent = ctx.attr<double>("priority_exponent"),
                     .min_size = ctx.attr<int64_t>("min_size"),
                     .samples_per_insert = ctx.attr<double>("samples_per_insert"),
                     .rate_slack = ctx.attr<int64_t>("rate_slack")};
  TY_RETURN_IF_ERROR(Annotate(spec.Complete(), handle.ToString()));
  auto check = [wanted = spec.ToAttrs()](const Resource& buffer) {
    return buffer.Named(CheckSameSpec(buffer.Describe().spec, wanted));
  };
  auto create = [spec = std::move(spec)](const Handle& name, WritePlan& plan) {
    return ReplayBuffer::Create(name, spec, plan.allocator());
  };
  ctx.manager().FindOrCreate(handle, std::move(create), ctx.origin(),
                             ctx.ReturnOpened(std::move(check)));
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("OpenReplayBuffer")
                   .NameAttrs()
                   .Attr("dtypes", AttrType::kDTypeList)
                   .AttrOr("names", StringList())
                   .Attr("capacity", AttrType::kInt)
                   .AttrOr("priority_exponent", 1.0)
                   .AttrOr("min_size", int64_t{1})
                   .AttrOr("samples_per_insert", 0.0)
                   .AttrOr("rate_slack", ReplaySpec::kDefaultRateSlack)
                   .PinnedOutput("buffer", ReplayBuffer::kKind)
                   .Opens()
                   .Doc("Creates a replay buffer, or opens the one of that name if all attributes "
                        "match. Sampling waits for `min_size` items. Unless `samples_per_insert` "
                        "is 0, each item allows that many samples, and adding waits while the "
                        "samples of `min_size` items and `rate_slack` more are not drawn."),
               OpenReplayBuffer);

absl::Status AddItems(OpContext& ctx) {
  return CommitOrWait<ReplayBuffer>(ctx, "buffer", [&ctx](ReplayBuffer& buffer, Outputs& outputs) {
    return buffer.Add(ctx.list_input("values"), ctx.optional_input("priorities"),
                      [&outputs](int64_t key, WritePlan& plan) {
                        plan.SetResult(outputs = {Tensor::Scalar(key)});
                      });
  });
}
TY_REGISTER_OP(ReplayOp("Add")
                   .ListInput("values")
                   .OptionalInput("priorities", DType::kFloat64)
                   .Output("first_key")
                   .Waits()
                   .Doc("Adds the items along the first axis of `values`, which has all components "
                        "in order. They get consecutive keys, and evict the oldest items beyond "
                        "the capacity. Without `priorities`, they get the highest so far, or 1. "
                        "The first add fixes the items' shapes."),
               AddItems);

absl::Status SampleItems(OpContext& ctx) {
  return CommitOrWait<ReplayBuffer>(ctx, "buffer", [&ctx](ReplayBuffer& buffer, Outputs& outputs) {
    const auto deliver = [&outputs, room = ctx.reply_room()](ReplayBuffer::Items items,
                                                             WritePlan& plan) {
      outputs = ItemOutputs(std::move(items));
      int64_t bytes = 0;
      for (const Value& output : outputs) bytes += room.bytes_of(output);
      // The items are not journaled. A retry learns only that its sample is counted, and draws
      // again.
      plan.SetResult({outputs.back()});
      return bytes <= room.bytes ? absl::OkStatus() : MessageTooLarge("reply", bytes, room.bytes);
    };
    return buffer.Sample({ctx.attr<int64_t>("count"), ctx.attr<bool>("wait"),
                          ctx.earlier_result() != nullptr, ctx.allocator(), deliver});
  });
}
TY_REGISTER_OP(ReplayOp("Sample")
                   .Frees()
                   .Attr("count", AttrType::kInt)
                   .AttrOr("wait", true)
                   .Output("keys")
                   .Output("probabilities")
                   .ListOutput("values")
                   .Output("size")
                   .Waits()
                   .Doc("Draws `count` items with replacement, each in proportion to its priority "
                        "raised to the `priority_exponent`, or uniformly if all priorities are 0. "
                        "`size` is the number of items that it drew from. Without `wait`, it is "
                        "FAILED_PRECONDITION if it would have to wait."),
               SampleItems);

absl::Status UpdateItemPriorities(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto buffer, ctx.resource<ReplayBuffer>("buffer"));
  TY_ASSIGN_OR_RETURN(auto keys,
                      buffer->Named(ctx.IntegersInput("keys", ReplayBuffer::kMaxItemsInCall)));
  return ctx.Commit(buffer->UpdatePriorities(std::move(keys), ctx.input("priorities")));
}
TY_REGISTER_OP(ReplayOp("UpdatePriorities")
                   .Frees()
                   .Input("keys", DType::kInt64)
                   .Input("priorities", DType::kFloat64)
                   .Doc("Sets the priorities of the items under `keys`, and passes over those that "
                        "are gone. If a priority is negative or not finite, nothing changes."),
               UpdateItemPriorities);

absl::Status ScanItems(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto buffer, ctx.resource<ReplayBuffer>("buffer"));
  TY_ASSIGN_OR_RETURN(const int64_t key, buffer->Named(ctx.IntegerInput("start")));
  TY_ASSIGN_OR_RETURN(const int64_t max_bytes, ctx.PageBytes());
  TY_ASSIGN_OR_RETURN(ReplayBuffer::Items items, buffer->Scan(key, max_bytes, ctx.allocator()));
  return ctx.Return(ItemOutputs(std::move(items)));
}
TY_REGISTER_OP(OpDef("ReplayBufferScan")
                   .Reads("buffer", ReplayBuffer::kKind)
                   .Input("start", DType::kInt64)
                   .AttrOr("max_bytes", int64_t{1 << 20})
                   .Output("keys")
                   .Output("priorities")
                   .ListOutput("values")
                   .Output("size")
                   .Doc("A page of the items whose keys are `start` or more, oldest first. It is "
                        "empty at the end."),
               ScanItems);

}  // namespace
}  // namespace tensoryard
