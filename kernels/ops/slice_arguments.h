// Declares and reads the inputs and attributes with which an op describes a strided slice.
#pragma once

#include "kernels/op_context.h"
#include "tensor/strided.h"

namespace tensoryard {

OpDef WithSliceArguments(OpDef def);
absl::StatusOr<SliceSpec> SliceOf(const OpContext& ctx);

}  // namespace tensoryard
