// A named job's progress through one epoch of a dataset. Elements are known by their index in the
// pass. Each is free, *leased* to one of the job's readers, or *acknowledged* as done. A lease that
// runs out frees its elements for other readers, and counts as a failed *attempt* at each. An
// element that has used up its attempts is *failed*: it is set aside until it is requeued. Not
// thread-safe; the Dataset guards its jobs.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "resources/dataset/index_set.h"

namespace tensoryard {

// The fingerprint of each file that a pass has read, by its path under the dataset root.
using Fingerprints = std::map<std::string, uint64_t>;

// What one reader of a job has been given and has not acknowledged.
struct ReaderLeases {
  std::chrono::microseconds lease_duration{0};
  int64_t max_attempts = 0;  // 0 means no limit.
  // The leased indices, by the ticket of the request that took them, so that a retry of that
  // request can replace them. The reader chooses this number, which is unrelated to struct Ticket.
  std::map<int64_t, IndexSet> leases;
};

// Identifies a pass. Given the same pipeline and files, equal passes produce the same elements in
// the same order.
struct Pass {
  int64_t epoch = 0;
  uint64_t seed = 0;  // For the shuffles that have no seed of their own.

  bool operator==(const Pass&) const = default;
};

// One change to a job, as the journal stores it. The members are applied in the order of their
// declaration.
struct JobChange {
  std::string job;
  bool deletes = false;
  std::optional<Pass> starts;  // Creates the job, or forgets its progress.
  std::optional<int64_t> length;
  Fingerprints files;  // `files` and `acknowledged` are added to the job's own.
  IndexSet acknowledged;
  bool requeues = false;  // Frees the failed elements, with no attempts.
  IndexSet failed;
  std::map<int64_t, IndexSet> attempts;  // The elements whose failed attempts become this many.
  int64_t reader = 0;
  // Replaces what `reader` holds. A holding without leases removes the reader.
  std::optional<ReaderLeases> reader_leases;
};

struct Job {
  static constexpr size_t kMaxCutEpochs = 64;
  static constexpr int64_t kMaxAttempts = 1000;

  void Apply(const JobChange& change);

  // The change that ends all leases of `reader`, who must have some, and counts an attempt at those
  // of its elements that are in `blamed`. An element fails only if it is blamed alone, so that a
  // bad element takes no good ones with it; a `max_attempts` of 1 is the exception.
  JobChange EndLeases(const std::string& name, int64_t reader, const IndexSet& blamed) const;
  int64_t AttemptsAt(int64_t index) const;

  // The lowest index from `from` on that is free, or is in `reusable`.
  int64_t NextFree(int64_t from, const IndexSet& reusable) const;
  bool is_finished() const { return length && acknowledged.count() + failed.count() >= *length; }
  // Roughly the memory that the job takes.
  int64_t bytes() const;

  Pass pass;
  std::optional<int64_t> length;  // The epoch's element count, once its end has been seen.
  Fingerprints files;
  int64_t file_bytes = 0;
  IndexSet acknowledged;
  IndexSet leased;
  IndexSet failed;
  std::map<int64_t, IndexSet> attempts;  // The unfinished elements, by their failed attempts.
  int64_t lease_count = 0;
  std::map<int64_t, ReaderLeases> readers;
  // The latest epochs that a later one ended before they were finished. No record has them: they
  // follow from the order of the changes.
  std::set<int64_t> cut_epochs;
  bool has_started = false;
};

}  // namespace tensoryard
