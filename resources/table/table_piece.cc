#include "resources/table/table_piece.h"

#include "resources/table/table.h"
#include "resources/table/table_effect.h"

namespace tensoryard {

uint64_t TablePiece::edition() const { return table_.spec().edition; }

absl::StatusOr<std::shared_ptr<Resource>> TablePiece::NewEdition(uint64_t edition) const {
  TableSpec renewed = table_.CurrentSpec();
  renewed.edition = edition;
  return Table::Create(table_.handle(), renewed, table_.budget());
}

int64_t TablePiece::SizeIn(const HashSlotSet& hash_slots) const {
  const ReaderLock lock(table_.mutex());
  int64_t size = 0;
  for (int hash_slot = 0; hash_slot < kHashSlotCount; ++hash_slot)
    size += hash_slots[hash_slot] ? table_.store().SizeOf(hash_slot) : 0;
  return size;
}

absl::StatusOr<RowStore::Page> TablePiece::Scan(RowStore::Cursor cursor,
                                                const HashSlotSet& hash_slots, bool skips,
                                                int64_t max_bytes, const Allocator& allocator,
                                                bool with_optimizer_slots) const {
  // The edition seeds the index, so clients must not learn it.
  const auto contents = static_cast<int64_t>(MixBits(edition()) >> 32);
  if (cursor.position != 0 && cursor.contents != contents)
    return table_.Fail(absl::StatusCode::kAborted,
                       "an import replaced its rows during this export");
  auto page = table_.ReadPage(max_bytes, allocator, [&](const RowStore& store, int64_t bytes) {
    return store.ScanHashSlots(cursor.position, hash_slots, skips, bytes, with_optimizer_slots,
                               allocator);
  });
  if (page.ok()) page->next.contents = contents;
  return page;
}

Resource::Dump TablePiece::StartDumpOf(const HashSlotSet& hash_slots) const {
  const TargetVersion start = table_.CurrentVersion();
  const ReaderLock lock(table_.mutex());
  return {start, table_.EncodePages(table_.store().ReadHashSlots(hash_slots), /*replaces=*/false)};
}

absl::StatusOr<Write> TablePiece::RemoveRowsOf(const Encoded& page) {
  const Tensor& keys = page.tensors.front();
  return table_.Remove(Table::IsUsage(page) ? keys.Rows(0, 0) : keys);
}

absl::StatusOr<Encoded> TablePiece::Restrict(Encoded effect, const HashSlotSet& hash_slots,
                                             bool merges, const Allocator& allocator) const {
  if (merges && effect.type == TableEffect::kReplace) effect.type = TableEffect::kUpsert;
  if (merges && effect.type == TableEffect::kReplaceWithSlots)
    effect.type = TableEffect::kUpsertWithSlots;
  if (effect.type == TableEffect::kSettings) return effect;
  const bool is_usage = Table::IsUsage(effect);
  if (is_usage) TY_RETURN_IF_ERROR(table_.Named(effect.CheckCount(3)));
  // Each piece has its own clock and floor. Without them, the rows keep their ages and ranks.
  if (is_usage && merges) effect.tensors.back() = Tensor::Vector<int64_t>({0, 0});
  if (hash_slots.all()) return effect;
  if (effect.tensors.empty()) return table_.Named(effect.CheckCount(1));
  TY_RETURN_IF_ERROR(table_.CheckArguments(effect.tensors[0]).status());
  const KeySplit split = *KeySplit::Of(effect.tensors[0], table_.spec().key_shape.size());
  const std::vector<int64_t> places = split.PlacesIn(hash_slots);
  for (Tensor& tensor : absl::MakeSpan(effect.tensors).first(effect.tensors.size() - is_usage)) {
    if (!split.HasEntryForEachKey(tensor))
      return table_.Reject("a record has %s for keys of shape %s", tensor.spec(),
                           ShapeString(split.batch()));
    TY_ASSIGN_OR_RETURN(tensor, table_.Named(split.Take(tensor, places, allocator)));
  }
  return effect;
}

}  // namespace tensoryard
