// Optimizer steps on a variable and its slot variables, as one atomic write. docs/variables.md
// gives the formulas. 16-bit floats are computed in float32.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "resources/variable/variable.h"

namespace tensoryard {

struct GradientDescent {
  double alpha;
};

// Slot: accum.
struct Momentum {
  double lr, momentum;
  bool use_nesterov;
};

// Slots: ms, mom.
struct RmsProp {
  double lr, rho, momentum, epsilon;
};

// Slots: m, v.
struct Adam {
  double beta1_power, beta2_power, lr, beta1, beta2, epsilon;
  bool use_nesterov;
};

// Slot: accum.
struct Adagrad {
  double lr, epsilon;
  bool update_slots;
};

// Slots: accum, linear.
struct Ftrl {
  double lr, l1, l2, lr_power;
  bool multiply_linear_by_lr;
};

using Optimizer = std::variant<GradientDescent, Momentum, RmsProp, Adam, Adagrad, Ftrl>;

// The value of the hyperparameter `name`, which must be a scalar of `variable`'s floating dtype.
absl::StatusOr<double> Hyperparameter(const Variable& variable, absl::string_view name,
                                      const Tensor& scalar);

// `variables` holds the variable and then the optimizer's slots. With `indices`, a vector, row i of
// `gradient` steps row indices[i], in order; without, `gradient` has the variable's shape.
absl::StatusOr<Write> ApplyGradient(const Optimizer& optimizer,
                                    std::vector<std::shared_ptr<Variable>> variables,
                                    const Tensor& gradient, const std::optional<Tensor>& indices);

}  // namespace tensoryard
