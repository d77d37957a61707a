// How a mirror changes its copy, so that readers see no half of a transaction or a restore.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/cpp/client.h"

namespace tensoryard::cli {

// A resource's name and kind.
using MirroredName = std::pair<std::string, std::string>;

// Holds changes back from the copy until the mirror knows that they add up to a state of the
// source.
//
// A resource that is copied whole is *staged*: its new contents, or its deletion, wait out of
// sight, and its later changes go straight to its draft. Changes to all other resources are
// *pending*. ApplyPending and CommitStaged each reach the copy at one instant. On a cluster, that
// holds for the resources of one name prefix. Not thread-safe.
class MirrorTarget {
 public:
  MirrorTarget(const client::Client& client, client::Container container,
               const client::ServerInfo& info);
  MirrorTarget(const MirrorTarget&) = delete;
  ~MirrorTarget();

  // Each of the three replaces what was staged or pending for the name. A table starts empty.
  absl::Status StageTable(const std::string& name, const client::TableLayout& layout);
  absl::Status StageVariable(const std::string& name, const Tensor& value);
  void StageDeletion(const MirroredName& name);
  void Forget(const MirroredName& name);
  bool is_staged(const MirroredName& name) const { return staged_.contains(name); }

  // Takes a change of type kStored, kRemoved or kAssigned.
  absl::Status Add(const client::Change& change);
  std::vector<MirroredName> pending_names() const;
  // Whether the pending changes fit one transaction.
  bool PendingFits() const;

  absl::Status ApplyPending(bool as_transaction);
  absl::Status CommitStaged();

 private:
  // Consecutive changes of one type to one resource, which become one op.
  struct Run {
    client::Change::Type type;
    std::vector<client::Rows> rows;
  };
  struct Staged {
    Handle handle;  // The draft, or the resource that is to be deleted.
    std::optional<client::TableImport> import;
    bool is_sharded = false;
  };

  Handle HandleOf(const MirroredName& name) const {
    return {container_.name(), name.first, name.second};
  }
  // Resources with the same number can change together. Nullopt for a cluster's sharded table.
  absl::StatusOr<std::optional<int>> GroupOf(const Handle& handle) const;

  const client::Client& client_;
  const client::Container container_;
  const int64_t max_message_bytes_;
  const bool is_cluster_;
  std::map<MirroredName, Staged> staged_;
  std::map<MirroredName, std::vector<Run>> pending_;
};

// Gives `copy` the `memory_bytes` of `layout`, if that has any.
absl::Status SetMemoryBytes(const client::Table& copy, const client::TableLayout& layout);

// Turns NOT_FOUND into OK.
inline absl::Status UnlessMissing(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace tensoryard::cli
