// How a TieredRowStore is read page by page: for exports, dumps, sweeps, caps and expiry.
#include <algorithm>
#include <tuple>
#include <utility>

#include "resources/table/rows/tiered_row_store.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

constexpr int64_t kStretchBytes = 512 << 10;

int64_t StartOf(int64_t hash_slot) { return hash_slot << 32; }

}  // namespace

// Some rows in the order of their positions.
struct TieredRowStore::Stretch {
  // Returns the usage of the rows with the indices `chosen`, in the form that is stored.
  absl::StatusOr<TableUsage> UsageOf(absl::Span<const size_t> chosen,
                                     const Allocator& allocator) const {
    TableUsage stored = {.time = time, .floor = floor};
    TY_ASSIGN_OR_RETURN(stored.keys, KeysOf(chosen, allocator));
    TY_ASSIGN_OR_RETURN(
        stored.rows,
        Tensor::Allocate(DType::kInt64, {std::ssize(chosen), TableUsage::kColumns}, allocator));
    int64_t* next = stored.rows.mutable_values<int64_t>().data();
    for (const size_t i : chosen) {
      *next++ = (time - usage[i].used_at).count();
      *next++ = (time - usage[i].written_at).count();
      *next++ = usage[i].rank - floor;
    }
    return stored;
  }

  absl::StatusOr<Tensor> KeysOf(absl::Span<const size_t> chosen, const Allocator& allocator) const {
    std::vector<const std::byte*> keys;
    for (const size_t i : chosen) keys.push_back(KeyAt(i));
    return Collect(rows.keys.dtype(), Dims(rows.keys.shape()).subspan(1), keys, allocator);
  }

  // The indices of the rows whose usage satisfies `is_wanted`.
  std::vector<size_t> Select(absl::FunctionRef<bool(const StoredUsage&)> is_wanted) const {
    std::vector<size_t> chosen;
    for (size_t i = 0; i < usage.size(); ++i) {
      if (is_wanted(usage[i])) chosen.push_back(i);
    }
    return chosen;
  }

  const std::byte* KeyAt(size_t i) const { return At(rows.keys, i); }
  const std::byte* ValuesAt(size_t i) const { return At(rows.values, i); }
  const std::byte* At(const Tensor& tensor, size_t i) const {
    return tensor.data() + i * (tensor.data_bytes() / usage.size());
  }

  TableRows rows;
  std::vector<StoredUsage> usage;  // One for each row.
  bool has_usage = false;          // Whether `usage` and the next two mean anything.
  ServiceTime time{0};
  int64_t floor = 0;
};

EncodedRows TieredRowStore::UnsavedRows(int64_t begin, int64_t& end, int64_t max_bytes) const {
  EncodedRows rows;
  const int64_t most_rows = max_bytes / codec_.FixedBytes(/*has_usage=*/false) + 1;
  int64_t listed_rows = 0;
  for (int64_t at = begin; at < end;) {
    const ReaderLock lock(mu_);
    const int64_t hash_slot = at >> 32;
    const auto listed = cache_->index_.List(hash_slot, static_cast<uint32_t>(at), most_rows);
    bool is_full = false;
    for (const auto& [tag, row] : listed) {
      // Rows with equal tags must stay together, because no position lies between them.
      const int64_t after = StartOf(hash_slot) + tag + 1;
      is_full =
          after != at && at != begin && (rows.bytes() > max_bytes || listed_rows >= most_rows);
      if (is_full) break;
      if (marks_.Has(row, RowMarks::kUnsaved)) Encode(row, rows);
      ++listed_rows;
      at = after;
    }
    if (!is_full && std::ssize(listed) < most_rows) at = StartOf(hash_slot + 1);
    if (is_full) end = at;
  }
  rows.Sort();
  return rows;
}

