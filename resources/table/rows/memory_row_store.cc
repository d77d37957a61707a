#include "resources/table/rows/memory_row_store.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "base/thread_pool.h"
#include "resources/resource.h"
#include "tensor/status.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace tensoryard {
namespace {

constexpr int64_t kLead = 12;  // How many keys each step of a lookup is ahead of the next.

inline KeyHash HashBytes(const void* bytes, size_t length, uint64_t seed) {
  return {.sub_map = static_cast<uint32_t>(XXH3_64bits(bytes, length) % KeyIndex::kSubMapCount),
          .tag = static_cast<uint32_t>(XXH3_64bits_withSeed(bytes, length, seed))};
}

int64_t TextBound(const Tensor& tensor) {
  if (tensor.dtype() != DType::kString) return 0;
  return tensor.TextBytes() + tensor.size() * Column::kStringOverheadBytes;
}

}  // namespace

MemoryRowStore::MemoryRowStore(const TableSpec& spec, MemoryBudget* budget)
    : spec_(spec),
      key_format_(spec.key_dtype, spec.key_width()),
      slot_layout_(spec.optimizer_slot_layout()),
      seed_(spec.is_sharded() ? spec.edition : NewId()),
      id_(static_cast<int64_t>(NewId())),
      keys_(spec.key_dtype, spec.key_width()),
      values_(spec.value_dtype, spec.value_width()),
      optimizer_slots_(slot_layout_.width > 0
                           ? std::make_unique<Column>(DType::kFloat32, slot_layout_.width)
                           : nullptr),
      memory_(budget) {
  memory_.Resize(bytes());
}

int64_t MemoryRowStore::bytes() const {
  constexpr int64_t kOwnBytes = 2048;  // This object without its index, and its small allocations.
  int64_t bytes = kOwnBytes + index_.bytes() + numbers_.bytes();
  ForEachColumn(*this, [&](const Column& column) { bytes += column.slack_bytes(); });
  if (marks_) bytes += numbers_.end() * marks_->column().row_bytes();
  return bytes + content_bytes() + numbers_.holes() * fixed_row_bytes();
}

int64_t MemoryRowStore::dump_bytes() const {
  if (!usage_) return content_bytes();
  // The pages of usage repeat the keys.
  const int64_t usage_bytes = keys_.row_bytes() + TableUsage::kColumns * sizeof(int64_t);
  return content_bytes() + size() * (usage_bytes - tracked_row_bytes()) + keys_.text_bytes();
}

int64_t MemoryRowStore::GrowthBound(const TableRows& rows) const {
  return key_format_.Count(rows.keys) * (KeyIndex::kBytesPerKey + fixed_row_bytes()) +
         TextBound(rows.keys) + TextBound(rows.values);
}

int64_t MemoryRowStore::BytesOf(const std::byte* key, const std::byte* values) const {
  return fixed_row_bytes() + KeyIndex::kBytesPerKey +
         TextBytes(spec_.key_dtype, key, keys_.width(), Column::kStringOverheadBytes) +
         TextBytes(spec_.value_dtype, values, values_.width(), Column::kStringOverheadBytes);
}

KeyHash MemoryRowStore::Hash(const std::byte* key) const {
  const DType dtype = spec_.key_dtype;
  if (spec_.is_sharded()) {
    if (dtype != DType::kInt64 || keys_.width() != 1) {
      return {static_cast<uint32_t>(HashSlotOfKey(dtype, key, keys_.width())),
              static_cast<uint32_t>(key_format_.Hash(key, seed_))};
    }
    return {static_cast<uint32_t>(HashSlotOfHash(MixBits(*reinterpret_cast<const uint64_t*>(key)))),
            static_cast<uint32_t>(XXH3_64bits_withSeed(key, sizeof(int64_t), seed_))};
  }
  // A constant length lets the compiler reduce the hash to a few instructions.
  if (keys_.row_bytes() == sizeof(int64_t)) return HashBytes(key, sizeof(int64_t), seed_);
  if (dtype != DType::kString) return HashBytes(key, keys_.row_bytes(), seed_);
  return {static_cast<uint32_t>(key_format_.Hash(key, 0) % KeyIndex::kSubMapCount),
          static_cast<uint32_t>(key_format_.Hash(key, seed_))};
}

