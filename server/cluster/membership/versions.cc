#include "server/cluster/membership/versions.h"

#include <algorithm>

namespace tensoryard::cluster {
namespace {

// Bounds the history, which every daemon reads five times a second. An outdated state could pass
// for a later one only after this many daemon processes have written to it.
constexpr int kMostWriters = 256;

void Note(state::Identity& identity, const state::Version& version) {
  auto& history = *identity.mutable_history();
  const auto own = std::ranges::find(history, version.run(), &state::Version::run);
  state::Version& noted = own != history.end() ? *own : *history.Add();
  noted.set_run(version.run());
  noted.set_number(std::max(noted.number(), version.number()));
  std::sort(history.pointer_begin(), history.pointer_end(),
            [](const auto* a, const auto* b) { return a->number() < b->number(); });
  if (history.size() <= kMostWriters) return;
  identity.set_forgotten_through(std::max(identity.forgotten_through(), history[0].number()));
  history.DeleteSubrange(0, 1);
}

}  // namespace

int64_t RevisionOf(const state::Identity& identity, int64_t written_at) {
  // An expiring lease raises etcd's revision without a transaction, so clients may have seen
  // revisions beyond the saved one. The margin jumps past them.
  constexpr int64_t kMargin = int64_t{1} << 32;
  return written_at + (identity.restored_from() == 0 ? 0 : identity.restored_from() + kMargin);
}

state::Version VersionOf(const state::Identity& identity, int64_t revision) {
  if (!identity.history().empty()) return *identity.history().rbegin();
  state::Version version;
  version.set_number(revision);
  return version;
}

bool Includes(const state::Identity& identity, int64_t revision, const state::Version& version) {
  if (version.run() == 0) return VersionOf(identity, revision).number() >= version.number();
  return version.number() <= identity.forgotten_through() ||
         std::ranges::any_of(identity.history(), [&](const state::Version& each) {
           return each.run() == version.run() && each.number() >= version.number();
         });
}

void AddVersion(state::Identity& identity, uint64_t run, int64_t after) {
  state::Version version;
  version.set_run(run);
  version.set_number(std::max(after, VersionOf(identity, 0).number()) + 1);
  Note(identity, version);
}

void MergeHistory(state::Identity& identity, const state::Identity& other) {
  for (const state::Version& version : other.history()) Note(identity, version);
}

}  // namespace tensoryard::cluster
