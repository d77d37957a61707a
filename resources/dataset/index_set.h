// The set in which a job records which elements are leased or acknowledged.
#pragma once

#include <cstdint>

#include "absl/container/btree_map.h"

namespace tensoryard {

// A set of indices in [0, kEnd), kept as *runs* of consecutive indices. Every range is half-open.
// Not thread-safe.
class IndexSet {
 public:
  static constexpr int64_t kEnd = int64_t{1} << 62;

  // Maps the first index of each run to one past its last. Runs never overlap or adjoin.
  using Runs = absl::btree_map<int64_t, int64_t>;

  IndexSet() = default;
  IndexSet(int64_t first, int64_t end) { Add(first, end); }

  void Add(int64_t first, int64_t end);
  void Remove(int64_t first, int64_t end);
  void Add(const IndexSet& other);
  void Remove(const IndexSet& other);

  // The lowest index from `from` on that is not in the set.
  int64_t NextAbsent(int64_t from) const;
  bool Contains(int64_t index) const { return NextAbsent(index) != index; }

  const Runs& runs() const { return runs_; }
  int64_t count() const { return count_; }
  bool empty() const { return runs_.empty(); }

 private:
  Runs runs_;
  int64_t count_ = 0;
};

}  // namespace tensoryard
