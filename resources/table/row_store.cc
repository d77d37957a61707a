#include "resources/table/row_store.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "resources/resource.h"
#include "tensor/status.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace tensoryard {
namespace {

constexpr RowNumber kNoRow = KeyIndex::kNoRow;

constexpr int64_t kLead = 12;  // How many keys each step of a lookup is ahead of the next.

inline KeyHash HashBytes(const void* bytes, size_t length, uint64_t seed) {
  return {.part = static_cast<uint32_t>(XXH3_64bits(bytes, length) % KeyIndex::kPartCount),
          .tag = static_cast<uint32_t>(XXH3_64bits_withSeed(bytes, length, seed))};
}

int64_t TextBound(const Tensor& tensor) {
  if (tensor.dtype() != DType::kString) return 0;
  return tensor.TextBytes() + tensor.size() * Column::kStringOverheadBytes;
}

// `overhead` counts for each string that is not empty.
int64_t RowTextBytes(DType dtype, const std::byte* row, int64_t width, int64_t overhead = 0) {
  int64_t bytes = 0;
  for (int64_t i = 0; dtype == DType::kString && i < width; ++i) {
    const absl::string_view text = reinterpret_cast<const absl::string_view*>(row)[i];
    if (!text.empty()) bytes += text.size() + overhead;
  }
  return bytes;
}

}  // namespace

RowStore::RowStore(DType key_dtype, int64_t key_width, DType value_dtype, int64_t value_width,
                   OptimizerSlotLayout slot_layout, bool tracks_use, MemoryBudget* budget,
                   uint64_t edition)
    : key_dtype_(key_dtype),
      key_width_(key_width),
      key_format_(key_dtype, key_width),
      value_dtype_(value_dtype),
      value_width_(value_width),
      id_(static_cast<int64_t>(NewId())),
      seed_(edition != 0 ? edition : NewId()),
      is_sharded_(edition != 0),
      keys_(key_dtype, key_width),
      values_(value_dtype, value_width),
      slot_layout_(slot_layout),
      slots_(slot_layout.width > 0 ? std::make_unique<Column>(DType::kFloat32, slot_layout.width)
                                   : nullptr),
      usage_(tracks_use ? std::make_unique<RowUsage>() : nullptr),
      memory_(budget) {
  memory_.Resize(bytes());
}

int64_t RowStore::bytes() const {
  constexpr int64_t kOwnBytes = 2048;  // This object without its index, and its small allocations.
  int64_t bytes = kOwnBytes + index_.bytes() + numbers_.bytes();
  ForEachColumn(*this, [&](const Column& column) { bytes += column.slack_bytes(); });
  return bytes + content_bytes() + numbers_.holes() * fixed_row_bytes();
}

int64_t RowStore::GrowthBound(const Tensor& keys, const Tensor& values) const {
  return keys.size() / key_width_ * (KeyIndex::kBytesPerKey + fixed_row_bytes()) + TextBound(keys) +
         TextBound(values);
}

int64_t RowStore::KeyBytesOf(RowNumber row) const {
  return keys_.row_bytes() + RowTextBytes(key_dtype_, keys_.At(row), key_width_);
}

int64_t RowStore::ValueBytesOf(RowNumber row) const {
  return values_.row_bytes() + RowTextBytes(value_dtype_, values_.At(row), value_width_);
}

int64_t RowStore::BytesOf(const std::byte* key, const std::byte* values) const {
  return fixed_row_bytes() + KeyIndex::kBytesPerKey +
         RowTextBytes(key_dtype_, key, key_width_, Column::kStringOverheadBytes) +
         RowTextBytes(value_dtype_, values, value_width_, Column::kStringOverheadBytes);
}

