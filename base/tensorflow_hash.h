// TensorFlow's hash functions, for the numbers that it and the daemon must both arrive at.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace tensoryard {

// MurmurHash64A (Appleby, 2008), with TensorFlow's seed.
inline uint64_t TensorFlowHash(std::string_view text) {
  constexpr uint64_t kFactor = 0xC6A4A7935BD1E995;
  const auto fold = [](uint64_t word) { return word ^ word >> 47; };
  uint64_t hash = 0xDECAFCAFFE ^ text.size() * kFactor;
  for (size_t start = 0; start < text.size(); start += 8) {
    const size_t length = std::min<size_t>(8, text.size() - start);
    uint64_t word = 0;
    std::memcpy(&word, text.data() + start, length);
    hash = (hash ^ (length == 8 ? fold(word * kFactor) * kFactor : word)) * kFactor;
  }
  return fold(fold(hash) * kFactor);
}

inline uint64_t CombineTensorFlowHashes(uint64_t a, uint64_t b) {
  return a ^ (b + 0x9E3779B97F4A7800 + (a << 10) + (a >> 4));
}

}  // namespace tensoryard
