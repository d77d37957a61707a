#include "resources/catalog.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace tensoryard {

ContainerSettings Catalog::SettingsOf(const std::string& container) const {
  const ReaderLock lock(mu_);
  const auto found = settings_.find(container);
  return found == settings_.end() ? ContainerSettings{} : found->second;
}

size_t Catalog::settings_count() const {
  const ReaderLock lock(mu_);
  return settings_.size();
}

size_t Catalog::entry_count() const {
  const ReaderLock lock(mu_);
  return entries_.size();
}

Durability Catalog::DurabilityOf(const std::string& container) const {
  const ContainerSettings settings = SettingsOf(container);
  return settings.durability.value_or(settings.kept_journaled ? Durability::kJournal
                                                              : default_durability_);
}

absl::btree_map<std::string, ContainerSettings> Catalog::ListSettings(
    const std::string& after) const {
  const ReaderLock lock(mu_);
  return {settings_.upper_bound(after), settings_.end()};
}

std::vector<EntryPtr> Catalog::NamedIn(const std::string& container) const {
  std::vector<EntryPtr> entries;
  Visit({.container = container}, [&](const EntryPtr& entry) {
    if (entry->handle.scope != 0 || entry->handle.container != container) return false;
    entries.push_back(entry);
    return true;
  });
  return entries;
}

std::vector<EntryPtr> Catalog::SharedEntries(const std::string& container) const {
  std::vector<EntryPtr> entries;
  const auto add = [&](const EntryPtr& entry) {
    if (entry->is_shared() && (container.empty() || entry->handle.container == container)) {
      entries.push_back(entry);
    }
  };
  // Hold the lock across both ranges, so that a draft committed meanwhile is seen exactly once.
  const ReaderLock lock(mu_);
  const auto first_private = entries_.lower_bound(Handle{.scope = 1});
  const auto last = container.empty() ? first_private
                                      : entries_.lower_bound(Handle{.container = container + '\0'});
  std::for_each(entries_.lower_bound(Handle{.container = container}), last, add);
  std::for_each(first_private, entries_.end(), add);
  return entries;
}

std::vector<EntryPtr> Catalog::EntriesOf(uint64_t scope) const {
  std::vector<EntryPtr> entries;
  Visit({.scope = scope}, [&](const EntryPtr& entry) {
    if (entry->handle.scope == scope) entries.push_back(entry);
    return entry->handle.scope == scope;
  });
  return entries;
}

EntryPtr Catalog::Find(const Handle& handle) const {
  const ReaderLock lock(mu_);
  const auto found = entries_.find(handle);
  return found == entries_.end() ? nullptr : *found;
}

EntryPtr Catalog::Follow(const Handle& handle) const {
  EntryPtr named = Find(handle);
  if (handle.incarnation == 0 || handle.scope != 0 ||
      (named != nullptr && named->handle.incarnation == handle.incarnation))
    return named;
  const ReaderLock lock(mu_);
  const auto renamed = incarnations_.find({handle.container, handle.incarnation});
  return renamed != incarnations_.end() && renamed->second->handle.kind == handle.kind
             ? renamed->second
             : named;
}

std::vector<uint64_t> Catalog::InheritedIncarnations(const std::vector<EntryPtr>& drafts) const {
  std::vector<uint64_t> inherited(drafts.size());
  std::set<uint64_t> taken;
  for (const bool by_name : {false, true}) {
    for (size_t i = 0; i < drafts.size(); ++i) {
      const Resource& draft = *drafts[i]->resource;
      Handle wanted = draft.handle();
      wanted.incarnation = by_name ? 0 : draft.backed_up_incarnation();
      const EntryPtr old = inherited[i] == 0 ? Follow(wanted) : nullptr;
      if (old == nullptr || (!by_name && old->handle.incarnation != wanted.incarnation)) continue;
      if (old->resource->CheckReplacement(draft).ok() &&
          taken.insert(old->handle.incarnation).second)
        inherited[i] = old->handle.incarnation;
    }
  }
  return inherited;
}

void Catalog::Visit(const Handle& start, const std::function<bool(const EntryPtr&)>& visit) const {
  const ReaderLock lock(mu_);
  auto entry = entries_.lower_bound(start);
  while (entry != entries_.end() && visit(*entry)) ++entry;
}

void Catalog::SetClosed(std::set<std::string, std::less<>> containers) {
  const MutexLock lock(closed_mu_);
  closed_ = std::move(containers);
  has_closed_ = !closed_.empty();
}

absl::Status Catalog::CheckOpen(absl::string_view container) const {
  if (!has_closed_) return absl::OkStatus();
  const MutexLock lock(closed_mu_);
  if (!closed_.contains(container)) return absl::OkStatus();
  return Error(absl::StatusCode::kUnavailable, "container %s is being restored in place",
               Quote(container));
}

void Catalog::Apply(Effect& effect) {
  const auto& update = static_cast<const Update&>(effect);
  for (const EntryPtr& entry : update.removed) {
    entries_.erase(entry);
    if (entry->handle.scope == 0)
      incarnations_.erase({entry->handle.container, entry->handle.incarnation});
  }
  for (const EntryPtr& entry : update.added) {
    entries_.insert(entry);
    if (entry->handle.scope != 0) continue;
    incarnations_.insert({{entry->handle.container, entry->handle.incarnation}, entry});
    entry->resource->SetName(entry->handle.name);
    entry->resource->is_published_ = true;
  }
  if (!update.settings) return;
  const ContainerSettings& settings = update.settings->settings;
  if (settings.durability || settings.kept_journaled) {
    settings_[update.settings->container] = settings;
  } else {
    settings_.erase(update.settings->container);
  }
}

}  // namespace tensoryard