inline KeyHash RowStore::Hash(const std::byte* key) const {
  if (is_sharded_) {
    if (key_dtype_ != DType::kInt64 || key_width_ != 1) {
      return {static_cast<uint32_t>(HashSlotOfKey(key_dtype_, key, key_width_)),
              static_cast<uint32_t>(key_format_.Hash(key, seed_))};
    }
    return {static_cast<uint32_t>(HashSlotOfHash(MixBits(*reinterpret_cast<const uint64_t*>(key)))),
            static_cast<uint32_t>(XXH3_64bits_withSeed(key, sizeof(int64_t), seed_))};
  }
  // A constant length lets the compiler reduce the hash to a few instructions.
  if (keys_.row_bytes() == sizeof(int64_t)) return HashBytes(key, sizeof(int64_t), seed_);
  if (key_dtype_ != DType::kString) return HashBytes(key, keys_.row_bytes(), seed_);
  return {static_cast<uint32_t>(key_format_.Hash(key, 0) % KeyIndex::kPartCount),
          static_cast<uint32_t>(key_format_.Hash(key, seed_))};
}

inline bool RowStore::HasKey(RowNumber row, const std::byte* key) const {
  return key_format_.Equal(keys_.At(row), key);
}

RowNumber RowStore::Locate(const std::byte* key, KeyHash hash) const {
  return index_.Find(hash, [&](RowNumber row) { return HasKey(row, key); });
}

// A key's bucket in the index, and then its row, are prefetched while earlier keys are visited. So
// the cache misses of all three steps overlap.
template <bool kPrefetchValues, typename Visitor>
void RowStore::ForEachKey(const Tensor& keys, Visitor visit) const {
  struct UnderWay {
    KeyHash hash;
    RowNumber likely_row;
  };
  std::array<UnderWay, std::bit_ceil<size_t>(2 * kLead + 1)> ring;
  const int64_t count = keys.size() / key_width_;
  const int64_t key_bytes = keys_.row_bytes();
  const auto at = [&](int64_t i) -> UnderWay& {
    return ring[static_cast<size_t>(i) % ring.size()];
  };
  for (int64_t i = -2 * kLead; i < count; ++i) {
    if (const int64_t far = i + 2 * kLead; far < count)
      index_.Prefetch(at(far).hash = Hash(keys.data() + far * key_bytes));
    if (const int64_t near = i + kLead; near >= 0 && near < count) {
      const RowNumber row = index_.Find(at(near).hash, [](RowNumber) { return true; });
      at(near).likely_row = row;
      if (row != kNoRow) Prefetch(keys_.At(row));
      if (row != kNoRow && kPrefetchValues) values_.Prefetch(row);
    }
    if (i < 0) continue;
    const std::byte* key = keys.data() + i * key_bytes;
    const auto [hash, row] = at(i);
    visit(i, key, row == kNoRow || HasKey(row, key) ? row : Locate(key, hash));
  }
}

void RowStore::Find(const Tensor& keys, const std::byte* defaults, int64_t default_stride,
                    Tensor& values) const {
  const int64_t row_bytes = values_.row_bytes();
  std::byte* out = values.mutable_data();
  RowUsage* const usage = usage_.get();
  const Instant now = usage != nullptr ? Now() : Instant();
  ForEachKey<true>(keys, [&](int64_t i, const std::byte*, RowNumber row) {
    if (usage != nullptr && row != kNoRow) usage->Touch(row, now);
    const std::byte* source = row != kNoRow ? values_.At(row) : defaults + i * default_stride;
    std::memcpy(out + i * row_bytes, source, row_bytes);
  });
}

void RowStore::Contains(const Tensor& keys, Tensor& found) const {
  const absl::Span<bool> out = found.mutable_values<bool>();
  ForEachKey<false>(keys,
                    [&](int64_t i, const std::byte*, RowNumber row) { out[i] = row != kNoRow; });
}

std::vector<RowNumber> RowStore::Locate(const Tensor& keys) const {
  std::vector<RowNumber> rows(keys.size() / key_width_);
  ForEachKey<false>(keys, [&](int64_t i, const std::byte*, RowNumber row) { rows[i] = row; });
  return rows;
}

