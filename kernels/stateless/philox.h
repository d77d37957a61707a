// The random number generator of the random ops and of shuffles.
#pragma once

#include <array>
#include <cstdint>

namespace tensoryard {

// Philox4x32-10 (Salmon and others, 2011), the random numbers that TensorFlow uses: a key and a
// 128-bit counter give a block of four words.
struct Philox {
  using Words = std::array<uint32_t, 4>;

  Words Block() const {
    const auto low = [](uint64_t number) { return static_cast<uint32_t>(number); };
    const auto high = [](uint64_t number) { return static_cast<uint32_t>(number >> 32); };
    Words block = {low(counter_low), high(counter_low), low(counter_high), high(counter_high)};
    std::array<uint32_t, 2> keys = {low(key), high(key)};
    for (int round = 0; round < 10; ++round, keys[0] += 0x9E3779B9, keys[1] += 0xBB67AE85) {
      const uint64_t left = uint64_t{0xD2511F53} * block[0];
      const uint64_t right = uint64_t{0xCD9E8D57} * block[2];
      block = {high(right) ^ block[1] ^ keys[0], low(right), high(left) ^ block[3] ^ keys[1],
               low(left)};
    }
    return block;
  }

  Philox After(uint64_t blocks) const {
    const uint64_t sum = counter_low + blocks;
    return {key, sum, counter_high + (sum < blocks ? 1 : 0)};
  }

  uint64_t key = 0;
  uint64_t counter_low = 0;
  uint64_t counter_high = 0;
};

}  // namespace tensoryard
