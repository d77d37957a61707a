#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "client/cpp/internal/request.h"
#include "client/cpp/internal/roster.h"
#include "client/cpp/internal/split.h"

namespace tensoryard::client {

// Sends requests straight to a cluster's shards. Thread-safe. Private to the library.
class ShardRouter {
 public:
  // `roster` must outlive it.
  explicit ShardRouter(Roster& roster)
      : roster_(roster), max_message_bytes_(roster.home()->max_message_bytes()) {}

  void NoteTable(const ResourceInfo& info);

  // One attempt, as Exchange, at the shards that the request concerns. None if it has to go home.
  std::optional<absl::Status> TryDirect(Request& request, absl::Time deadline,
                                        absl::Duration grace);

 private:
  // A table's container, name and incarnation, or a draft's with its scope.
  using TableKey = std::tuple<std::string, std::string, uint64_t>;

  std::vector<KeyedOp> AsKeyed(absl::Span<const Op> ops) const;

  Roster& roster_;
  const int64_t max_message_bytes_;
  mutable std::mutex mu_;
  std::map<TableKey, KeyedOp::Shapes> sharded_;  // Guarded by mu_.
};

}  // namespace tensoryard::client
