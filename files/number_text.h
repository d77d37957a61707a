// Converts tensor elements to and from text without losing bits.
#pragma once

#include <cstddef>
#include <string>

#include "absl/strings/string_view.h"
#include "tensor/tensor.h"

namespace tensoryard {

// Whether `text` is a number, with a decimal point or a decimal comma, or a bool.
bool LooksLikeNumber(absl::string_view text);

// Parses the bool, integer or real number in `text` into `element`. Returns false if `text` is
// malformed or does not fit `dtype`.
bool ParseElement(absl::string_view text, DType dtype, std::byte* element);

// Whether `text` is an integer that the float `element`, which ParseElement made of it, does not
// equal.
bool IsRoundedInteger(absl::string_view text, DType dtype, const std::byte* element);

// Appends the shortest text from which ParseElement gets the same bits back. A NaN other than the
// default quiet NaN is "nan(0x...)". `tensor` must not be complex; strings are appended as they
// are.
void AppendElement(const Tensor& tensor, int64_t index, std::string& out);

}  // namespace tensoryard
