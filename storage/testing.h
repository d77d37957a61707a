#pragma once

#include <string>
#include <utility>

#include "storage/byte_stream.h"

namespace tensoryard::storage {

class StringSource final : public ByteSource {
 public:
  explicit StringSource(absl::string_view bytes) : bytes_(bytes) {}

 private:
  absl::StatusOr<absl::string_view> NextChunk() override { return std::exchange(bytes_, {}); }

  absl::string_view bytes_;
};

}  // namespace tensoryard::storage