// The cache is read before the disk. A row that the cache does not give then is on the disk, and
// stays there until it is removed.
absl::StatusOr<TieredRowStore::Stretch> TieredRowStore::ReadStretch(
    int64_t& position, const HashSlotSet& hash_slots, bool skips, int64_t max_bytes,
    bool with_optimizer_slots, const Allocator& allocator) const {
  if (position < 0 || position > kEndOfHashSlots)
    return Invalid("the cursor does not come from a scan");
  const int64_t fixed_bytes = cache_->keys_.row_bytes() + spec().row_bytes() +
                              (with_optimizer_slots ? spec().optimizer_slot_bytes() : 0);
  EncodedRows found;
  std::vector<Reservation> memory;
  int64_t page_bytes = 0;
  bool is_full = false;
  // Returns whether the page takes more.
  const auto add = [&](absl::string_view key, absl::string_view row) {
    if (row.empty()) return true;
    const int64_t at = RowCodec::PositionOf(key);
    page_bytes += fixed_bytes + codec_.TextBytes(key, row);
    is_full =
        page_bytes > max_bytes && found.size() > 0 && at != found.PositionOf(found.size() - 1);
    if (is_full) position = at;
    if (!is_full) found.Add(key, row);
    return !is_full;
  };
  while (!is_full && position < kEndOfHashSlots) {
    int64_t end_slot = position >> 32;
    while (end_slot < kHashSlotCount && hash_slots[end_slot]) ++end_slot;
    if (end_slot == position >> 32) {
      if (!skips) break;
      position = StartOf(end_slot + 1);
      continue;
    }
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    const int64_t bytes_before = found.bytes();
    int64_t end = StartOf(end_slot);
    const EncodedRows unsaved = UnsavedRows(position, end, std::min(max_bytes, kStretchBytes));
    size_t next = 0;
    const auto merge = [&](absl::string_view key, absl::string_view row) {
      // A long page is read in steps, so that its memory can be refused in time.
      const int64_t at = RowCodec::PositionOf(key);
      if (found.bytes() - bytes_before > 4 * kStretchBytes &&
          at != found.PositionOf(found.size() - 1)) {
        end = found.PositionOf(found.size() - 1) + 1;
        return false;
      }
      for (; next < unsaved.size() && unsaved.KeyOf(next) <= key; ++next) {
        if (unsaved.KeyOf(next) == key) return add(key, unsaved.RowOf(next++));
        if (!add(unsaved.KeyOf(next), unsaved.RowOf(next))) return false;
      }
      return add(key, row);
    };
    TY_RETURN_IF_ERROR(cold_.Scan(RowCodec::Prefix(position), RowCodec::Prefix(end), merge));
    for (; !is_full && next < unsaved.size() && unsaved.PositionOf(next) < end; ++next)
      add(unsaved.KeyOf(next), unsaved.RowOf(next));
    if (!is_full) position = end;
    if (!is_full && page_bytes > allocator.max_reply_bytes)
      return MessageTooLarge("reply", page_bytes, allocator.max_reply_bytes);
    TY_ASSIGN_OR_RETURN(memory.emplace_back(),
                        allocator.ForTemporaries().Reserve(2 * (found.bytes() - bytes_before)));
  }

  const auto count = static_cast<int64_t>(found.size());
  Stretch stretch = {.usage = std::vector<StoredUsage>(count)};
  const Periods periods = [&] {
    const ReaderLock lock(mu_);
    stretch.has_usage = cache_->usage_ != nullptr;
    stretch.time = TimeOfUse();
    stretch.floor = stretch.has_usage ? cache_->usage_->floor() : 0;
    return periods_;
  }();
  auto& [keys, values, slots] = stretch.rows;
  TY_ASSIGN_OR_RETURN(
      keys, Tensor::Allocate(spec().key_dtype, Concat({count}, spec().key_shape), allocator));
  TY_ASSIGN_OR_RETURN(
      values, Tensor::Allocate(spec().value_dtype, Concat({count}, spec().value_shape), allocator));
  if (with_optimizer_slots) {
    TY_ASSIGN_OR_RETURN(slots, Tensor::Allocate(DType::kFloat32,
                                                {count, spec().optimizer_slot_width()}, allocator));
  }
  const int64_t row_bytes = spec().row_bytes();
  const int64_t slot_bytes = spec().optimizer_slot_bytes();
  for (int64_t i = 0; i < count; ++i) {
    TY_RETURN_IF_ERROR(
        codec_.DecodeKey(found.KeyOf(i), keys.mutable_data() + i * cache_->keys_.row_bytes()));
    TY_RETURN_IF_ERROR(codec_.DecodeRow(found.RowOf(i), values.mutable_data() + i * row_bytes,
                                        slots ? slots->mutable_data() + i * slot_bytes : nullptr,
                                        stretch.usage[i]));
    stretch.usage[i] = periods.Renewed(stretch.usage[i]);
  }
  TY_ASSIGN_OR_RETURN(keys, std::move(keys).OwnText(allocator));
  TY_ASSIGN_OR_RETURN(values, std::move(values).OwnText(allocator));
  return stretch;
}