RowNumber MemoryRowStore::Locate(const std::byte* key, KeyHash hash) const {
  return index_.Find(hash, [&](RowNumber row) { return key_format_.Equal(keys_.At(row), key); });
}

// A key's bucket in the index, and then its row, are prefetched while earlier keys are visited. So
// the cache misses of all three steps overlap.
template <bool kPrefetchValues, typename Visitor>
void MemoryRowStore::ForEachKey(const Tensor& keys, Visitor visit, int64_t begin,
                                int64_t end) const {
  struct UnderWay {
    KeyHash hash;
    RowNumber likely_row;
  };
  std::array<UnderWay, std::bit_ceil<size_t>(2 * kLead + 1)> ring;
  const int64_t count = std::min(key_format_.Count(keys), end);
  const int64_t key_bytes = keys_.row_bytes();
  const auto at = [&](int64_t i) -> UnderWay& {
    return ring[static_cast<size_t>(i) % ring.size()];
  };
  for (int64_t i = begin - 2 * kLead; i < count; ++i) {
    if (const int64_t far = i + 2 * kLead; far < count)
      index_.Prefetch(at(far).hash = Hash(keys.data() + far * key_bytes));
    if (const int64_t near = i + kLead; near >= begin && near < count) {
      const RowNumber row = index_.Find(at(near).hash, [](RowNumber) { return true; });
      at(near).likely_row = row;
      if (row != kNoRow) Prefetch(keys_.At(row));
      if (row != kNoRow && kPrefetchValues) values_.Prefetch(row);
    }
    if (i < begin) continue;
    const std::byte* key = keys.data() + i * key_bytes;
    const auto [hash, row] = at(i);
    visit(i, key, row == kNoRow || key_format_.Equal(keys_.At(row), key) ? row : Locate(key, hash));
  }
}

absl::StatusOr<int64_t> MemoryRowStore::Find(const Tensor& keys, const std::byte* defaults,
                                             int64_t default_stride, bool counts_as_use,
                                             Tensor& values) const {
  const int64_t row_bytes = values_.row_bytes();
  std::byte* out = values.mutable_data();
  RowUsage* const usage = counts_as_use ? usage_.get() : nullptr;
  const ServiceTime now = usage != nullptr ? clock_->now() : ServiceTime();
  std::atomic<int64_t> absent_count = 0;
  const auto find = [&](int64_t begin, int64_t end) {
    int64_t absent = 0;
    const auto copy = [&](int64_t i, const std::byte*, RowNumber row) {
      absent += row == kNoRow;
      if (usage != nullptr && row != kNoRow) usage->Touch(row, now);
      const std::byte* source = row != kNoRow ? values_.At(row) : defaults + i * default_stride;
      std::memcpy(out + i * row_bytes, source, row_bytes);
    };
    ForEachKey<true>(keys, copy, begin, end);
    absent_count += absent;
  };
  // Two threads that touch one row at once could count its two uses as one.
  usage != nullptr
      ? find(0, INT64_MAX)
      : ThreadPool::ForEachBlock(key_format_.Count(keys), kProbeBytes + row_bytes, find);
  return absent_count.load();
}

absl::Status MemoryRowStore::Contains(const Tensor& keys, Tensor& found) const {
  const absl::Span<bool> out = found.mutable_values<bool>();
  ForEachKey<false>(keys,
                    [&](int64_t i, const std::byte*, RowNumber row) { out[i] = row != kNoRow; });
  return absl::OkStatus();
}

std::vector<RowNumber> MemoryRowStore::Locate(const Tensor& keys) const {
  std::vector<RowNumber> rows(key_format_.Count(keys));
  const auto note = [&](int64_t i, const std::byte*, RowNumber row) { rows[i] = row; };
  ThreadPool::ForEachBlock(std::ssize(rows), kProbeBytes, [&](int64_t begin, int64_t end) {
    ForEachKey<false>(keys, note, begin, end);
  });
  return rows;
}

