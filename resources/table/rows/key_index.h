// The hash index of a RowStore.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "resources/table/rows/column.h"
#include "resources/table/rows/small_heap.h"

namespace tensoryard {

// The two hashes of a key.
struct KeyHash {
  // Picks the sub-map. Unseeded, so equal in every process. In a sharded table it is the hash slot.
  uint32_t sub_map;
  // Places the key within its sub-map. Seeded, so that clients cannot choose colliding keys.
  uint32_t tag;
};

// Maps key hashes to row numbers. The keys themselves stay with their rows, so a bucket takes eight
// bytes whatever the key's type, and callers say whether a row really has their key. Not
// thread-safe.
//
// The index is made of many linear-probing sub-maps that grow one at a time, so no insert
// rehashes more than about a thousandth of the keys.
class KeyIndex {
 public:
  static constexpr uint32_t kSubMapCount = 1024;
  static constexpr RowNumber kNoRow = UINT32_MAX;
  // What a key adds to bytes(), averaged over growth.
  static constexpr int64_t kBytesPerKey = 24;

  KeyIndex() = default;
  KeyIndex(const KeyIndex&) = delete;
  ~KeyIndex();

  int64_t bytes() const {
    constexpr int64_t kAllocationBytes = 16;  // What malloc adds to each sub-map.
    return sizeof(sub_maps_) + bucket_count_ * sizeof(Bucket) +
           allocated_sub_maps_ * kAllocationBytes + heap_.gap_bytes();
  }

  // Whether the sub-maps can, on average, hold this many keys as they are.
  bool HasRoomFor(int64_t keys) const { return keys * 10 <= bucket_count_ * 7; }

  void Prefetch(KeyHash hash) const {
    const SubMap& sub_map = sub_maps_[hash.sub_map];
    tensoryard::Prefetch(sub_map.buckets + Home(sub_map, hash.tag));
  }

  // The first row under `hash` for which `is_match(row)` holds, or kNoRow.
  template <typename Predicate>
  RowNumber Find(KeyHash hash, Predicate is_match) const {
    const SubMap& sub_map = sub_maps_[hash.sub_map];
    if (sub_map.size == 0) return kNoRow;
    for (uint32_t at = Home(sub_map, hash.tag);; at = sub_map.Next(at)) {
      const Bucket bucket = sub_map.buckets[at];
      if (bucket.row == kNoRow || (bucket.tag == hash.tag && is_match(bucket.row)))
        return bucket.row;
    }
  }

  // `row` must be absent for Insert and present for Erase. Erase shrinks a sub-map that has become
  // sparse; without `shrinks_early`, only once the sub-map has few keys left.
  void Insert(KeyHash hash, RowNumber row);
  void Erase(KeyHash hash, RowNumber row, bool shrinks_early);
  void Renumber(KeyHash hash, RowNumber from, RowNumber to);

  // From now on, puts neighbouring tags far apart. Then no run of tags, as a cache meets when it
  // follows a scan, can crowd one part of a sub-map. But List has to read a whole sub-map.
  void Scatter();

  // Whether so many sub-maps have shrunk that the rest should be packed.
  bool needs_packing() const { return sub_maps_to_pack_ > 0 || heap_.needs_packing(); }
  // Packs about `most_bytes` of the sub-maps (see SmallHeap).
  void Pack(int64_t most_bytes);

  struct Bucket {
    uint32_t tag = 0;
    RowNumber row = kNoRow;
  };
  int64_t SizeOf(uint32_t sub_map) const { return sub_maps_[sub_map].size; }
  // Lists the entries of `sub_map` whose tags are `first_tag` or more, sorted by tag. The list
  // is complete up to its last tag, and has at least `count` entries unless the sub-map has no
  // more.
  std::vector<Bucket> List(uint32_t sub_map, uint32_t first_tag, int64_t count) const;

 private:
  struct SubMap {
    uint32_t Next(uint32_t at) const { return at + 1 == capacity ? 0 : at + 1; }
    size_t bytes() const { return capacity * sizeof(Bucket); }

    Bucket* buckets = nullptr;  // Allocated from `heap_`.
    uint32_t capacity = 0;
    uint32_t size = 0;
  };

  uint32_t Home(const SubMap& sub_map, uint32_t tag) const {
    return (uint64_t{tag * tag_factor_} * sub_map.capacity) >> 32;
  }
  void Place(SubMap& sub_map, Bucket bucket) const;
  static std::vector<Bucket> ListScattered(const SubMap& sub_map, uint32_t first_tag,
                                           int64_t count);
  void Grow(uint32_t number);
  void Rehash(SubMap& sub_map, uint32_t capacity);

  std::array<SubMap, kSubMapCount> sub_maps_;
  uint32_t tag_factor_ = 1;
  int64_t bucket_count_ = 0;
  int64_t allocated_sub_maps_ = 0;
  SmallHeap heap_;
  uint32_t sub_maps_to_pack_ = 0;
};

}  // namespace tensoryard
