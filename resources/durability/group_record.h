// Encodes a group of changes as one record, for the journal and for standbys.
#pragma once

#include "resources/durability/record.h"

namespace tensoryard {

// What a group does to shared state.
struct GroupSummary {
  // The container that the group changes. Null if recovery need not know of the group, and empty if
  // the group only carries receipts.
  const std::string* container = nullptr;
  const Catalog::Update* update = nullptr;
  bool is_visible = false;  // False if the group only fills or creates drafts.
  bool adds = false;
  bool drops = false;
  int64_t repeated_bytes = 0;  // As in Effect.
};

GroupSummary Summarize(absl::Span<const Change> changes, const Catalog& catalog);

void AddGroup(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
              const Catalog& catalog, RecordBuilder& record);

}  // namespace tensoryard
