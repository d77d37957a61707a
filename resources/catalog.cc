#include "resources/catalog.h"

namespace tensoryard {

EntryPtr Catalog::Find(const Handle& handle) const {
  const ReaderLock lock(mu_);
  const auto found = entries_.find(handle);
  return found == entries_.end() ? nullptr : *found;
}

void Catalog::Visit(const Handle& start, const std::function<bool(const EntryPtr&)>& visit) const {
  const ReaderLock lock(mu_);
  auto entry = entries_.lower_bound(start);
  while (entry != entries_.end() && visit(*entry)) ++entry;
}

void Catalog::Apply(Effect& effect) {
  const auto& update = static_cast<const Update&>(effect);
  for (const EntryPtr& entry : update.removed) entries_.erase(entry);
  if (update.added != nullptr) entries_.insert(update.added);
}

}  // namespace tensoryard
