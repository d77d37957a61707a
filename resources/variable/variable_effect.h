// Private to Variable.
#pragma once

#include <utility>
#include <variant>

#include "resources/variable/variable.h"

namespace tensoryard {

struct Variable::VariableEffect final : Effect {
  struct Whole {
    bool is_zeros = false;  // Then only the shape is stored.
  };

  VariableEffect(std::variant<Whole, StridedView, RowSelection> place, Tensor values)
      : place(std::move(place)), values(std::move(values)) {}

  // This place now holds `values`. They broadcast to a view.
  std::variant<Whole, StridedView, RowSelection> place;
  Tensor values;
};

}  // namespace tensoryard
