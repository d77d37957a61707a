// Optimizer steps on a variable and its optimizer slots, as one atomic write. Each optimizer slot
// is a variable of its own. docs/variables.md gives the formulas. float16 and bfloat16 variables
// are computed in float32.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "resources/variable/variable.h"

namespace tensoryard {

// No optimizer slots.
struct GradientDescent {
  double alpha;
};

// Optimizer slot: accum.
struct Momentum {
  double lr, momentum;
  bool use_nesterov;
};

// Optimizer slot: accum, which unlike Momentum's includes the learning rate.
struct KerasMomentum {
  double lr, momentum;
  bool use_nesterov;
};

// Optimizer slots: ms, mom.
struct RmsProp {
  double lr, rho, momentum, epsilon;
};

// Optimizer slots: m, v.
struct Adam {
  double beta1_power, beta2_power, lr, beta1, beta2, epsilon;
  bool use_nesterov;
};

// Optimizer slot: accum.
struct Adagrad {
  double lr, epsilon;
  bool update_slots;
};

// Optimizer slots: accum, linear.
struct Ftrl {
  double lr, l1, l2, lr_power;
  bool multiply_linear_by_lr;
};

using Optimizer =
    std::variant<GradientDescent, Momentum, KerasMomentum, RmsProp, Adam, Adagrad, Ftrl>;

// The value of the hyperparameter `name`, which must be a scalar of `variable`'s floating dtype.
absl::StatusOr<double> Hyperparameter(const Variable& variable, absl::string_view name,
                                      const Tensor& scalar);

// Returns the write for one step. `variables` holds the variable and then its optimizer slots, in
// the order listed above. With `indices`, a vector, row i of `gradient` steps row indices[i], in
// order. Without `indices`, `gradient` has the variable's shape.
absl::StatusOr<Write> ApplyGradient(const Optimizer& optimizer,
                                    std::vector<std::shared_ptr<Variable>> variables,
                                    const Tensor& gradient, const std::optional<Tensor>& indices);

}  // namespace tensoryard