absl::StatusOr<TieredRowStore::Stretch> TieredRowStore::ReadStretch(
    std::optional<Cursor>& cursor, const Allocator& allocator) const {
  int64_t position = cursor.value_or(Cursor()).position;
  TY_ASSIGN_OR_RETURN(Stretch stretch,
                      ReadStretch(position, AllHashSlots(), /*skips=*/true, kStretchBytes,
                                  /*with_optimizer_slots=*/false, allocator.ForTemporaries()));
  cursor = position < kEndOfHashSlots ? std::optional(Cursor{id_, position}) : std::nullopt;
  return stretch;
}

absl::StatusOr<RowStore::Page> TieredRowStore::ScanHashSlots(int64_t position,
                                                             const HashSlotSet& hash_slots,
                                                             bool skips, int64_t max_bytes,
                                                             bool with_optimizer_slots,
                                                             const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(Stretch stretch, ReadStretch(position, hash_slots, skips, max_bytes,
                                                   with_optimizer_slots, allocator));
  return Page{std::move(stretch.rows), {.position = position}, position == kEndOfHashSlots};
}

absl::StatusOr<RowStore::Page> TieredRowStore::Scan(Cursor cursor, int64_t max_bytes,
                                                    bool with_optimizer_slots,
                                                    const Allocator& allocator) const {
  // An export that began before the table was tiered goes on in the cache, which keeps all its rows
  // for that. The cache also words the error for any other cursor.
  const int64_t contents = id_ ^ 1;
  if (cursor.position != 0 && cursor.contents != contents)
    return cache_->Scan(cursor, max_bytes, with_optimizer_slots, allocator);
  TY_ASSIGN_OR_RETURN(Page page, ScanHashSlots(cursor.position, AllHashSlots(), /*skips=*/true,
                                               max_bytes, with_optimizer_slots, allocator));
  page.next.contents = contents;
  return page;
}

RowStore::PageReader TieredRowStore::ReadHashSlots(const HashSlotSet& hash_slots) const {
  return [store = weak_from_this(), hash_slots, position = int64_t{0}](
             int64_t max_bytes,
             const Allocator& allocator) mutable -> absl::StatusOr<std::optional<DumpPage>> {
    const std::shared_ptr<const TieredRowStore> held = store.lock();
    if (held == nullptr || position == kEndOfHashSlots) return std::nullopt;
    TY_ASSIGN_OR_RETURN(const Stretch stretch,
                        held->ReadStretch(position, hash_slots, /*skips=*/true, max_bytes,
                                          held->spec().optimizer_slot_width() > 0, allocator));
    DumpPage page = {stretch.rows};
    if (!stretch.has_usage) return page;
    TY_ASSIGN_OR_RETURN(
        page.usage, stretch.UsageOf(stretch.Select([](const auto&) { return true; }), allocator));
    return page;
  };
}

RowStore::Sweep TieredRowStore::StartSweep(int64_t /*rows_per_part*/) const {
  const int64_t part_count = std::clamp<int64_t>(dump_bytes() / kStretchBytes, 1, kHashSlotCount);
  auto read = [this, part_count](int64_t part, const Allocator& allocator, Sweep::Visitor visit) {
    const int64_t first = part * kHashSlotCount / part_count;
    const int64_t end = (part + 1) * kHashSlotCount / part_count;
    HashSlotSet hash_slots;
    for (int64_t hash_slot = first; hash_slot < end; ++hash_slot) hash_slots.set(hash_slot);
    for (int64_t position = StartOf(first); position < StartOf(end);) {
      TY_ASSIGN_OR_RETURN(const Stretch stretch,
                          ReadStretch(position, hash_slots, /*skips=*/false, kStretchBytes,
                                      /*with_optimizer_slots=*/false, allocator));
      std::vector<const std::byte*> keys;
      std::vector<const std::byte*> values;
      for (size_t i = 0; i < stretch.usage.size(); ++i) {
        keys.push_back(stretch.KeyAt(i));
        values.push_back(stretch.ValuesAt(i));
      }
      TY_RETURN_IF_ERROR(visit(keys, values));
    }
    return absl::OkStatus();
  };
  return {part_count, std::move(read)};
}

