// Ops on a variable as a whole, and those that move a large one in pages.
#include <atomic>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/op_context.h"
#include "resources/names.h"
#include "resources/variable/variable.h"

namespace tensoryard {
namespace {

ResourceManager::Factory VariableFactory(Tensor value) {
  return [value = std::move(value)](const Handle& handle, WritePlan& plan) {
    return Variable::Create(handle, value, plan);
  };
}

ResourceManager::Factory HoldingZeros(DType dtype, Shape shape) {
  return [dtype, shape = std::move(shape)](const Handle& handle, WritePlan& plan) {
    return Variable::CreateZeros(handle, dtype, shape, plan);
  };
}

absl::Status CheckSpec(const Resource& resource, DType dtype, const Shape& shape) {
  const auto& variable = static_cast<const Variable&>(resource);
  const Shape actual = variable.shape();
  if (variable.dtype() == dtype && actual == shape) return absl::OkStatus();
  return variable.Reject("it exists as %s, not %s", SpecString(variable.dtype(), actual),
                         SpecString(dtype, shape));
}

TY_REGISTER_OP(OpDef("VarHandleOp")
                   .NameAttrs()
                   .Attr("dtype", AttrType::kDType)
                   .Attr("shape", AttrType::kShape)
                   .AttrOr("debug_name", "")
                   .ResourceOutput("resource", Variable::kKind)
                   .Doc("Spells a variable's name. It creates nothing, and `dtype` and `shape` "
                        "bind nothing: the first AssignVariableOp does."),
               ReturnHandle);

absl::Status OpenVariable(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Handle handle, ctx.NamedHandle(Variable::kKind));
  if (handle.name.empty()) return Invalid("a variable needs a name");
  const DType dtype = ctx.attr<DType>("dtype");
  TY_ASSIGN_OR_RETURN(const Shape shape, ctx.KnownShape("shape"));
  const std::optional<Tensor> value = ctx.optional_input("initial_value");
  if (value && (value->dtype() != dtype || value->shape() != shape)) {
    return Invalid("%s: initial_value must be %s, got %s", handle.ToString(),
                   SpecString(dtype, shape), value->spec());
  }
  ctx.manager().FindOrCreate(
      handle, value ? VariableFactory(*value) : HoldingZeros(dtype, shape), ctx.origin(),
      ctx.ReturnOpened([=](const Resource& found) { return CheckSpec(found, dtype, shape); }));
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("OpenVariable")
                   .NameAttrs()
                   .Attr("dtype", AttrType::kDType)
                   .Attr("shape", AttrType::kShape)
                   .OptionalInput("initial_value")
                   .PinnedOutput("resource", Variable::kKind)
                   .Opens()
                   .Doc("Creates a variable that holds `initial_value`, or zeros. If it exists "
                        "with this dtype and shape it is opened, and keeps its value. The handle "
                        "is pinned to its incarnation."),
               OpenVariable);

absl::Status Assign(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Handle handle, Canonical(ctx.handle("resource"), Variable::kKind));
  const auto assign = [&ctx](absl::StatusOr<ResourceManager::Opened> opened) {
    if (!opened.ok()) return ctx.Finish(opened.status());
    if (opened->created) return ctx.Finish(Outputs{});
    auto& variable = static_cast<Variable&>(*opened->entry->resource);
    const absl::Status status =
        ctx.Commit(variable.Assign(ctx.input("value"), ctx.attr<bool>("validate_shape")));
    if (!status.ok()) ctx.Finish(status);
  };
  ctx.manager().FindOrCreate(handle, VariableFactory(ctx.input("value")), ctx.origin(), assign);
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("AssignVariableOp")
                   .Writes("resource", Variable::kKind)
                   .Input("value")
                   .AttrOr("validate_shape", false)
                   .Doc("Sets the value. The first assignment creates the variable and fixes its "
                        "dtype. A later one may change the shape, unless `validate_shape`."),
               Assign);