void RowStore::Touch(absl::Span<const RowNumber> rows) const {
  if (usage_ == nullptr) return;
  const Instant now = Now();
  for (const RowNumber row : rows) {
    if (row != kNoRow) usage_->Touch(row, now);
  }
}

absl::StatusOr<RowStore::Load> RowStore::LoadAfter(const Tensor& keys, const Tensor& values,
                                                   const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const DistinctKeys distinct, DistinctKeys::Of(key_format_, keys, allocator));
  TY_ASSIGN_OR_RETURN(const Reservation memory,
                      allocator.Reserve(distinct.keys.size() * sizeof(uint32_t)));
  std::vector<uint32_t> last(distinct.keys.size());
  for (size_t i = 0; i < distinct.places.size(); ++i) last[distinct.places[i]] = i;
  Load after = load();
  ForEachKey<false>(keys, [&](int64_t i, const std::byte* key, RowNumber row) {
    if (last[distinct.places[i]] != i) return;
    after.rows += row == kNoRow;
    after.bytes +=
        BytesOf(key, values.data() + i * values_.row_bytes()) - (row == kNoRow ? 0 : BytesOf(row));
  });
  return after;
}

int64_t RowStore::Growth(const Tensor& keys, const Tensor& values, int64_t leaving) const {
  int64_t absent = 0;
  ForEachKey<false>(keys,
                    [&](int64_t, const std::byte*, RowNumber row) { absent += row == kNoRow; });
  if (absent == 0) return TextBound(values);
  return std::max<int64_t>(absent - leaving - numbers_.holes(), 0) * fixed_row_bytes() +
         (index_.HasRoomFor(size() + absent - leaving) ? 0 : absent * KeyIndex::kBytesPerKey) +
         TextBound(keys) + TextBound(values);
}

RowNumber RowStore::FindOrAddRow(const std::byte* key) {
  const KeyHash hash = Hash(key);
  RowNumber row = Locate(key, hash);
  if (row != kNoRow) return row;
  const int64_t end = numbers_.end();
  row = numbers_.Take();
  if (row == end) ForEachColumn(*this, [](Column& column) { column.Grow(); });
  if (usage_) usage_->Start(row);
  keys_.Store(row, key);
  index_.Insert(hash, row);
  return row;
}

void RowStore::Upsert(const Tensor& keys, const Tensor& values, const std::optional<Tensor>& slots,
                      absl::Span<const RowNumber> numbers) {
  const bool has_more = slots_ != nullptr || usage_ != nullptr;
  const Instant now = usage_ ? Now() : Instant();
  const auto store = [&](int64_t i, const std::byte* key, RowNumber row) {
    // FindOrAddRow searches again, because this batch may have just added an equal key.
    if (row == kNoRow) row = FindOrAddRow(key);
    values_.Store(row, values.data() + i * values_.row_bytes());
    if (!has_more) return;
    if (usage_) usage_->Touch(row, now);
    if (slots) {
      slots_->Store(row, slots->data() + i * slot_bytes());
    } else if (slots_) {
      slot_layout_.Start(reinterpret_cast<float*>(slots_->MutableAt(row)));
    }
  };
  if (numbers.empty()) ForEachKey<true>(keys, store);
  for (size_t i = 0; i < numbers.size(); ++i)
    store(i, keys.data() + i * keys_.row_bytes(), numbers[i]);
  memory_.Resize(bytes());
}

void RowStore::Erase(const Tensor& keys) {
  ForEachKey<false>(keys, [&](int64_t, const std::byte* key, RowNumber row) {
    if (row != kNoRow && !numbers_.IsLive(row)) row = Locate(key, Hash(key));
    if (row == kNoRow) return;
    // A sharded table's rows are listed by tag. If they are erased in that order, the remaining
    // rows crowd one end of their sub-map, and would take quadratic time to move into a smaller
    // one.
    index_.Erase(Hash(key), row, /*shrinks_early=*/!is_sharded_);
    keys_.Release(row);
    values_.Release(row);
    numbers_.Free(row);
  });
  memory_.Resize(bytes());
}

