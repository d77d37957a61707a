// The writes by which readers get a dataset's elements. Reading is a Write so that it can park at
// the dataset until a Run has produced the element, and so that a job can journal its leases.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/dataset/engine.h"

namespace tensoryard {

// The elements for one reply. A reader waits only for the first, and gets others if they are ready.
struct Page {
  // Set by the caller. A page exceeds `target_bytes` only if it has a single element, and never
  // exceeds `max_bytes`.
  int64_t max_elements = 1;
  int64_t target_bytes = INT64_MAX;
  int64_t max_bytes = INT64_MAX;
  std::function<int64_t(const Tensor&)> bytes_of = &Tensor::PackedBytes;

  std::vector<int64_t> indices;
  std::vector<Element> elements;
  bool is_last = false;
};

// The position of a reader outside any job, which acknowledges nothing. It is not journaled.
struct Cursor {
  int64_t reader = 0;  // Identifies the reader's Run.
  Pass pass;
  int64_t shards = 1;
  int64_t shard = 0;
  int64_t next = 0;
  bool has_ended = false;
};

// Fills `page` from `cursor` on, and advances `cursor`, which several reads may share. Unless the
// page is the last, the run keeps its elements for a retry until a later read moves past them.
Write ReadAt(DatasetEngine& engine, Dataset& dataset, std::shared_ptr<Cursor> cursor,
             std::shared_ptr<Page> page);
// Stops the run of a reader that quits before the end.
Write EndReading(DatasetEngine& engine, Dataset& dataset, int64_t reader);

struct JobReader {
  std::string job;
  int64_t epoch = 0;
  int64_t reader = 0;
};

// The arguments of TakeFromJob.
struct JobTake {
  int64_t ticket = 0;  // Identifies the page. A retry with the same ticket replaces its lease.
  // The ticket of an earlier page that has reached the reader and so will not be retried. Its lease
  // is merged with those of other such pages, under ticket 0.
  int64_t previous = 0;
  Micros lease_duration{0};  // How long the lease lasts.
  // If true, the last page comes only once every element is acknowledged. If false, it comes as
  // soon as no element is free to take.
  bool waits_for_others = true;
  int64_t max_attempts = 0;
  // Whether the last page may come although elements have failed. Only with `waits_for_others`.
  bool allows_failed = false;
  // Whether the reader was already in this epoch before this request, or wants to be treated so.
  bool is_under_way = false;
  // The client has seen that all epochs before this one had ended.
  int64_t reached = 0;
};

// Fills `page` and leases its elements to the reader. If the job does not exist or is at an earlier
// epoch than `who`, starts that epoch and gives an empty page. If the job is at a later epoch,
// gives an empty last page. A reader that is under way, or has waited, gets FAILED_PRECONDITION
// instead if either would pass over unfinished elements. With `max_elements` of 0, only waits until
// there is an element to take.
Write TakeFromJob(DatasetEngine& engine, Dataset& dataset, const JobReader& who, JobTake take,
                  std::shared_ptr<Page> page);

// Acknowledges `indices`, or else all elements that the reader has leased. `on_lost` gets the
// indices that the reader does not hold; in a transaction, those make the write ABORTED.
Write AcknowledgeInJob(DatasetEngine& engine, Dataset& dataset, JobReader who,
                       std::optional<std::vector<int64_t>> indices,
                       std::function<void(std::vector<int64_t>, WritePlan&)> on_lost);
// With `must_hold`, the write is ABORTED if the reader holds no element.
Write RenewInJob(Dataset& dataset, JobReader who, bool must_hold);
// Frees all elements that the reader holds, and counts an attempt at those in `blamed`.
Write ReleaseInJob(Dataset& dataset, JobReader who, IndexSet blamed);
// For a reader that cannot acknowledge: fills `page`, and acknowledges its elements at once. The
// page is empty if the job has no more elements, or does not exist. `on_end` then runs in the
// planner.
Write ConsumeInJob(DatasetEngine& engine, Dataset& dataset, const std::string& job,
                   std::shared_ptr<Page> page, std::function<absl::Status(WritePlan&)> on_end);
Write RequeueInJob(Dataset& dataset, std::string job);
Write DeleteJob(DatasetEngine& engine, Dataset& dataset, std::string job);

}  // namespace tensoryard
