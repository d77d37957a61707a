// The rules of the tf.data service's dispatcher, as changes to one dataset's stored records.
//
// A *job* reads the dataset, and an *iteration* is one epoch of it. A *client* is one TensorFlow
// iterator, and the clients of an iteration divide its elements among them. Either the daemon runs
// an iteration, or TensorFlow's workers do, each in a *task*. With DYNAMIC sharding, the tasks draw
// *splits*, which are the items of the pipeline's sources, from the dispatcher.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "resources/dataset/dataset.h"
#include "tensorflow/data/service.pb.h"

namespace tensoryard::tf_data {

namespace tf = tensorflow::data;

// TensorFlow's sharding policies. Those after DYNAMIC are *static*: each worker has a fixed shard.
inline constexpr int kShardingOff = 0;
inline constexpr int kShardingDynamic = 1;
inline constexpr int kLastSharding = 5;

inline bool IsStatic(const dispatch::Job& job) { return job.sharding() > kShardingDynamic; }

// An id's low bits are its dataset's hash slot. Above them, any id but a task's has further bits of
// a hash of the dataset's name, which makes up the *tag*. A task's id has a serial number instead,
// since TensorFlow's workers keep only 31 bits of it.
inline constexpr int64_t kTagCount = int64_t{1} << 22;
inline constexpr int64_t kTaskIdCount = int64_t{1} << 31;
inline constexpr int64_t kRosterId = 1;
// The ids of jobs, iterations and clients are below this.
inline constexpr int64_t kIdCount = int64_t{1} << 55;
inline int HashSlotOfId(int64_t id) { return static_cast<int>(id & (kHashSlotCount - 1)); }

// The error for an id that no record has.
absl::Status Forgotten();

// Reads the stored records, and collects changes to them, which its own methods then see. Make a
// book for each attempt at a write. Not thread-safe.
class JobBook {
 public:
  static constexpr size_t kMaxRecords = 100'000;
  // A job without clients is remembered for kJobMemory, so that a late client does not get its
  // elements again. Workers drop an unfinished iteration without clients after kTaskMemory, unless
  // it has drawn splits.
  static constexpr std::chrono::hours kJobMemory{1};
  static constexpr std::chrono::minutes kTaskMemory{5};

  using Workers = std::vector<dispatch::Worker>;

  // `next_serial` gives numbers that rise, through restarts too.
  JobBook(const DispatchRecords& stored, std::string dataset_id, int64_t tag,
          std::function<int64_t()> next_serial)
      : stored_(stored),
        dataset_id_(std::move(dataset_id)),
        tag_(tag),
        next_serial_(std::move(next_serial)) {}

  absl::StatusOr<int64_t> AddJob(dispatch::Job job);
  // Adds a client to the job's iteration `repetition`, and returns the client's id. If that starts
  // the iteration on workers, it calls `choose` for them, and adds their tasks to `started`.
  absl::StatusOr<int64_t> Join(int64_t job, int64_t repetition,
                               const std::function<absl::StatusOr<Workers>()>& choose,
                               std::vector<tf::Assignment>& started);
  void Release(int64_t client);

  // The id of the client's iteration, and whether workers run it.
  absl::StatusOr<std::pair<int64_t, bool>> IterationOf(int64_t client) const;
  // Answers a client's heartbeat, with the tasks of workers only.
  absl::Status Report(const tf::ClientReport& report, tf::Heartbeat& reply);
  // The id of the task under which the client reads from the daemon at `address`. It is the
  // client's id plus a multiple of kIdCount that changes with the address, as after a failover,
  // because a client never dials a task anew.
  int64_t OwnTaskOf(int64_t client, const std::string& address);
  // The addresses of the workers that have not finished their tasks in `iteration`.
  StringList AwaitedWorkers(int64_t iteration) const;
  absl::Status FinishIteration(int64_t id);

  // Gives `worker` a task in each iteration that it can join, and returns its unfinished tasks.
  std::vector<tf::Assignment> Assign(const dispatch::Worker& worker, const Workers& attached);
  // Does nothing unless the worker at `address` has this task.
  void FinishTask(int64_t id, const std::string& address);
  // Returns the next split, or nullopt at the end of the repetition.
  absl::StatusOr<std::optional<int64_t>> TakeSplit(const tf::SplitRequest& request);

  // The `num_consumers` of the task's job, or 0 if it has none. Nullopt if there is no such task.
  std::optional<int64_t> ConsumersOf(int64_t task) const;
  void RemoveTask(int64_t id);

  // Removes what has been unused for too long. `is_gone` says whether a client has. `idle_for`
  // gives the time since a job or an iteration last had clients, given whether it has any now.
  void Sweep(const std::function<bool(int64_t client, bool is_on_workers)>& is_gone,
             const std::function<Instant::duration(int64_t id, bool has_clients)>& idle_for);

  dispatch::Change change() const;
  // The iterations that the daemon itself must start, drop, and stop for lack of clients.
  const std::vector<int64_t>& started() const { return started_; }
  const std::vector<int64_t>& dropped() const { return dropped_; }
  const std::vector<int64_t>& paused() const { return paused_; }

 private:
  // A record without a kind if there is none. Its accessors then give empty messages.
  const dispatch::Record& At(int64_t id) const;
  const dispatch::Job& JobOf(int64_t iteration) const;
  // The ids of the records for which `matches` holds, apart from those that this book has added.
  std::vector<int64_t> Select(const std::function<bool(const dispatch::Record&)>& matches) const;
  dispatch::Record& Edit(int64_t id);
  void Erase(int64_t id);
  absl::StatusOr<int64_t> FreeId() const;

  int64_t AddTask(int64_t iteration, const dispatch::Worker& worker);
  tf::Assignment Describe(int64_t task) const;
  void NoteWorkers(const Workers& workers);
  // Takes the client's part in choosing the round in which a pending task starts.
  void Negotiate(int64_t task, const tf::ClientReport& report);
  void EraseIteration(int64_t id);
  void EraseJob(int64_t id);

  const DispatchRecords& stored_;
  const std::string dataset_id_;
  const int64_t tag_;
  const std::function<int64_t()> next_serial_;
  DispatchRecords changed_;
  std::vector<int64_t> started_;
  std::vector<int64_t> dropped_;
  std::vector<int64_t> paused_;
};

}  // namespace tensoryard::tf_data
