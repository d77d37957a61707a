#include "resources/table/key_index.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace tensoryard {

KeyIndex::~KeyIndex() {
  for (const Part& part : parts_) {
    if (part.capacity > 0) heap_.Free(part.buckets, part.bytes());
  }
}

void KeyIndex::Part::Place(Bucket bucket) {
  uint32_t at = Home(bucket.tag);
  while (buckets[at].row != kNoRow) at = Next(at);
  buckets[at] = bucket;
  ++size;
}

void KeyIndex::Insert(KeyHash hash, RowNumber row) {
  Part& part = parts_[hash.part];
  if (uint64_t{part.size + 1} * 10 > uint64_t{part.capacity} * 7) Grow(hash.part);
  part.Place({hash.tag, row});
}

void KeyIndex::Grow(uint32_t part_number) {
  Part& part = parts_[part_number];
  // Sub-maps fill at the same rate. Once they are large enough for it to matter, each takes a
  // different step, so that from then on they do not all double in the same batch.
  constexpr uint32_t kStaggerAt = 32;
  uint64_t capacity = std::max<uint64_t>(4, uint64_t{part.capacity} * 2);
  if (part.capacity == kStaggerAt) capacity += capacity * part_number / kPartCount;
  capacity = std::min<uint64_t>(capacity, UINT32_MAX);
  if (capacity != part.capacity) Rehash(part, capacity);
}

void KeyIndex::Rehash(Part& part, uint32_t capacity) {
  const Part old = std::exchange(part, Part{.capacity = capacity});
  if (capacity > 0) part.buckets = reinterpret_cast<Bucket*>(heap_.Allocate(part.bytes()));
  std::uninitialized_fill_n(part.buckets, capacity, Bucket());
  for (uint32_t at = 0; at < old.capacity; ++at) {
    if (old.buckets[at].row != kNoRow) part.Place(old.buckets[at]);
  }
  if (old.capacity > 0) heap_.Free(old.buckets, old.bytes());
  bucket_count_ += int64_t{part.capacity} - old.capacity;
  allocated_parts_ += (part.capacity > 0) - (old.capacity > 0);
}

void KeyIndex::Erase(KeyHash hash, RowNumber row, bool shrinks_early) {
  Part& part = parts_[hash.part];
  uint32_t hole = part.Home(hash.tag);
  while (part.buckets[hole].row != row) hole = part.Next(hole);
  // Later buckets of the probe run move back into the hole, so removals leave no tombstones.
  for (uint32_t at = part.Next(hole); part.buckets[at].row != kNoRow; at = part.Next(at)) {
    const uint32_t home = part.Home(part.buckets[at].tag);
    const bool home_is_past_hole =
        hole < at ? (hole < home && home <= at) : (hole < home || home <= at);
    if (home_is_past_hole) continue;
    part.buckets[hole] = part.buckets[at];
    hole = at;
  }
  part.buckets[hole] = {};
  constexpr uint32_t kFewKeys = 1024;
  if (--part.size == 0) return Rehash(part, 0);
  if (part.size < part.capacity / 16 && (shrinks_early || part.size < kFewKeys))
    Rehash(part, part.capacity / 4);
}

void KeyIndex::Renumber(KeyHash hash, RowNumber from, RowNumber to) {
  Part& part = parts_[hash.part];
  uint32_t at = part.Home(hash.tag);
  while (part.buckets[at].row != from) at = part.Next(at);
  part.buckets[at].row = to;
}

void KeyIndex::Pack(int64_t most_bytes) {
  if (parts_to_pack_ == 0) {
    heap_.BeginPacking();
    parts_to_pack_ = kPartCount;
  }
  while (parts_to_pack_ > 0 && most_bytes > 0) {
    Part& part = parts_[--parts_to_pack_];
    if (part.capacity == 0) continue;
    Bucket* const before = part.buckets;
    part.buckets = reinterpret_cast<Bucket*>(heap_.Move(before, part.bytes()));
    if (part.buckets != before) most_bytes -= part.bytes();
  }
}

std::vector<KeyIndex::Bucket> KeyIndex::List(uint32_t part_number, uint32_t first_tag,
                                             int64_t count) const {
  const Part& part = parts_[part_number];
  std::vector<Bucket> listed;
  if (part.size == 0) return listed;
  // An entry's home bucket rises with its tag, and no empty bucket lies between an entry and its
  // home. So a walk that stops at an empty bucket has missed no lower tag.
  for (uint64_t step = part.Home(first_tag);; ++step) {
    const bool has_wrapped = step >= part.capacity;
    const uint32_t at = has_wrapped ? step - part.capacity : step;
    const Bucket bucket = part.buckets[at];
    if (bucket.row == kNoRow) {
      if (has_wrapped || std::ssize(listed) >= count) break;
    } else if (bucket.tag >= first_tag && (part.Home(bucket.tag) > at) == has_wrapped) {
      listed.push_back(bucket);
    }
  }
  std::ranges::sort(listed, {}, &Bucket::tag);
  return listed;
}

}  // namespace tensoryard
