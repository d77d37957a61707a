#pragma once

#include <atomic>
#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "tensor/memory.h"

namespace tensoryard {

// Counts how often keys without a row have been asked for, by their hashes. Soft state, and not
// thread-safe, except for bytes().
//
// Counts live in two generations. When the young one is full, or memory is, the old one is
// forgotten. So a count lasts while about a million other keys are seen.
class Sightings {
 public:
  static constexpr size_t kGenerationKeys = 900'000;  // Just fits a map of 2^20 slots.

  explicit Sightings(MemoryBudget& budget) : budget_(budget), memory_(&budget) {}

  int64_t bytes() const { return bytes_; }

  // Gives the count so far, these included.
  int64_t Add(uint64_t key, int64_t times);
  void Forget(uint64_t key);

 private:
  using Counts = absl::flat_hash_map<uint64_t, int64_t>;

  MemoryBudget& budget_;
  Counts young_;
  Counts old_;
  Reservation memory_;
  std::atomic<int64_t> bytes_ = 0;
};

}  // namespace tensoryard
