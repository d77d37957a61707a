// Reads and writes all tensors of a model, as safetensors.
#pragma once

#include <string>

#include "client/cpp/resource.h"

namespace tensoryard::cli {

// The files are the shards of one model, so no two may have the same tensor.
absl::StatusOr<client::Components> ReadModelFiles(const StringList& paths);
// The file appears under its name only once it is complete.
absl::Status WriteModelFile(const std::string& path, const client::Components& tensors);

}  // namespace tensoryard::cli
