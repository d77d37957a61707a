// How the ResourceManager lists and describes what it holds.
#include "resources/resource_manager.h"

namespace tensoryard {

std::vector<EntryPtr> ResourceManager::ListEntries(const Access& access,
                                                   const std::string& container,
                                                   const Handle& after, size_t limit) const {
  Handle start = {after.container, after.name, after.kind + '\0'};
  if (start.container < container) start = {.container = container};
  std::vector<EntryPtr> entries;
  catalog_->Visit(start, [&](const EntryPtr& entry) {
    if (entry->handle.scope != 0) return false;
    if (!container.empty() && entry->handle.container != container) return false;
    if (access.Allows(Right::kRead, entry->handle.container)) entries.push_back(entry);
    return entries.size() < limit;
  });
  return entries;
}

std::vector<ResourceInfo> ResourceManager::ListResources(const Access& access,
                                                         const std::string& container,
                                                         const Handle& after, size_t limit) const {
  std::vector<ResourceInfo> infos;
  for (const EntryPtr& entry : ListEntries(access, container, after, limit))
    infos.push_back(Describe(*entry));
  return infos;
}

ContainerInfo ResourceManager::DescribeContainer(const std::string& container) const {
  const std::vector<EntryPtr> entries = catalog_->NamedIn(container);
  ContainerInfo info = {
      .name = container,
      .resource_count = std::ssize(entries),
      .durability = catalog_->DurabilityOf(container),
      .has_own_durability = catalog_->SettingsOf(container).durability.has_value()};
  for (const EntryPtr& entry : entries) info.bytes += entry->resource->Describe().bytes;
  return info;
}

std::vector<ContainerInfo> ResourceManager::ListContainers(const Access& access,
                                                           const std::string& after,
                                                           size_t limit) const {
  absl::btree_set<std::string> names;
  catalog_->Visit({.container = after + '\0'}, [&](const EntryPtr& entry) {
    if (entry->handle.scope != 0) return false;
    if (access.Allows(Right::kRead, entry->handle.container)) names.insert(entry->handle.container);
    return names.size() < limit;
  });
  for (const auto& [name, settings] : catalog_->ListSettings(after)) {
    if (settings.durability && access.Allows(Right::kRead, name)) names.insert(name);
  }
  std::vector<ContainerInfo> containers;
  for (const std::string& name : names) {
    if (containers.size() < limit) containers.push_back(DescribeContainer(name));
  }
  return containers;
}

ResourceInfo Describe(const Entry& entry) {
  ResourceInfo info = entry.resource->Describe();
  info.handle = entry.handle;
  return info;
}

}  // namespace tensoryard
