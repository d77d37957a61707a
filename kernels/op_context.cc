#include "kernels/op_context.h"

#include <algorithm>

#include "base/await.h"
#include "resources/names.h"

namespace tensoryard {

absl::StatusOr<Shape> KnownShapeOf(const OpCall& call, absl::string_view name) {
  const auto& shape = call.attr<PartialShape>(name);
  if (shape.unknown_rank || std::count(shape.dims.begin(), shape.dims.end(), -1) > 0) {
    return Invalid("%s must be fully known, got %s", name, AttrString(shape));
  }
  return shape.dims;
}

std::optional<Tensor> OpContext::optional_input(absl::string_view name) const {
  if (const auto* tensor = std::get_if<Tensor>(&argument(name))) return *tensor;
  return std::nullopt;
}

absl::StatusOr<int64_t> OpContext::IntegerInput(absl::string_view name) const {
  const Tensor& tensor = input(name);
  if (tensor.rank() == 0 && tensor.dtype() == DType::kInt64) return tensor.values<int64_t>()[0];
  if (tensor.rank() == 0 && tensor.dtype() == DType::kInt32) return tensor.values<int32_t>()[0];
  return Invalid("%s must be an int32 or int64 scalar, got %s", name, tensor.spec());
}

absl::StatusOr<std::vector<int64_t>> OpContext::IntegersInput(absl::string_view name,
                                                              int64_t max_count) const {
  const Tensor& tensor = input(name);
  const auto widen = [](auto values) { return std::vector<int64_t>(values.begin(), values.end()); };
  if (tensor.size() <= max_count) {
    if (tensor.dtype() == DType::kInt64) return widen(tensor.values<int64_t>());
    if (tensor.dtype() == DType::kInt32) return widen(tensor.values<int32_t>());
  }
  return Invalid("%s must be int32 or int64 with at most %d element%s, got %s", name, max_count,
                 max_count == 1 ? "" : "s", tensor.spec());
}

absl::StatusOr<Handle> OpContext::NamedHandle(absl::string_view kind) const {
  return Canonical({.container = attr<std::string>("container"),
                    .name = attr<std::string>("shared_name"),
                    .scope = call().is_private ? scope() : 0},
                   kind);
}

absl::StatusOr<uint64_t> OpContext::RequireScope() const {
  if (scope() != 0) return scope();
  return absl::FailedPreconditionError(
      "a resource without a shared name is private and needs an owner: give it a name, or set the "
      "request's scope from OpenScope");
}

absl::StatusOr<int64_t> OpContext::PageBytes() const {
  const int64_t asked = attr<int64_t>("max_bytes");
  if (asked < 1) return Invalid("max_bytes must be positive, got %d", asked);
  // In the TYPED encoding, bytes can take eleven times their size, so a sixteenth always fits.
  return std::min(asked, max_message_bytes() / 16);
}

absl::Status OpContext::Continue(int64_t cost_bytes, std::function<absl::Status()> rest) {
  if (cost_bytes > kMaxInlineBytes) return RunLong(std::move(rest));
  AddCost(cost_bytes);
  const CurrentWork work(nullptr);  // This thread may be in the middle of another request's work.
  return rest();
}

absl::Status OpContext::Compute(int64_t cost_bytes,
                                std::function<absl::StatusOr<Outputs>()> compute) {
  const auto run = [this](const auto& function) {
    Finish(function());
    return absl::OkStatus();
  };
  if (cost_bytes > kMaxInlineBytes)
    return RunLong([run, compute = std::move(compute)] { return run(compute); });
  return Continue(cost_bytes, [&] { return run(compute); });
}

absl::Status OpContext::ContinueWithRows(const std::shared_ptr<Resource>& resource,
                                         const Tensor& keys, int64_t cost_bytes,
                                         std::function<absl::Status()> rest) {
  if (!resource->is_tiered()) return Continue(cost_bytes, std::move(rest));
  if (cost_bytes <= kMaxInlineBytes || ThreadPool::IsInLongTask()) pin_ = resource->TryPin(keys);
  if (pin_ != nullptr) return Continue(cost_bytes, std::move(rest));
  return LoadRows(resource, keys, [this, cost_bytes, rest = std::move(rest)] {
    return Continue(cost_bytes, rest);
  });
}

absl::Status OpContext::ComputeWithRows(const std::shared_ptr<Resource>& resource,
                                        const Tensor& keys, int64_t cost_bytes,
                                        std::function<absl::StatusOr<Outputs>()> compute) {
  if (!resource->is_tiered()) return Compute(cost_bytes, std::move(compute));
  return ContinueWithRows(resource, keys, cost_bytes, [this, compute = std::move(compute)] {
    Finish(compute());
    return absl::OkStatus();
  });
}

absl::Status OpContext::LoadRows(const std::shared_ptr<Resource>& resource, const Tensor& keys,
                                 std::function<absl::Status()> rest) {
  return RunLong([this, resource, keys, rest = std::move(rest)] {
    TY_ASSIGN_OR_RETURN(pin_, Await<absl::StatusOr<std::shared_ptr<void>>>([&](const auto& done) {
                          resource->StartLoad(keys, load_options(), done);
                        }));
    return rest();
  });
}

Resource::LoadOptions OpContext::load_options() const {
  return {.adds = call().def->adds(),
          .allocator = scratch(),
          .cancellation = is_repeated() ? nullptr : origin().cancellation};
}

absl::Status OpContext::Commit(absl::StatusOr<Write> write, std::shared_ptr<Outputs> outputs) {
  if (!write.ok()) return write.status();
  if (write->cost_bytes <= kMaxInlineBytes) AddCost(write->cost_bytes);
  write->has_rows = pin_ != nullptr;
  auto finish = [this, outputs = std::move(outputs)](const absl::Status& status) {
    if (!status.ok()) return Finish(status);
    Finish(outputs != nullptr ? std::move(*outputs) : Outputs());
  };
  Submit(*std::move(write), origin(), std::move(finish));
  return absl::OkStatus();
}

ResourceManager::OpenCallback OpContext::ReturnOpened(
    std::function<absl::Status(const Resource&)> check) {
  return [this, check = std::move(check)](absl::StatusOr<ResourceManager::Opened> opened) {
    if (!opened.ok()) return Finish(opened.status());
    const bool is_checked = check != nullptr && !opened->created;
    const absl::Status status = is_checked ? check(*opened->entry->resource) : absl::OkStatus();
    if (!status.ok()) return Finish(status);
    Finish(Outputs{opened->entry->handle});
  };
}

absl::StatusOr<Outputs> OneOutput(absl::StatusOr<Tensor> tensor) {
  if (!tensor.ok()) return tensor.status();
  Outputs outputs;
  outputs.emplace_back(*std::move(tensor));
  return outputs;
}

absl::Status ReturnHandle(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(Handle handle, ctx.NamedHandle(ctx.call().def->outputs[0].kind));
  return ctx.Return({std::move(handle)});
}

absl::Status ReturnWhetherExists(OpContext& ctx) {
  const ArgDef& input = ctx.call().def->inputs[0];
  const absl::Status found = ctx.manager().FindEntry(ctx.handle(input.name), input.kind).status();
  return found.ok() || absl::IsNotFound(found) ? ctx.Return({Tensor::Scalar(found.ok())}) : found;
}

}  // namespace tensoryard
