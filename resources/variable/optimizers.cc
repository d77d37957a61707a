#include "resources/variable/optimizers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "tensor/dispatch.h"

namespace tensoryard {
namespace {

using Variables = std::vector<std::shared_ptr<Variable>>;

// Each rule returns a function that steps one element, given its gradient `g`. The array `x` holds
// the element of the variable, and then of each optimizer slot.

template <typename Real>
auto Rule(const GradientDescent& o) {
  return [alpha = Real(o.alpha)](std::array<Real, 1>& x, Real g) { x[0] -= alpha * g; };
}

template <typename Real>
auto Rule(const Momentum& o) {
  return [lr = Real(o.lr), momentum = Real(o.momentum), nesterov = o.use_nesterov](
             std::array<Real, 2>& x, Real g) {
    auto& [var, accum] = x;
    accum = accum * momentum + g;
    var -= lr * (nesterov ? g + momentum * accum : accum);
  };
}

template <typename Real>
auto Rule(const KerasMomentum& o) {
  return [lr = Real(o.lr), momentum = Real(o.momentum), nesterov = o.use_nesterov](
             std::array<Real, 2>& x, Real g) {
    auto& [var, accum] = x;
    accum = accum * momentum - lr * g;
    var += nesterov ? accum * momentum - lr * g : accum;
  };
}

template <typename Real>
auto Rule(const RmsProp& o) {
  return [lr = Real(o.lr), rho = Real(o.rho), momentum = Real(o.momentum),
          epsilon = Real(o.epsilon)](std::array<Real, 3>& x, Real g) {
    auto& [var, ms, mom] = x;
    ms += (g * g - ms) * (1 - rho);
    mom = mom * momentum + lr * g / std::sqrt(ms + epsilon);
    var -= mom;
  };
}

template <typename Real>
auto Rule(const Adam& o) {
  const Real rate = Real(o.lr) * std::sqrt(1 - Real(o.beta2_power)) / (1 - Real(o.beta1_power));
  return [rate, beta1 = Real(o.beta1), beta2 = Real(o.beta2), epsilon = Real(o.epsilon),
          nesterov = o.use_nesterov](std::array<Real, 3>& x, Real g) {
    auto& [var, m, v] = x;
    m += (g - m) * (1 - beta1);
    v += (g * g - v) * (1 - beta2);
    var -= rate * (nesterov ? beta1 * m + (1 - beta1) * g : m) / (std::sqrt(v) + epsilon);
  };
}

template <typename Real>
auto Rule(const Adagrad& o) {
  return [lr = Real(o.lr), epsilon = Real(o.epsilon), update_slots = o.update_slots](
             std::array<Real, 2>& x, Real g) {
    auto& [var, accum] = x;
    if (update_slots) accum += g * g;
    var -= lr * g / (std::sqrt(accum) + epsilon);
  };
}

template <typename Real>
auto Rule(const Ftrl& o) {
  const Real scale = o.multiply_linear_by_lr ? o.lr : 1;
  const Real divisor = o.multiply_linear_by_lr ? 1 : o.lr;
  return [scale, divisor, l1 = scale * Real(o.l1), l2 = scale * Real(o.l2),
          exponent = Real(-o.lr_power)](std::array<Real, 3>& x, Real g) {
    const auto power = [&](Real base) {
      return exponent == Real(0.5) ? std::sqrt(base) : std::pow(base, exponent);
    };
    auto& [var, accum, linear] = x;
    const Real next = accum + g * g;
    linear += scale * g - (power(next) - power(accum)) / divisor * var;
    var = (std::clamp(linear, -l1, l1) - linear) / (power(next) / divisor + 2 * l2);
    accum = next;
  };
}

template <typename Options>
constexpr size_t kStateSize =
    std::is_same_v<Options, GradientDescent> ? 1
    : std::is_same_v<Options, Adagrad> || std::is_same_v<Options, Momentum> ||
            std::is_same_v<Options, KerasMomentum>
        ? 2
        : 3;

// Steps row places[i] of each tensor in `state` by row i of `gradient`.
template <typename T, typename Options>
void StepRows(const Options& options, std::vector<Tensor>& state, const Tensor& gradient,
              absl::Span<const int64_t> places, int64_t row_size) {
  using Real = std::conditional_t<HalfElement<T>, float, T>;
  constexpr size_t kCount = kStateSize<Options>;
  const auto step = Rule<Real>(options);
  std::array<T*, kCount> bases;
  for (size_t s = 0; s < kCount; ++s) bases[s] = state[s].mutable_values<T>().data();
  const T* g = gradient.values<T>().data();
  for (const int64_t place : places) {
    for (int64_t i = place * row_size; i < (place + 1) * row_size; ++i) {
      std::array<Real, kCount> x;
      for (size_t s = 0; s < kCount; ++s) x[s] = static_cast<Real>(bases[s][i]);
      step(x, static_cast<Real>(*g++));
      for (size_t s = 0; s < kCount; ++s) bases[s][i] = static_cast<T>(x[s]);
    }
  }
}

void Step(const Optimizer& optimizer, std::vector<Tensor>& state, const Tensor& gradient,
          absl::Span<const int64_t> places, int64_t row_size) {
  Dispatch(gradient.dtype(), [&]<typename T>() {
    if constexpr (FloatElement<T>) {
      std::visit([&](const auto& o) { StepRows<T>(o, state, gradient, places, row_size); },
                 optimizer);
    }
  });
}

// The shape that all the variables must have.
absl::StatusOr<Shape> CommonShape(const Variables& variables, const WritePlan& plan) {
  const Shape shape = variables.front()->LatestShape(plan);
  for (const auto& variable : variables) {
    if (const Shape own = variable->LatestShape(plan); own != shape) {
      return variable->Reject("a slot must be %s like its variable, but this is %s",
                              SpecString(variable->dtype(), shape),
                              SpecString(variable->dtype(), own));
    }
  }
  return shape;
}

absl::Status CheckGradient(const Variable& variable, const Tensor& gradient, const Shape& shape) {
  if (gradient.shape() == shape) return absl::OkStatus();
  return variable.Reject("the gradient must be %s, got %s", SpecString(variable.dtype(), shape),
                         gradient.spec());
}

absl::Status PlanDense(const Optimizer& optimizer, const Variables& variables,
                       const Tensor& gradient, WritePlan& plan) {
  const Variable& variable = *variables.front();
  TY_ASSIGN_OR_RETURN(const Shape shape, CommonShape(variables, plan));
  TY_RETURN_IF_ERROR(CheckGradient(variable, gradient, shape));
  std::vector<Tensor> state;
  for (const auto& each : variables) {
    TY_ASSIGN_OR_RETURN(const Tensor value, each->Latest(plan));
    TY_ASSIGN_OR_RETURN(state.emplace_back(), variable.Named(value.Clone(plan.allocator())));
  }
  Step(optimizer, state, gradient, {0}, gradient.size());
  for (size_t i = 0; i < state.size(); ++i) variables[i]->PlanAssign(std::move(state[i]), plan);
  return absl::OkStatus();
}

absl::Status PlanSparse(const Optimizer& optimizer, const Variables& variables,
                        const Tensor& gradient, const Indexing& indexing, WritePlan& plan) {
  const Variable& variable = *variables.front();
  const Allocator& allocator = plan.allocator();
  TY_ASSIGN_OR_RETURN(const Shape shape, CommonShape(variables, plan));
  TY_ASSIGN_OR_RETURN(const RowSelection picked, variable.Named(indexing.Select(shape, allocator)));
  TY_RETURN_IF_ERROR(CheckGradient(variable, gradient, picked.shape()));
  TY_ASSIGN_OR_RETURN(const DistinctRows rows, variable.Named(DistinctRows::Of(picked, allocator)));
  std::vector<Tensor> state;
  for (const auto& each : variables) {
    TY_ASSIGN_OR_RETURN(state.emplace_back(), each->LatestRows(rows.selection, allocator, plan));
  }
  Step(optimizer, state, gradient, rows.places.values<int64_t>(), picked.row_size());
  for (size_t i = 0; i < state.size(); ++i) {
    TY_RETURN_IF_ERROR(variables[i]->PlanRows(rows.selection, std::move(state[i]), plan));
  }
  return absl::OkStatus();
}

absl::Status CheckRanges(const Ftrl& o) {
  // Written so that NaN fails.
  if ((o.lr > 0 || (o.multiply_linear_by_lr && o.lr == 0)) && o.l1 >= 0 && o.l2 >= 0 &&
      o.lr_power <= 0) {
    return absl::OkStatus();
  }
  return Invalid("FTRL needs lr > 0, l1 >= 0, l2 >= 0 and lr_power <= 0, got %g, %g, %g and %g",
                 o.lr, o.l1, o.l2, o.lr_power);
}

absl::Status CheckFloating(const Variable& variable) {
  if (IsFloating(variable.dtype())) return absl::OkStatus();
  return variable.Reject("an optimizer needs a floating-point variable, but this is %s",
                         DTypeName(variable.dtype()));
}

}  // namespace

absl::StatusOr<double> Hyperparameter(const Variable& variable, absl::string_view name,
                                      const Tensor& scalar) {
  TY_RETURN_IF_ERROR(CheckFloating(variable));
  if (scalar.dtype() != variable.dtype() || scalar.rank() != 0) {
    return variable.Reject("%s must be a scalar of %s, got %s", name, DTypeName(variable.dtype()),
                           scalar.spec());
  }
  double value = 0;
  Dispatch(scalar.dtype(), [&]<typename T>() {
    if constexpr (FloatElement<T>) value = static_cast<double>(scalar.values<T>()[0]);
  });
  return value;
}

absl::StatusOr<Write> ApplyGradient(const Optimizer& optimizer, Variables variables,
                                    const Tensor& gradient, const std::optional<Tensor>& indices) {
  const Variable& first = *variables.front();
  TY_RETURN_IF_ERROR(CheckFloating(first));
  if (const auto* ftrl = std::get_if<Ftrl>(&optimizer)) {
    TY_RETURN_IF_ERROR(first.Named(CheckRanges(*ftrl)));
  }
  if (indices && indices->rank() != 1) {
    return first.Reject("indices must be a vector, got %s", indices->spec());
  }
  Write write{.cost_bytes = SaturatingProduct(gradient.data_bytes(), 2 * variables.size())};
  const Variable* shared = nullptr;
  for (const auto& variable : variables) {
    TY_RETURN_IF_ERROR(variable->CheckDType("the gradient", gradient.dtype()));
    if (std::count(variables.begin(), variables.end(), variable) > 1) {
      return variable->Reject("a variable and its slots must all be different resources");
    }
    // Shared variables must be in one container, because a journal record holds one container's
    // changes. Private variables are not journaled, so they are exempt.
    if (variable->is_shared()) {
      if (shared == nullptr) shared = variable.get();
      if (variable->container() != shared->container())
        return variable->Reject("a slot must be in the container of %s",
                                shared->handle().ToString());
    }
    write.targets.push_back(variable);
  }
  write.plan = [=, variables = std::move(variables)](WritePlan& plan) {
    return indices ? PlanSparse(optimizer, variables, gradient, {*indices}, plan)
                   : PlanDense(optimizer, variables, gradient, plan);
  };
  return write;
}

}  // namespace tensoryard
