// The counts behind a table's `admit_after` setting.
#pragma once

#include <atomic>
#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "tensor/memory.h"

namespace tensoryard {

// Counts how often each key without a row has been looked up, by the key's hash. The counts are not
// written to disk. Not thread-safe, except for bytes().
//
// Counts live in two generations. When the young generation is full, or memory is short, the old
// one is dropped and the young one takes its place. So a count normally lasts while about a million
// other keys are seen.
class Sightings {
 public:
  static constexpr size_t kGenerationKeys = 900'000;  // Just fits a map of 2^20 buckets.

  explicit Sightings(MemoryBudget& budget) : budget_(budget), memory_(&budget) {}

  int64_t bytes() const { return bytes_; }

  // Adds `times` to the key's count, and returns the new count.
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
