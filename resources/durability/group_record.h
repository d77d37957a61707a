// A group of changes as one record, for the journal and for standbys.
#pragma once

#include "resources/durability/record.h"

namespace tensoryard {

// What a group does to shared state.
struct GroupSummary {
  // Null if it does nothing that recovery has to know of. Empty if it only brings receipts.
  const std::string* container = nullptr;
  const Catalog::Update* update = nullptr;
  bool is_visible = false;  // As opposed to a change of drafts alone.
  bool adds = false;
  bool drops = false;
  int64_t repeated_bytes = 0;  // As in Effect.
};

GroupSummary Summarize(absl::Span<const Change> changes, const Catalog& catalog);

void AddGroup(absl::Span<const Change> changes, absl::Span<const Receipt> receipts,
              const Catalog& catalog, RecordBuilder& record);

}  // namespace tensoryard
