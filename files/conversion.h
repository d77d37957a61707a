// Converts what a file holds to the dtype that its reader wants, without changing a value unseen.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "tensor/tensor.h"

namespace tensoryard {

// Converts `tensor` to `dtype`. A float may be rounded to a narrower float, and with
// `rounds_integers` an integer may too. Any other change of a value is INVALID_ARGUMENT, with a
// message that starts with `place` of the element's index. Integers convert to and from strings.
absl::StatusOr<Tensor> ConvertExactly(const Tensor& tensor, DType dtype, bool rounds_integers,
                                      const std::function<std::string(int64_t)>& place,
                                      const Allocator& allocator = {});

// A dtype for the values of both: the same one, or else a 64-bit one. Fails if only one is a
// string.
absl::StatusOr<DType> CommonDType(DType first, DType second);

}  // namespace tensoryard
