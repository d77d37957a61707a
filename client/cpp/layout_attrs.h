// A TableLayout as the attributes of an op, and back from a resource's spec.
#pragma once

#include "client/cpp/table.h"

namespace tensoryard::client {

inline Attrs ToAttrs(const TableLayout& layout) {
  return {{"key_dtype", layout.key_dtype},
          {"key_shape", PartialShape{layout.key_shape}},
          {"value_dtype", layout.value_dtype},
          {"value_shape", PartialShape{layout.value_shape}}};
}

inline TableLayout LayoutOf(const Attrs& spec) {
  return {.key_dtype = std::get<DType>(spec.at("key_dtype")),
          .value_dtype = std::get<DType>(spec.at("value_dtype")),
          .value_shape = std::get<PartialShape>(spec.at("value_shape")).dims,
          .key_shape = std::get<PartialShape>(spec.at("key_shape")).dims};
}

}  // namespace tensoryard::client
