// Counting, scanning and copying a sharded table by hash slot.
#include <algorithm>

#include "resources/table/table.h"
#include "resources/table/table_effect.h"

namespace tensoryard {
namespace {

static_assert(KeyIndex::kPartCount == kHashSlotCount);

// Cursor::row holds the hash slot in its high 32 bits, and the next tag in its low 32 bits.
constexpr int64_t kEndOfHashSlots = int64_t{kHashSlotCount} << 32;

}  // namespace

absl::StatusOr<std::shared_ptr<Resource>> Table::NewEdition(uint64_t edition) const {
  TableSpec renewed = spec_;
  renewed.edition = edition;
  return Create(handle(), std::move(renewed), budget_);
}

int64_t Table::SizeIn(const HashSlotSet& slots) const {
  const ReaderLock lock(mu_);
  int64_t size = 0;
  for (int slot = 0; slot < kHashSlotCount; ++slot)
    size += slots[slot] * store_->index().SizeOf(slot);
  return size;
}

absl::StatusOr<Table::Rows> Table::CopyRows(absl::Span<const RowNumber> numbers, bool with_slots,
                                            const Allocator& allocator) const {
  std::vector<const std::byte*> places(numbers.size());
  const auto collect = [&, store = store_.get()](DType dtype, Dims shape, auto column) {
    std::ranges::transform(numbers, places.begin(), std::bind_front(column, store));
    return Named(Collect(dtype, shape, places, allocator));
  };
  Rows rows;
  TY_ASSIGN_OR_RETURN(rows.keys, collect(spec_.key_dtype, spec_.key_shape, &RowStore::KeyAt));
  TY_ASSIGN_OR_RETURN(rows.values,
                      collect(spec_.value_dtype, spec_.value_shape, &RowStore::ValuesAt));
  if (with_slots) {
    TY_ASSIGN_OR_RETURN(rows.slots,
                        collect(DType::kFloat32, {slots_.width}, &RowStore::OptimizerSlotsAt));
  }
  return rows;
}

absl::StatusOr<Table::Page> Table::ScanHashSlots(Cursor cursor, const HashSlotSet& slots,
                                                 bool skips, int64_t max_bytes,
                                                 const Allocator& allocator,
                                                 bool with_slots) const {
  // The edition seeds the index, so clients must not learn it.
  const auto contents = static_cast<int64_t>(MixBits(spec_.edition) >> 32);
  if (cursor.row != 0 && cursor.contents != contents)
    return Fail(absl::StatusCode::kAborted, "an import replaced its rows during this export");
  if (cursor.row < 0 || cursor.row > kEndOfHashSlots)
    return Reject("the cursor does not come from a scan");

  const ReaderLock lock(mu_);
  const int64_t slot_bytes = with_slots ? spec_.slot_bytes() : 0;
  const int64_t least_bytes = sizeof(int32_t) + spec_.row_bytes() + slot_bytes;
  std::vector<RowNumber> numbers;
  int64_t next = cursor.row;
  for (bool is_full = false; next < kEndOfHashSlots && !is_full;) {
    const int slot = HashSlotOf({.row = next});
    if (!slots[slot] && !skips) break;
    const int64_t wanted = std::max<int64_t>(max_bytes, 0) / least_bytes + 1;
    const auto listed = slots[slot]
                            ? store_->index().List(slot, static_cast<uint32_t>(next), wanted)
                            : std::vector<KeyIndex::Bucket>();
    for (const auto& [tag, row] : listed) {
      max_bytes -= store_->KeyBytesOf(row) + store_->ValueBytesOf(row) + slot_bytes;
      const int64_t after = (int64_t{slot} << 32) + tag + 1;
      // Rows with equal tags must share a page, because the cursor cannot point between them.
      is_full = max_bytes < 0 && !numbers.empty() && after != next;
      if (is_full) break;
      numbers.push_back(row);
      next = after;
    }
    if (!is_full && std::ssize(listed) < wanted) next = int64_t{slot + 1} << 32;
  }
  Page page = {.next = {contents, next}, .last = next == kEndOfHashSlots};
  TY_ASSIGN_OR_RETURN(page.rows, CopyRows(numbers, with_slots, allocator));
  return page;
}

Resource::Snapshot Table::StartSnapshotOf(const HashSlotSet& slots) const {
  // A hash slot's rows are sent in order of row number. In order of tag they would crowd one end of
  // the receiver's growing sub-map.
  auto next_page =
      [this, slots, slot = -1, numbers = std::vector<RowNumber>(), scan = scans_.BeginSnapshot()](
          int64_t max_bytes,
          const Allocator& allocator) mutable -> absl::StatusOr<std::optional<Encoded>> {
    while (numbers.empty()) {
      if (++slot >= kHashSlotCount) return std::nullopt;
      // The lock is released after this many rows, so that writers are not held up.
      constexpr int64_t kRowsPerStep = 1 << 14;
      for (int64_t tag = 0; slots[slot] && tag <= UINT32_MAX;) {
        const ReaderLock lock(mu_);
        const auto listed = store_->index().List(slot, tag, kRowsPerStep);
        for (const KeyIndex::Bucket& entry : listed) numbers.push_back(entry.row);
        if (std::ssize(listed) < kRowsPerStep) break;
        tag = int64_t{listed.back().tag} + 1;
      }
      std::ranges::sort(numbers, std::greater());
    }
    const ReaderLock lock(mu_);
    std::vector<RowNumber> taken;
    for (; !numbers.empty() && max_bytes > 0; numbers.pop_back()) {
      const RowNumber row = numbers.back();
      if (!store_->IsLive(row) ||
          HashSlotOfKey(spec_.key_dtype, store_->KeyAt(row), spec_.key_width()) != slot) {
        continue;
      }
      taken.push_back(row);
      max_bytes -= store_->BytesOf(row);
    }
    TY_ASSIGN_OR_RETURN(const Rows rows, CopyRows(taken, slots_.width > 0, allocator));
    return TableEffect::Encode(TableEffect::kUpsert, rows);
  };
  return {CurrentHistory(), std::move(next_page)};
}

absl::StatusOr<Encoded> Table::Restrict(Encoded effect, const HashSlotSet& slots, bool merges,
                                        const Allocator& allocator) const {
  if (merges && effect.type == TableEffect::kReplace) effect.type = TableEffect::kUpsert;
  if (merges && effect.type == TableEffect::kReplaceWithSlots)
    effect.type = TableEffect::kUpsertWithSlots;
  if (slots.all()) return effect;
  if (effect.tensors.empty()) return Named(effect.CheckCount(1));
  TY_RETURN_IF_ERROR(CheckArguments(effect.tensors[0], nullptr).status());
  const KeySplit split = *KeySplit::Of(effect.tensors[0], spec_.key_shape.size());
  const std::vector<int64_t> places = split.PlacesIn(slots);
  for (Tensor& tensor : effect.tensors) {
    if (!split.HasEntryForEachKey(tensor))
      return Reject("a record has %s for keys of shape %s", tensor.spec(),
                    ShapeString(split.batch()));
    TY_ASSIGN_OR_RETURN(tensor, Named(split.Take(tensor, places, allocator)));
  }
  return effect;
}

}  // namespace tensoryard