absl::StatusOr<RowStore::Fetched> MemoryRowStore::Fetch(const Tensor& keys, bool counts_as_use,
                                                        const Allocator& allocator) const {
  const int64_t count = key_format_.Count(keys);
  Fetched fetched;
  TY_ASSIGN_OR_RETURN(fetched.memory,
                      allocator.Reserve(count * (sizeof(Fetched::Row) + sizeof(RowNumber))));
  fetched.hints = {id_, Locate(keys)};
  fetched.rows.resize(count);
  RowUsage* const usage = counts_as_use ? usage_.get() : nullptr;
  const ServiceTime now = usage != nullptr ? clock_->now() : ServiceTime();
  for (int64_t i = 0; i < count; ++i) {
    const RowNumber row = fetched.hints.places[i];
    fetched.absent_count += row == kNoRow;
    if (row == kNoRow) continue;
    if (usage != nullptr) usage->Touch(row, now);
    fetched.rows[i] = {values_.At(row), optimizer_slots_ ? optimizer_slots_->At(row) : nullptr};
  }
  return fetched;
}

absl::StatusOr<RowStore::Load> MemoryRowStore::LoadAfter(const TableRows& rows,
                                                         const Allocator& allocator) const {
  const Tensor& keys = rows.keys;
  TY_ASSIGN_OR_RETURN(const DistinctKeys distinct, DistinctKeys::Of(key_format_, keys, allocator));
  TY_ASSIGN_OR_RETURN(const Reservation memory,
                      allocator.Reserve(distinct.keys.size() * sizeof(uint32_t)));
  std::vector<uint32_t> last(distinct.keys.size());
  for (size_t i = 0; i < distinct.places.size(); ++i) last[distinct.places[i]] = i;
  Load after = load();
  ForEachKey<false>(keys, [&](int64_t i, const std::byte* key, RowNumber row) {
    if (last[distinct.places[i]] != i) return;
    after.rows += row == kNoRow;
    after.bytes += BytesOf(key, rows.values.data() + i * values_.row_bytes()) -
                   (row == kNoRow ? 0 : BytesOf(row));
  });
  return after;
}

int64_t MemoryRowStore::Growth(const TableRows& rows, int64_t leaving) const {
  const auto& [keys, values, optimizer_slots] = rows;
  int64_t absent = 0;
  ForEachKey<false>(keys,
                    [&](int64_t, const std::byte*, RowNumber row) { absent += row == kNoRow; });
  if (absent == 0) return TextBound(values);
  return std::max<int64_t>(absent - leaving - numbers_.holes(), 0) * fixed_row_bytes() +
         (index_.HasRoomFor(size() + absent - leaving) ? 0 : absent * KeyIndex::kBytesPerKey) +
         TextBound(keys) + TextBound(values);
}

RowNumber MemoryRowStore::FindOrAddRow(const std::byte* key) {
  const KeyHash hash = Hash(key);
  RowNumber row = Locate(key, hash);
  if (row != kNoRow) return row;
  const int64_t end = numbers_.end();
  row = numbers_.Take();
  if (row == end) ForEachColumn(*this, [](Column& column) { column.Grow(); });
  if (usage_) usage_->Set(row, {}, /*rank=*/0);
  keys_.Store(row, key);
  index_.Insert(hash, row);
  return row;
}

