// Maps keys and resource names to hash slots, the partitions of a cluster. Clients and stored data
// rely on these hashes, so they can never change. docs/cluster.md specifies them.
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
inline HashSlotSet OneHashSlot(int hash_slot) { return HashSlotSet().set(hash_slot); }
inline bool Includes(const HashSlotSet& whole, const HashSlotSet& part) {
  return (part & ~whole).none();
}

// A set is serialized as 128 bytes, in which hash slot s is bit s % 8 of byte s / 8.
std::string HashSlotsToBytes(const HashSlotSet& hash_slots);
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

// Hashes the container and the part of the name before its first "/", so that resources with a
// common prefix stay on one shard. A private name that ends in a SuffixBeside gets the hash slot
// that the suffix states.
int HashSlotOfName(const Handle& handle);

// Returns a suffix for a private resource's name that puts the resource in the hash slot of
// `shared`. Empty if `shared` is itself private and has no such suffix.
std::string SuffixBeside(const Handle& shared);
// Whether `handle` is private and its name ends in a SuffixBeside.
bool IsBeside(const Handle& handle);

// How an op's input is divided among the shards of a sharded table. The values are those of
// ArgDef.Split in ops.proto, which explains each.
enum class Split { kWhole, kKeys, kRows, kFiniteRows, kRowsOrOne, kEntries };

// The hash slot of each key in one op's batch. It splits per-key tensors among shards, and joins
// the shards' results. A key's *place* is its index in the flattened batch.
class KeySplit {
 public:
  // Returns nullopt unless `keys` is a valid batch of table keys, each with `key_rank` axes.
  static std::optional<KeySplit> Of(const Tensor& keys, size_t key_rank);

  const Shape& batch() const { return batch_; }
  const HashSlotSet& hash_slots() const { return used_; }
  int HashSlotAt(int64_t place) const { return hash_slots_[place]; }
  // The places of the keys that belong to `hash_slots`, in ascending order.
  std::vector<int64_t> PlacesIn(const HashSlotSet& hash_slots) const;

  // Whether the shape of `tensor` starts with batch().
  bool HasEntryForEachKey(const Tensor& tensor) const;
  // Whether each shard gets only its own keys' part of `input`, rather than all of it.
  static bool IsDivided(const Tensor& input, Split rule, Dims row_shape);
  // Whether `input` fits its rule. If it does not, some shard would refuse the op after others had
  // applied their parts, so the op must not be split.
  bool Fits(const Tensor& input, Split rule, Dims row_shape) const;
  // Gathers the entries of `tensor` at `places`, as PlacesIn gives them, along a single first axis.
  // `tensor` must have an entry for each key.
  absl::StatusOr<Tensor> Take(const Tensor& tensor, absl::Span<const int64_t> places,
                              const Allocator& allocator = {}) const;

  struct Part {
    std::vector<int64_t> places;
    Tensor entries;
  };
  // The inverse of Take: puts each part's entries back at their places. The parts must cover each
  // key once. ABORTED if their dtypes or shapes disagree.
  absl::StatusOr<Tensor> Join(absl::Span<const Part> parts, const Allocator& allocator = {}) const;

 private:
  Shape batch_;
  std::vector<uint16_t> hash_slots_;
  HashSlotSet used_;
};

// Adds up the float32 parts that the shards return for a pooled lookup, and rounds the sum to
// `dtype`.
absl::StatusOr<Tensor> SumParts(absl::Span<const Tensor> parts, DType dtype,
                                const Allocator& allocator = {});

}  // namespace tensoryard
