// A helper shared by the kernels of the dataset ops.
#pragma once

#include "kernels/dataset/engine.h"
#include "kernels/op_context.h"

namespace tensoryard {

inline absl::StatusOr<DatasetEngine*> EngineOf(const OpContext& ctx) {
  if (ctx.datasets() != nullptr) return ctx.datasets();
  return absl::UnimplementedError("datasets cannot be used here");
}

}  // namespace tensoryard
