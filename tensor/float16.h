// The element types of float16 and bfloat16 tensors. This header needs Eigen.
#pragma once

#include "eigen3/Eigen/Core"
#include "tensor/dtype.h"

namespace tensoryard {

// Their arithmetic computes in float32 and rounds after each operation.
using Float16 = Eigen::half;
using Bfloat16 = Eigen::bfloat16;
TY_DEFINE_DTYPE(Float16, kFloat16);
TY_DEFINE_DTYPE(Bfloat16, kBfloat16);

}  // namespace tensoryard
