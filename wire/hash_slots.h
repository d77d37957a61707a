// Which slot of a cluster a key or a name belongs to. Clients and stored data rely on these hashes,
// so they can never change. docs/cluster.md states them.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tensor/tensor.h"
#include "tensor/value.h"

namespace tensoryard {

inline constexpr int kHashSlotCount = 1024;
using HashSlotSet = std::bitset<kHashSlotCount>;

inline HashSlotSet AllHashSlots() { return ~HashSlotSet(); }
inline HashSlotSet OneHashSlot(int slot) { return HashSlotSet().set(slot); }
inline bool Includes(const HashSlotSet& whole, const HashSlotSet& part) {
  return (part & ~whole).none();
}

// 128 bytes, in which slot s is bit s % 8 of byte s / 8.
std::string HashSlotsToBytes(const HashSlotSet& slots);
absl::StatusOr<HashSlotSet> HashSlotsFromBytes(absl::string_view bytes);

// MurmurHash3's 64-bit finalizer.
inline uint64_t MixBits(uint64_t bits) {
  bits = (bits ^ bits >> 33) * 0xff51afd7ed558ccd;
  bits = (bits ^ bits >> 33) * 0xc4ceb9fe1a85ec53;
  return bits ^ bits >> 33;
}
inline int HashSlotOfHash(uint64_t hash) { return static_cast<int>(hash >> 54); }

// A key is `width` elements of int32, int64 or string.
int HashSlotOfKey(DType dtype, const std::byte* key, int64_t width);

// Only what comes before a name's first "/" counts, so that resources can be kept together.
int HashSlotOfName(const Handle& handle);

// The end of the name of a private resource that has to be where `shared` is. SlotOfName heeds it.
std::string SuffixBeside(const Handle& shared);
bool IsBeside(const Handle& handle);

// The keys of one call, by slot.
class KeySplit {
 public:
  // None unless `keys` could be a table's, each with `key_rank` axes.
  static std::optional<KeySplit> Of(const Tensor& keys, size_t key_rank);

  const Shape& batch() const { return batch_; }
  const HashSlotSet& slots() const { return used_; }
  int HashSlotAt(int64_t place) const { return slots_[place]; }
  // Of the keys in these slots, in order.
  std::vector<int64_t> PlacesIn(const HashSlotSet& slots) const;

  // Whether its shape starts with the batch's.
  bool HasEntryForEachKey(const Tensor& tensor) const;
  // The entries of such a tensor, along one axis.
  absl::StatusOr<Tensor> Take(const Tensor& tensor, absl::Span<const int64_t> places,
                              const Allocator& allocator = {}) const;

  struct Part {
    std::vector<int64_t> places;
    Tensor entries;
  };
  // The reverse. The parts must cover each key once.
  absl::StatusOr<Tensor> Join(absl::Span<const Part> parts, const Allocator& allocator = {}) const;

 private:
  Shape batch_;
  std::vector<uint16_t> slots_;
  HashSlotSet used_;
};

// Adds up the shards' parts of pooled rows, in float32.
absl::StatusOr<Tensor> SumParts(absl::Span<const Tensor> parts, const Allocator& allocator = {});

}  // namespace tensoryard