template <BinaryOp kOp>
absl::Status Update(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto variable, ctx.resource<Variable>("resource"));
  return ctx.Commit(variable->Update(kOp, ctx.input("value")));
}
TY_REGISTER_OP(OpDef("AssignAddVariableOp")
                   .Writes("resource", Variable::kKind)
                   .Input("value")
                   .Doc("Adds a value of the same dtype and shape."),
               Update<BinaryOp::kAdd>);
TY_REGISTER_OP(OpDef("AssignSubVariableOp")
                   .Writes("resource", Variable::kKind)
                   .Input("value")
                   .Doc("Subtracts a value of the same dtype and shape."),
               Update<BinaryOp::kSubtract>);

absl::Status Read(OpContext& ctx) {
  const auto found = ctx.resource<Variable>("resource");
  if (absl::IsNotFound(found.status()) && ctx.handle("resource").incarnation == 0) {
    return absl::FailedPreconditionError(found.status().message());
  }
  TY_ASSIGN_OR_RETURN(const auto variable, found);
  TY_RETURN_IF_ERROR(variable->CheckDType("dtype", ctx.attr<DType>("dtype")));
  return ctx.Compute(variable->dtype() == DType::kString ? variable->Cost() : 0,
                     [&ctx, variable] { return OneOutput(variable->Read(ctx.allocator())); });
}
TY_REGISTER_OP(OpDef("ReadVariableOp")
                   .Reads("resource", Variable::kKind)
                   .Attr("dtype", AttrType::kDType)
                   .Output("value")
                   .Doc("The value. FAILED_PRECONDITION before the first assignment."),
               Read);

absl::Status Expect(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto variable, ctx.resource<Variable>("resource"));
  const Tensor& expected = ctx.input("value");
  TY_RETURN_IF_ERROR(variable->CheckDType("the value", expected.dtype()));
  return ctx.Compute(variable->Cost(), [=, &ctx]() -> absl::StatusOr<Outputs> {
    TY_ASSIGN_OR_RETURN(const Tensor value, variable->Read(ctx.scratch()));
    if (value == expected) return Outputs();
    const bool is_counter = expected.spec() == "int64[]" && value.rank() == 0;
    const auto show = [&](const Tensor& tensor) {
      return is_counter ? absl::StrCat(tensor.values<int64_t>()[0]) : tensor.spec();
    };
    return variable->Fail(absl::StatusCode::kAborted, "its value, %s, is not the expected %s",
                          show(value), show(expected));
  });
}
TY_REGISTER_OP(OpDef("ExpectVariableOp")
                   .Reads("resource", Variable::kKind)
                   .Input("value")
                   .Doc("ABORTED unless the variable has the shape and the very bits of `value`. "
                        "In a transaction with an assignment, that makes a compare-and-set."),
               Expect);

TY_REGISTER_OP(OpDef("VarIsInitializedOp")
                   .Reads("resource", Variable::kKind)
                   .Output("is_initialized")
                   .Doc("Whether the variable exists."),
               ReturnWhetherExists);

TY_REGISTER_OP(OpDef("DisableCopyOnRead")
                   .Reads("resource", Variable::kKind)
                   .Doc("Does nothing. TensorFlow sends it before it saves a variable."),
               [](OpContext& ctx) { return ctx.Return({}); });

absl::Status ShapeOf(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto variable, ctx.resource<Variable>("input"));
  const Shape shape = variable->shape();
  const DType out_type = ctx.attr<DType>("out_type");
  if (out_type == DType::kInt64) return ctx.Return({Tensor::Vector<int64_t>(shape)});
  const std::vector<int32_t> narrow(shape.begin(), shape.end());
  if (out_type != DType::kInt32 || !std::equal(shape.begin(), shape.end(), narrow.begin())) {
    return variable->Reject("out_type must be int64, or int32 if %s fits that; got %s",
                            ShapeString(shape), DTypeName(out_type));
  }
  return ctx.Return({Tensor::Vector<int32_t>(narrow)});
}
TY_REGISTER_OP(OpDef("VariableShape")
                   .Reads("input", Variable::kKind)
                   .AttrOr("out_type", DType::kInt32)
                   .Output("output")
                   .Doc("The shape, as an int32 or int64 vector."),
               ShapeOf);