absl::StatusOr<RowStore::Expired> TieredRowStore::FindExpired(std::optional<Cursor>& cursor,
                                                              ServiceTime cutoff,
                                                              const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const Stretch stretch, ReadStretch(cursor, allocator));
  Expired expired = {.oldest = ServiceTime::max()};
  // Unless rows expire by their last write, `written_at` is the time of their last use.
  const std::vector<size_t> chosen = stretch.Select([&](const StoredUsage& usage) {
    if (usage.written_at > cutoff) expired.oldest = std::min(expired.oldest, usage.written_at);
    return usage.written_at <= cutoff;
  });
  if (chosen.empty()) return expired;
  TY_ASSIGN_OR_RETURN(expired.keys, stretch.KeysOf(chosen, allocator));
  return expired;
}

absl::StatusOr<TableUsage> TieredRowStore::ReadUsage(std::optional<Cursor>& cursor,
                                                     ServiceTime since,
                                                     const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const Stretch stretch, ReadStretch(cursor, allocator));
  return stretch.UsageOf(
      stretch.Select([&](const StoredUsage& usage) { return usage.used_at >= since; }), allocator);
}

// Positions are hashes, so the rows that follow a random one are a random sample.
absl::StatusOr<RowStore::Victims> TieredRowStore::ChooseVictims(Load excess, Eviction policy,
                                                                const Tensor& kept,
                                                                const Allocator& allocator) const {
  struct Sampled {
    int64_t rank;
    ServiceTime used_at;
    const std::byte* key;
    int64_t bytes;
  };
  Victims chosen;
  if (size() == 0) return chosen;
  const KeyFormat& format = cache_->key_format_;
  const int64_t kept_count = kept.size() > 0 ? format.Count(kept) : 0;
  const int64_t count = std::max(excess.rows, excess.bytes / (load().bytes / size()) + 1);
  const int64_t wanted = std::min(size(), count * kSamplesPerVictim + kLeastSamples);
  TY_ASSIGN_OR_RETURN(const Reservation memory,
                      allocator.Reserve((wanted + kept_count) * 2 * sizeof(Sampled)));
  KeyMap<bool> passed_over((KeyTraits(format)));
  for (int64_t i = 0; i < kept_count; ++i) passed_over[format.At(kept, i)] = true;

  std::vector<Sampled> sample;
  std::vector<Tensor> sampled_keys;
  int64_t sampled_bytes = 0;
  const int64_t start = StartOf(NewId() % kHashSlotCount) + static_cast<uint32_t>(NewId());
  const int64_t page_bytes = std::min(wanted * (load().bytes / size()), kStretchBytes);
  int64_t position = start;
  for (bool has_wrapped = false; std::ssize(sample) < wanted || sampled_bytes < excess.bytes;) {
    if (has_wrapped && position >= start) break;
    if (position == kEndOfHashSlots) std::tie(position, has_wrapped) = std::pair(0, true);
    TY_ASSIGN_OR_RETURN(const Stretch stretch,
                        ReadStretch(position, AllHashSlots(), /*skips=*/true, page_bytes,
                                    /*with_optimizer_slots=*/false, allocator));
    sampled_keys.push_back(stretch.rows.keys);
    for (size_t i = 0; i < stretch.usage.size(); ++i) {
      const std::byte* key = stretch.KeyAt(i);
      if (passed_over.contains(key) || (has_wrapped && PositionOf(key) >= start)) continue;
      sample.push_back({policy == Eviction::kLfu ? stretch.usage[i].rank : 0,
                        stretch.usage[i].used_at, key, BytesOf(key, stretch.ValuesAt(i))});
      sampled_bytes += sample.back().bytes;
    }
  }
  std::ranges::sort(sample, {},
                    [](const Sampled& row) { return std::pair(row.rank, row.used_at); });
  const auto is_enough = [&] {
    return chosen.load.rows >= excess.rows && chosen.load.bytes >= excess.bytes;
  };
  std::vector<const std::byte*> victims;
  for (size_t i = 0; i < sample.size() && !is_enough(); ++i) {
    victims.push_back(sample[i].key);
    chosen.load = {chosen.load.rows + 1, chosen.load.bytes + sample[i].bytes};
  }
  if (!is_enough()) return chosen;
  if (cache_->usage_ && !victims.empty())
    cache_->usage_->RaiseFloor(sample[victims.size() - 1].rank);
  TY_ASSIGN_OR_RETURN(chosen.keys, Collect(spec().key_dtype, spec().key_shape, victims, allocator));
  return chosen;
}

}  // namespace tensoryard
