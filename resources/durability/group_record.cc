#include "resources/durability/group_record.h"

#include "absl/container/flat_hash_set.h"

namespace tensoryard {
namespace {

const auto* const kNoContainer = new std::string();

const Resource* SharedResource(const Change& change, const Catalog& catalog) {
  if (change.target.get() == &catalog) return nullptr;
  const auto& resource = static_cast<const Resource&>(*change.target);
  return resource.is_shared() ? &resource : nullptr;
}

void AddUpdate(const Catalog::Update& update, RecordBuilder& record) {
  absl::flat_hash_set<uint64_t> removed;
  for (const EntryPtr& entry : update.removed) removed.insert(entry->resource->generation());
  for (const EntryPtr& entry : update.added) {
    record.AddBinding(*entry, /*creates=*/removed.erase(entry->resource->generation()) == 0);
  }
  record.header().mutable_dropped()->Assign(removed.begin(), removed.end());
  if (!update.settings) return;
  storage::Settings& settings = *record.header().mutable_settings();
  settings.set_durability(ToProto(update.settings->settings.durability));
  settings.set_clear(update.settings->clears_log);
  settings.set_promoted_spool(update.settings->promoted_spool);
}

}  // namespace

GroupSummary Summarize(absl::Span<const Change> changes, const Catalog& catalog) {
  GroupSummary summary;
  const auto note = [&](const std::string& container, bool is_visible) {
    summary.container = &container;
    summary.is_visible |= is_visible;
  };
  for (const Change& change : changes) {
    if (const Resource* resource = SharedResource(change, catalog)) {
      note(resource->container_name(), resource->is_published());
      summary.adds |= !change.effect->only_removes;
      summary.repeated_bytes += change.effect->repeated_bytes;
    }
    if (change.target.get() != &catalog) continue;
    summary.update = static_cast<const Catalog::Update*>(change.effect.get());
    for (const EntryPtr& entry : summary.update->added) {
      if (entry->is_shared()) note(entry->handle.container, !entry->destination);
      summary.adds = true;
    }
    for (const EntryPtr& entry : summary.update->removed) {
      // Log a removal only for a named resource or a commit's draft. Recovery drops other drafts
      // anyway, and abandoning one must work on a full disk.
      if (entry->handle.scope == 0 || IsCommitScope(entry->handle.scope))
        note(entry->handle.container, true);
      summary.drops |= entry->is_shared();
    }
    if (summary.update->carries_receipts) note(*kNoContainer, true);
    if (const auto& settings = summary.update->settings) {
      note(settings->container, true);
      summary.drops |= settings->clears_log;
    }
  }
  return summary;
}

void AddGroup(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
              const Catalog& catalog, RecordBuilder& record) {
  for (const Change& change : changes) {
    if (change.target.get() == &catalog)
      AddUpdate(static_cast<const Catalog::Update&>(*change.effect), record);
  }
  for (const Change& change : changes) {
    if (const Resource* resource = SharedResource(change, catalog))
      record.AddChange(resource->generation(), resource->EncodeEffect(*change.effect));
  }
  for (const Receipt& receipt : receipts) record.AddReceipt(receipt);
}

}  // namespace tensoryard
