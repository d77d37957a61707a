// Shapes and slices as people type them.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/cpp/variable.h"

namespace tensoryard::cli {

// Parses "64", "4,8", "4x8" or "[4, 8]". "" and "[]" are the shape of a scalar.
absl::StatusOr<Shape> ParseShape(absl::string_view text);

// NumPy's basic indexing, such as "1:3, ::2" or "[..., 0]".
absl::StatusOr<client::Slice> ParseSlice(absl::string_view text);

}  // namespace tensoryard::cli