absl::Status VariableDraft(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const uint64_t scope, ctx.RequireScope());
  const DType dtype = ctx.attr<DType>("dtype");
  TY_ASSIGN_OR_RETURN(const Shape shape, ctx.KnownShape("shape"));
  TY_ASSIGN_OR_RETURN(const Handle destination, Canonical(ctx.handle("resource"), Variable::kKind));
  const auto existing = ctx.resource<Variable>("resource");
  if (existing.ok()) {
    TY_RETURN_IF_ERROR(ctx.attr<bool>("validate_shape") ? CheckSpec(**existing, dtype, shape)
                                                        : (*existing)->CheckDType("dtype", dtype));
  } else if (destination.incarnation != 0) {
    return existing.status();
  }
  ctx.manager().CreateDraft(destination, scope, HoldingZeros(dtype, shape), ctx.origin(),
                            ctx.ReturnOpened());
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("VariableDraft")
                   .Writes("resource", Variable::kKind)
                   .Attr("dtype", AttrType::kDType)
                   .Attr("shape", AttrType::kShape)
                   .AttrOr("validate_shape", false)
                   .PinnedOutput("draft", Variable::kKind)
                   .UsesScope()
                   .Doc("Starts a paged assignment: gives a private variable of zeros to fill "
                        "with VariableAssignRange. CommitDraft then assigns it to `resource`."),
               VariableDraft);

absl::Status AssignRange(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto variable, ctx.resource<Variable>("resource"));
  TY_ASSIGN_OR_RETURN(const int64_t start, variable->Named(ctx.IntegerInput("start")));
  return ctx.Commit(variable->AssignRange(start, ctx.input("values")));
}
TY_REGISTER_OP(OpDef("VariableAssignRange")
                   .Writes("resource", Variable::kKind)
                   .Input("start")
                   .Input("values")
                   .Doc("Overwrites elements from `start` on, counted in row-major order."),
               AssignRange);

absl::Status HoldTensor(OpContext& ctx) {
  static std::atomic<uint64_t> count = 0;
  TY_ASSIGN_OR_RETURN(const uint64_t scope, ctx.RequireScope());
  const Handle handle = {.container = ctx.attr<std::string>("container"),
                         .name = absl::StrCat("held ", ++count),
                         .kind = std::string(Variable::kKind),
                         .scope = scope};
  ctx.manager().FindOrCreate(handle, VariableFactory(ctx.input("value")), ctx.origin(),
                             ctx.ReturnOpened());
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("HoldTensor")
                   .Input("value")
                   .AttrOr("container", "")
                   .PinnedOutput("snapshot", Variable::kKind)
                   .UsesScope()
                   .Doc("Starts a paged read: keeps `value` in a private variable, without a "
                        "copy, for VariableReadRange. Feed it the output of an earlier op that "
                        "sets `discard_outputs`."),
               HoldTensor);

absl::Status ReadRange(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto variable, ctx.resource<Variable>("resource"));
  TY_ASSIGN_OR_RETURN(const int64_t start, variable->Named(ctx.IntegerInput("start")));
  TY_ASSIGN_OR_RETURN(const int64_t max_bytes, ctx.PageBytes());
  return ctx.Compute(max_bytes, [=, &ctx] {
    return OneOutput(variable->ReadRange(start, max_bytes, ctx.allocator()));
  });
}
TY_REGISTER_OP(OpDef("VariableReadRange")
                   .Reads("resource", Variable::kKind)
                   .Input("start")
                   .AttrOr("max_bytes", int64_t{4} << 20)
                   .Output("values")
                   .Doc("A vector of elements from `start` on, counted in row-major order: about "
                        "`max_bytes`, and one at least if any remain."),
               ReadRange);

}  // namespace
}  // namespace tensoryard
