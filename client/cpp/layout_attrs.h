// Converts between a TableLayout and the attributes of an op or a resource's spec.
#pragma once

#include "client/cpp/table.h"

namespace tensoryard::client {

inline Attrs ToAttrs(const TableLayout& layout) {
  Attrs attrs = {{"key_dtype", layout.key_dtype},
                 {"key_shape", PartialShape{layout.key_shape}},
                 {"value_dtype", layout.value_dtype},
                 {"value_shape", PartialShape{layout.value_shape}}};
  attrs.insert(layout.settings.begin(), layout.settings.end());
  return attrs;
}

inline TableLayout LayoutOf(const Attrs& spec) {
  TableLayout layout = {.key_dtype = std::get<DType>(spec.at("key_dtype")),
                        .value_dtype = std::get<DType>(spec.at("value_dtype")),
                        .value_shape = std::get<PartialShape>(spec.at("value_shape")).dims,
                        .key_shape = std::get<PartialShape>(spec.at("key_shape")).dims,
                        .settings = spec};
  for (const char* name : {"type", "key_dtype", "key_shape", "value_dtype", "value_shape"}) {
    layout.settings.erase(name);
  }
  return layout;
}

}  // namespace tensoryard::client
