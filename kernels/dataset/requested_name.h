// The name of the dataset that an op is about to register.
#pragma once

#include <string>

#include "kernels/dataset/engine.h"
#include "kernels/op_context.h"

namespace tensoryard {

// From the attributes `container` and `requested_dataset_id`.
inline Handle RequestedDatasetName(const OpCall& call) {
  const auto& container = call.attr<std::string>("container");
  const auto& id = call.attr<std::string>("requested_dataset_id");
  return container.empty() ? DatasetEngine::NameOf(id)
                           : Handle{container, id, std::string(Dataset::kKind)};
}

}  // namespace tensoryard
