// An input is a serialized graph.
#include "tests/fuzz/mutator.h"
#include "tests/fuzz/yard.h"

namespace tensoryard::fuzz {

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  Mutator mutator(seed);
  std::string bytes(AsText(data, size));
  if (graph::Graph graph; mutator.Below(10) != 0 && graph.ParseFromString(bytes)) {
    mutator.Mutate(graph);
    bytes = graph.SerializeAsString();
  } else {
    Mutator::Mutate(bytes);
  }
  return Mutator::Deliver(bytes, data, size, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Yard().ReadDataset(AsText(data, size));
  return 0;
}

}  // namespace tensoryard::fuzz
