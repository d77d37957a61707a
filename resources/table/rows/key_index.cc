#include "resources/table/rows/key_index.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace tensoryard {

KeyIndex::~KeyIndex() {
  for (const SubMap& sub_map : sub_maps_) {
    if (sub_map.capacity > 0) heap_.Free(sub_map.buckets, sub_map.bytes());
  }
}

void KeyIndex::Place(SubMap& sub_map, Bucket bucket) const {
  uint32_t at = Home(sub_map, bucket.tag);
  while (sub_map.buckets[at].row != kNoRow) at = sub_map.Next(at);
  sub_map.buckets[at] = bucket;
  ++sub_map.size;
}

void KeyIndex::Scatter() {
  tag_factor_ = 0x9E3779B1;  // Odd, and near 2^32 divided by the golden ratio.
  for (SubMap& sub_map : sub_maps_) Rehash(sub_map, sub_map.capacity);
}

void KeyIndex::Insert(KeyHash hash, RowNumber row) {
  SubMap& sub_map = sub_maps_[hash.sub_map];
  if (uint64_t{sub_map.size + 1} * 10 > uint64_t{sub_map.capacity} * 7) Grow(hash.sub_map);
  Place(sub_map, {hash.tag, row});
}

void KeyIndex::Grow(uint32_t number) {
  SubMap& sub_map = sub_maps_[number];
  // Sub-maps fill at the same rate. Once they are large enough for it to matter, each takes a
  // different step, so that from then on they do not all double in the same batch.
  constexpr uint32_t kStaggerAt = 32;
  uint64_t capacity = std::max<uint64_t>(4, uint64_t{sub_map.capacity} * 2);
  if (sub_map.capacity == kStaggerAt) capacity += capacity * number / kSubMapCount;
  capacity = std::min<uint64_t>(capacity, UINT32_MAX);
  if (capacity != sub_map.capacity) Rehash(sub_map, capacity);
}

void KeyIndex::Rehash(SubMap& sub_map, uint32_t capacity) {
  const SubMap old = std::exchange(sub_map, SubMap{.capacity = capacity});
  if (capacity > 0) sub_map.buckets = reinterpret_cast<Bucket*>(heap_.Allocate(sub_map.bytes()));
  std::uninitialized_fill_n(sub_map.buckets, capacity, Bucket());
  for (uint32_t at = 0; at < old.capacity; ++at) {
    if (old.buckets[at].row != kNoRow) Place(sub_map, old.buckets[at]);
  }
  if (old.capacity > 0) heap_.Free(old.buckets, old.bytes());
  bucket_count_ += int64_t{sub_map.capacity} - old.capacity;
  allocated_sub_maps_ += (sub_map.capacity > 0) - (old.capacity > 0);
}

void KeyIndex::Erase(KeyHash hash, RowNumber row, bool shrinks_early) {
  SubMap& sub_map = sub_maps_[hash.sub_map];
  uint32_t hole = Home(sub_map, hash.tag);
  while (sub_map.buckets[hole].row != row) hole = sub_map.Next(hole);
  // Later buckets of the probe run move back into the hole, so removals leave no tombstones.
  for (uint32_t at = sub_map.Next(hole); sub_map.buckets[at].row != kNoRow; at = sub_map.Next(at)) {
    const uint32_t home = Home(sub_map, sub_map.buckets[at].tag);
    const bool home_is_past_hole =
        hole < at ? (hole < home && home <= at) : (hole < home || home <= at);
    if (home_is_past_hole) continue;
    sub_map.buckets[hole] = sub_map.buckets[at];
    hole = at;
  }
  sub_map.buckets[hole] = {};
  constexpr uint32_t kFewKeys = 1024;
  if (--sub_map.size == 0) return Rehash(sub_map, 0);
  if (sub_map.size < sub_map.capacity / 16 && (shrinks_early || sub_map.size < kFewKeys))
    Rehash(sub_map, sub_map.capacity / 4);
}

void KeyIndex::Renumber(KeyHash hash, RowNumber from, RowNumber to) {
  SubMap& sub_map = sub_maps_[hash.sub_map];
  uint32_t at = Home(sub_map, hash.tag);
  while (sub_map.buckets[at].row != from) at = sub_map.Next(at);
  sub_map.buckets[at].row = to;
}

void KeyIndex::Pack(int64_t most_bytes) {
  if (sub_maps_to_pack_ == 0) {
    heap_.BeginPacking();
    sub_maps_to_pack_ = kSubMapCount;
  }
  while (sub_maps_to_pack_ > 0 && most_bytes > 0) {
    SubMap& sub_map = sub_maps_[--sub_maps_to_pack_];
    if (sub_map.capacity == 0) continue;
    Bucket* const before = sub_map.buckets;
    sub_map.buckets = reinterpret_cast<Bucket*>(heap_.Move(before, sub_map.bytes()));
    if (sub_map.buckets != before) most_bytes -= sub_map.bytes();
  }
}

std::vector<KeyIndex::Bucket> KeyIndex::ListScattered(const SubMap& sub_map, uint32_t first_tag,
                                                      int64_t count) {
  std::vector<Bucket> listed;
  std::copy_if(sub_map.buckets, sub_map.buckets + sub_map.capacity, std::back_inserter(listed),
               [=](Bucket bucket) { return bucket.row != kNoRow && bucket.tag >= first_tag; });
  if (std::ssize(listed) > count) {
    std::ranges::nth_element(listed, listed.begin() + count, {}, &Bucket::tag);
    std::erase_if(listed, [last = listed[count].tag](Bucket bucket) { return bucket.tag > last; });
  }
  std::ranges::sort(listed, {}, &Bucket::tag);
  return listed;
}

std::vector<KeyIndex::Bucket> KeyIndex::List(uint32_t number, uint32_t first_tag,
                                             int64_t count) const {
  const SubMap& sub_map = sub_maps_[number];
  std::vector<Bucket> listed;
  if (sub_map.size == 0) return listed;
  if (tag_factor_ != 1) return ListScattered(sub_map, first_tag, count);
  // An entry's home bucket rises with its tag, and no empty bucket lies between an entry and its
  // home. So a walk that stops at an empty bucket has missed no lower tag.
  for (uint64_t step = Home(sub_map, first_tag);; ++step) {
    const bool has_wrapped = step >= sub_map.capacity;
    const uint32_t at = has_wrapped ? step - sub_map.capacity : step;
    const Bucket bucket = sub_map.buckets[at];
    if (bucket.row == kNoRow) {
      if (has_wrapped || std::ssize(listed) >= count) break;
    } else if (bucket.tag >= first_tag && (Home(sub_map, bucket.tag) > at) == has_wrapped) {
      listed.push_back(bucket);
    }
  }
  std::ranges::sort(listed, {}, &Bucket::tag);
  return listed;
}

}  // namespace tensoryard
