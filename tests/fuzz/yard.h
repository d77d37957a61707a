#pragma once

#include <memory>
#include <string>

#include "kernels/dataset/engine.h"
#include "tensor/memory.h"

namespace tensoryard::fuzz {

// The daemon's resources and datasets for one input. It aborts if any memory is still counted
// once they are gone.
class Yard {
 public:
  explicit Yard(const std::string& dataset_root = "");
  ~Yard();

  ResourceManager& manager() { return *manager_; }
  DatasetEngine& datasets() { return *datasets_; }

  // Registers a serialized graph, and reads its first elements.
  void ReadDataset(absl::string_view graph);

 private:
  class NoRegistrar;

  MemoryBudget budget_{32 << 20, 8 << 20};
  std::unique_ptr<RemoteRegistrar> registrar_;
  std::unique_ptr<ResourceManager> manager_;
  std::unique_ptr<DatasetEngine> datasets_;
};

// An empty folder of this process, for its inputs' files.
const std::string& ScratchFolder();

inline absl::string_view AsText(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace tensoryard::fuzz
