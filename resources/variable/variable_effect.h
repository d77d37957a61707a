// The effect that changes a variable. Only Variable's own .cc files include this.
#pragma once

#include <utility>
#include <variant>

#include "resources/variable/variable.h"

namespace tensoryard {

struct Variable::VariableEffect final : Effect {
  struct Whole {
    bool is_zeros = false;  // If set, the journal stores only the shape.
  };

  VariableEffect(std::variant<Whole, StridedView, RowSelection> place, Tensor values)
      : place(std::move(place)), values(std::move(values)) {}

  // Writes a patch into `value`, which must not be shared. Strings then point into `values`.
  void Patch(Tensor& value) const;

  // The part of the variable that gets `values`. For a StridedView, `values` broadcasts to it.
  std::variant<Whole, StridedView, RowSelection> place;
  Tensor values;
};

}  // namespace tensoryard