bool RowStore::HasHoles(double share) const {
  constexpr int64_t kLeastBytes = 16 << 10;  // Closing fewer bytes of holes would free no page.
  const int64_t holes = numbers_.holes();
  return static_cast<double>(holes) > share * static_cast<double>(numbers_.end()) &&
         (size() == 0 || holes * fixed_row_bytes() >= kLeastBytes);
}

bool RowStore::Compact(int64_t most_rows) {
  for (numbers_.Trim(); numbers_.holes() > 0 && most_rows > 0; numbers_.Trim(), --most_rows) {
    const RowNumber from = numbers_.end() - 1;
    const RowNumber to = numbers_.Take();
    index_.Renumber(Hash(keys_.At(from)), from, to);
    ForEachColumn(*this, [&](Column& column) { column.Move(from, to); });
    numbers_.Free(from);
    ++moved_rows_;
  }
  ForEachColumn(*this, [&](Column& column) { column.Truncate(numbers_.end()); });
  memory_.Resize(bytes());
  return numbers_.holes() > 0;
}

void RowStore::Pack(int64_t most_bytes) {
  if (index_.needs_packing()) {
    index_.Pack(most_bytes);
  } else if (keys_.needs_packing()) {
    keys_.Pack(most_bytes);
  } else if (values_.needs_packing()) {
    values_.Pack(most_bytes);
  }
  memory_.Resize(bytes());
}

void RowStore::ChangeId() { id_ = static_cast<int64_t>(NewId()); }

int64_t RowStore::FindConflict(const Tensor& keys, const Tensor& values) const {
  int64_t conflict = -1;
  ForEachKey<true>(keys, [&](int64_t i, const std::byte*, RowNumber row) {
    if (conflict < 0 && row != kNoRow &&
        !ElementsEqual(value_dtype_, values_.At(row), values.data() + i * values_.row_bytes(),
                       value_width_)) {
      conflict = i;
    }
  });
  return conflict;
}

bool RowStore::HasSameRows(const RowStore& other) const {
  if (size() != other.size()) return false;
  for (int64_t row = 0; row < end_of_rows(); ++row) {
    if (!numbers_.IsLive(row)) continue;
    const RowNumber twin = other.Locate(keys_.At(row), other.Hash(keys_.At(row)));
    if (twin == kNoRow ||
        !ElementsEqual(value_dtype_, values_.At(row), other.values_.At(twin), value_width_)) {
      return false;
    }
  }
  return true;
}

RowStore::Range RowStore::NextRange(int64_t begin, int64_t max_bytes, bool with_slots) const {
  Range range{.begin = begin, .end = begin};
  for (; range.end < end_of_rows(); ++range.end) {
    if (!numbers_.IsLive(range.end)) continue;
    max_bytes -= KeyBytesOf(range.end) + ValueBytesOf(range.end) + (with_slots ? slot_bytes() : 0);
    if (max_bytes < 0 && range.live_count > 0) break;
    ++range.live_count;
  }
  return range;
}

void RowStore::CopyRange(const Range& range, Tensor& keys, Tensor& values,
                         std::optional<Tensor>& slots) const {
  std::byte* next_key = keys.mutable_data();
  std::byte* next_value = values.mutable_data();
  std::byte* next_slots = slots && slots_ ? slots->mutable_data() : nullptr;
  for (int64_t row = range.begin; row < range.end; ++row) {
    if (!numbers_.IsLive(row)) continue;
    next_key = std::copy_n(keys_.At(row), keys_.row_bytes(), next_key);
    next_value = std::copy_n(values_.At(row), values_.row_bytes(), next_value);
    if (next_slots != nullptr) next_slots = std::copy_n(slots_->At(row), slot_bytes(), next_slots);
  }
}

}  // namespace tensoryard
