#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <string>

#include "google/protobuf/message.h"

namespace tensoryard::fuzz {

// Changes protobuf messages field by field, since few changes of their bytes would still parse.
class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  size_t Below(size_t count) { return random_() % count; }

  // As libFuzzer would.
  static void Mutate(std::string& bytes);
  void Mutate(google::protobuf::Message& message);

  // For the end of LLVMFuzzerCustomMutator, whose other arguments these are.
  static size_t Deliver(const std::string& mutated, uint8_t* data, size_t size, size_t max_size);

 private:
  int64_t Number(int64_t old);
  // `index` is -1 unless the field is repeated.
  void MutateScalar(google::protobuf::Message& message,
                    const google::protobuf::FieldDescriptor& field, int index);
  void MutateList(google::protobuf::Message& message,
                  const google::protobuf::FieldDescriptor& field);

  std::minstd_rand random_;
};

}  // namespace tensoryard::fuzz
