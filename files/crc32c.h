// The checksum of TensorFlow's file formats.
#pragma once

#include <bit>
#include <cstdint>

#include "absl/strings/string_view.h"
#include "isa-l/crc.h"

namespace tensoryard {

class Crc32c {
 public:
  // `bytes` must be shorter than 2 GiB.
  Crc32c& Add(absl::string_view bytes) {
    auto* const data = reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data()));
    state_ = crc32_iscsi(data, static_cast<int>(bytes.size()), state_);
    return *this;
  }

  // The checksum in the form in which the files store it.
  uint32_t Masked() const { return std::rotr(~state_, 15) + 0xA282EAD8; }

 private:
  uint32_t state_ = ~0U;
};

}  // namespace tensoryard