void MemoryRowStore::Upsert(const TableRows& rows, const Hints& hints) {
  const bool has_more = optimizer_slots_ != nullptr || usage_ != nullptr;
  const ServiceTime now = usage_ ? clock_->now() : ServiceTime();
  const std::byte* const values = rows.values.data();
  const auto store = [&](int64_t i, const std::byte* key, RowNumber row) {
    // FindOrAddRow searches again, because this batch may have just added an equal key.
    if (row == kNoRow) row = FindOrAddRow(key);
    values_.Store(row, values + i * values_.row_bytes());
    if (!has_more) return;
    if (usage_) usage_->Touch(row, now, hints.uses.empty() ? 1 : hints.uses[i]);
    if (write_times_) SetWrittenAt(row, now);
    if (rows.optimizer_slots) {
      optimizer_slots_->Store(row, rows.optimizer_slots->data() + i * optimizer_slot_bytes());
    } else if (optimizer_slots_) {
      slot_layout_.Start(reinterpret_cast<float*>(optimizer_slots_->MutableAt(row)));
    }
  };
  if (hints.store_id == id_) {
    for (size_t i = 0; i < hints.places.size(); ++i)
      store(i, key_format_.At(rows.keys, i), hints.places[i]);
  } else {
    ForEachKey<true>(rows.keys, store);
  }
  memory_.Resize(bytes());
}

void MemoryRowStore::RemoveRow(RowNumber row) {
  // A sharded table's rows are listed by tag. If they are erased in that order, the remaining rows
  // crowd one end of their sub-map, and would take quadratic time to move into a smaller one.
  index_.Erase(Hash(keys_.At(row)), row, /*shrinks_early=*/!spec_.is_sharded() || marks_);
  keys_.Release(row);
  values_.Release(row);
  numbers_.Free(row);
}

void MemoryRowStore::Erase(const Tensor& keys) {
  ForEachKey<false>(keys, [&](int64_t, const std::byte* key, RowNumber row) {
    if (row != kNoRow && !numbers_.IsLive(row)) row = Locate(key, Hash(key));
    if (row != kNoRow) RemoveRow(row);
  });
  // Close holes at once only if they are over half of the store. A smaller share is likely to be
  // filled again, as after an eviction.
  if (HasHoles(/*share=*/0.5)) CloseHoles(key_format_.Count(keys));
  if (HasHoles(/*share=*/1.0 / 16)) has_many_holes_ = true;
  memory_.Resize(bytes());
}

bool MemoryRowStore::HasHoles(double share) const {
  constexpr int64_t kLeastBytes = 16 << 10;  // Closing fewer bytes of holes would free no page.
  const int64_t holes = numbers_.holes();
  return static_cast<double>(holes) > share * static_cast<double>(numbers_.end()) &&
         (size() == 0 || holes * fixed_row_bytes() >= kLeastBytes);
}

bool MemoryRowStore::CloseHoles(int64_t most_rows) {
  bool may_move = !scans_.AreUnderWay();
  int64_t moved = 0;
  for (numbers_.Trim(); may_move && numbers_.holes() > 0 && moved < most_rows; ++moved) {
    const RowNumber from = numbers_.end() - 1;
    may_move = !marks_ || !marks_->Has(from, RowMarks::kPins | RowMarks::kSpilling);
    if (!may_move) break;
    const RowNumber to = numbers_.Take();
    index_.Renumber(Hash(keys_.At(from)), from, to);
    ForEachColumn(*this, [&](Column& column) { column.Move(from, to); });
    numbers_.Free(from);
    numbers_.Trim();
  }
  if (moved > 0) id_ = static_cast<int64_t>(NewId());
  ForEachColumn(*this, [&](Column& column) { column.Truncate(numbers_.end()); });
  return may_move && numbers_.holes() > 0;
}

void MemoryRowStore::Pack() {
  if (index_.needs_packing()) return index_.Pack(kMaxInlineBytes);
  if (keys_.needs_packing()) return keys_.Pack(kMaxInlineBytes);
  if (values_.needs_packing()) values_.Pack(kMaxInlineBytes);
}

bool MemoryRowStore::Compact() {
  const int64_t most_rows = kMaxInlineBytes / (fixed_row_bytes() + 256) + 1;
  const bool holes_remain = HasHoles(0) && CloseHoles(most_rows);
  if (!holes_remain) Pack();
  has_many_holes_ = holes_remain || HasHoles(0);
  memory_.Resize(bytes());
  return holes_remain || needs_packing();
}

}  // namespace tensoryard
