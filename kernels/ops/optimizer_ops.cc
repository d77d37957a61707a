// Optimizer steps on variables. Each is atomic, whatever `use_locking` says.
#include <initializer_list>
#include <utility>

#include "kernels/op_context.h"
#include "resources/variable/optimizers.h"

namespace tensoryard {
namespace {

using Names = std::initializer_list<const char*>;

OpDef OptimizerOp(std::string name, Names variables, Names tensors) {
  OpDef def(std::move(name));
  for (const char* variable : variables) def.Writes(variable, Variable::kKind);
  for (const absl::string_view tensor : tensors) {
    def.Input(std::string(tensor), tensor == "indices" ? "" : "T");
  }
  return def.AttrOr("use_locking", false);
}

// Reads the named hyperparameters into their fields of `options`, and commits the step.
template <typename Options>
absl::Status Apply(OpContext& ctx, Options options,
                   std::initializer_list<std::pair<const char*, double Options::*>> fields,
                   absl::string_view gradient) {
  std::vector<std::shared_ptr<Variable>> variables;
  for (const ArgDef& input : ctx.call().def->inputs) {
    if (input.type != ValueType::kResource) continue;
    TY_ASSIGN_OR_RETURN(variables.emplace_back(), ctx.resource<Variable>(input.name));
  }
  for (const auto& [name, field] : fields) {
    TY_ASSIGN_OR_RETURN(options.*field, Hyperparameter(*variables.front(), name, ctx.input(name)));
  }
  std::optional<Tensor> indices;  // Only the sparse ops have this input.
  if (const Tensor* given = ctx.call().FindTensor("indices")) indices = *given;
  return ctx.Commit(ApplyGradient(options, std::move(variables), ctx.input(gradient), indices));
}

absl::Status ApplyGradientDescent(OpContext& ctx) {
  return Apply(ctx, GradientDescent{}, {{"alpha", &GradientDescent::alpha}}, "delta");
}
TY_REGISTER_OP(OptimizerOp("ResourceApplyGradientDescent", {"var"}, {"alpha", "delta"})
                   .Doc("`var -= alpha * delta`."),
               ApplyGradientDescent);

absl::Status ApplyAdam(OpContext& ctx) {
  return Apply(ctx, Adam{.use_nesterov = ctx.attr<bool>("use_nesterov")},
               {{"beta1_power", &Adam::beta1_power},
                {"beta2_power", &Adam::beta2_power},
                {"lr", &Adam::lr},
                {"beta1", &Adam::beta1},
                {"beta2", &Adam::beta2},
                {"epsilon", &Adam::epsilon}},
               "grad");
}
TY_REGISTER_OP(OptimizerOp("ResourceApplyAdam", {"var", "m", "v"},
                           {"beta1_power", "beta2_power", "lr", "beta1", "beta2", "epsilon",
                            "grad"})
                   .AttrOr("use_nesterov", false)
                   .Doc("One step of Adam on `var` and its slots `m` and `v`."),
               ApplyAdam);

absl::Status ApplyAdagrad(OpContext& ctx) {
  const Adagrad options = {.update_slots = ctx.attr<bool>("update_slots")};
  if (ctx.call().FindTensor("epsilon") == nullptr)
    return Apply(ctx, options, {{"lr", &Adagrad::lr}}, "grad");
  return Apply(ctx, options, {{"lr", &Adagrad::lr}, {"epsilon", &Adagrad::epsilon}}, "grad");
}
OpDef AdagradOp(std::string name, Names tensors) {
  return OptimizerOp(std::move(name), {"var", "accum"}, tensors).AttrOr("update_slots", true);
}
TY_REGISTER_OP(AdagradOp("ResourceApplyAdagradV2", {"lr", "epsilon", "grad"})
                   .Doc("One step of Adagrad on `var` and its slot `accum`."),
               ApplyAdagrad);
TY_REGISTER_OP(AdagradOp("ResourceApplyAdagrad", {"lr", "grad"})
                   .Doc("Like ResourceApplyAdagradV2, with an `epsilon` of 0."),
               ApplyAdagrad);
TY_REGISTER_OP(AdagradOp("ResourceSparseApplyAdagradV2", {"lr", "epsilon", "grad", "indices"})
                   .Doc("One step of Adagrad for each index in order; repeats are not summed."),
               ApplyAdagrad);
TY_REGISTER_OP(AdagradOp("ResourceSparseApplyAdagrad", {"lr", "grad", "indices"})
                   .Doc("Like ResourceSparseApplyAdagradV2, with an `epsilon` of 0."),
               ApplyAdagrad);

absl::Status ApplyFtrl(OpContext& ctx) {
  return Apply(
      ctx, Ftrl{.multiply_linear_by_lr = ctx.attr<bool>("multiply_linear_by_lr")},
      {{"lr", &Ftrl::lr}, {"l1", &Ftrl::l1}, {"l2", &Ftrl::l2}, {"lr_power", &Ftrl::lr_power}},
      "grad");
}
OpDef FtrlOp(std::string name, Names tensors) {
  return OptimizerOp(std::move(name), {"var", "accum", "linear"}, tensors)
      .AttrOr("multiply_linear_by_lr", false);
}
TY_REGISTER_OP(FtrlOp("ResourceApplyFtrl", {"grad", "lr", "l1", "l2", "lr_power"})
                   .Doc("One step of FTRL on `var` and its slots `accum` and `linear`."),
               ApplyFtrl);
TY_REGISTER_OP(FtrlOp("ResourceSparseApplyFtrl", {"grad", "indices", "lr", "l1", "l2", "lr_power"})
                   .Doc("One step of FTRL for each index in order; repeats are not summed."),
               ApplyFtrl);

template <typename Options>
absl::Status ApplyMomentum(OpContext& ctx) {
  return Apply(ctx, Options{.use_nesterov = ctx.attr<bool>("use_nesterov")},
               {{"lr", &Options::lr}, {"momentum", &Options::momentum}}, "grad");
}
OpDef MomentumOp(std::string name, Names tensors) {
  return OptimizerOp(std::move(name), {"var", "accum"}, tensors).AttrOr("use_nesterov", false);
}
TY_REGISTER_OP(MomentumOp("ResourceApplyMomentum", {"lr", "grad", "momentum"})
                   .Doc("One step with momentum on `var` and its slot `accum`."),
               ApplyMomentum<Momentum>);
TY_REGISTER_OP(MomentumOp("ResourceSparseApplyMomentum", {"lr", "grad", "indices", "momentum"})
                   .Doc("One step with momentum for each index in order; repeats are not summed."),
               ApplyMomentum<Momentum>);
TY_REGISTER_OP(MomentumOp("ResourceApplyKerasMomentum", {"lr", "grad", "momentum"})
                   .Doc("Like ResourceApplyMomentum, but `accum` includes the learning rate."),
               ApplyMomentum<KerasMomentum>);
TY_REGISTER_OP(
    MomentumOp("ResourceSparseApplyKerasMomentum", {"lr", "grad", "indices", "momentum"})
        .Doc("Like ResourceSparseApplyMomentum, but `accum` includes the learning rate."),
    ApplyMomentum<KerasMomentum>);

absl::Status ApplyRmsProp(OpContext& ctx) {
  return Apply(ctx, RmsProp{},
               {{"lr", &RmsProp::lr},
                {"rho", &RmsProp::rho},
                {"momentum", &RmsProp::momentum},
                {"epsilon", &RmsProp::epsilon}},
               "grad");
}
TY_REGISTER_OP(OptimizerOp("ResourceApplyRMSProp", {"var", "ms", "mom"},
                           {"lr", "rho", "momentum", "epsilon", "grad"})
                   .Doc("One step of RMSProp on `var` and its slots `ms` and `mom`."),
               ApplyRmsProp);
TY_REGISTER_OP(OptimizerOp("ResourceSparseApplyRMSProp", {"var", "ms", "mom"},
                           {"lr", "rho", "momentum", "epsilon", "grad", "indices"})
                   .Doc("One step of RMSProp for each index in order; repeats are not summed."),
               ApplyRmsProp);

}  // namespace
}  // namespace tensoryard
