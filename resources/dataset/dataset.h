// The dataset resource: the stored part of a dataset. The code that runs pipelines is in
// kernels/dataset/.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "resources/commit/deadlines.h"
#include "resources/dataset/job.h"
#include "resources/resource.h"
#include "storage/dispatch.pb.h"

namespace tensoryard {

// What the tf.data service's dispatcher stores with a dataset, by id. See server/tf_data/.
using DispatchRecords = std::map<int64_t, dispatch::Record>;

// A serialized pipeline, which this class never parses, and the progress of the jobs that read it
// (see job.h). docs/datasets.md has the rules.
//
// A dataset starts empty, may be given constants (tensors that the pipeline uses), and then gets
// its definition. From then on only its jobs change. A reader waits for elements as a parked write,
// which holds no thread, under a *topic*: any string that whoever ends the wait passes to Wake.
//
// Thread-safe, except that FindJob, ChangeJob, Renew, dispatch_records and ChangeDispatch are only
// for planners, the functions of Writes that list their effects (see commit/effect.h). A method
// that returns a Write changes nothing until the caller commits the Write.
class Dataset final : public Resource {
 public:
  static constexpr absl::string_view kKind = "dataset";
  static constexpr size_t kMaxJobs = 4096;
  // The jobs whose names start with this are the dispatcher's, and are hidden from users. It is
  // also the topic that ChangeDispatch wakes. A user's job cannot start with a newline.
  static constexpr char kDispatchPrefix[] = "\ntf.data ";

  // Who can run the pipeline for TensorFlow's clients. These numbers are stored.
  enum class Runner {
    kDaemon = 0,   // Workers run it only for jobs that the daemon cannot serve.
    kEither = 1,   // TensorFlow has registered it. Workers run it if any are attached.
    kWorkers = 2,  // The daemon cannot run it.
  };

  struct Definition {
    Tensor graph;  // `graph` and `metadata` are serialized protos, as string scalars.
    Tensor metadata;
    // Whether the dataset is deleted after long disuse. True if its id was generated.
    bool expires = false;
    // The number of elements (negative if infinite or unknown) and their spec, for Describe.
    int64_t cardinality = 0;
    std::string element;
    Folders folders = Folders::All();  // The folders whose files the pipeline may read.
    Runner runner = Runner::kDaemon;
  };

  // One try at an operation that may have to wait. Runs in a planner, and returns false to wait.
  using Attempt = std::function<absl::StatusOr<bool>(WritePlan&)>;

  // Makes a dataset that has no definition yet.
  static std::shared_ptr<Dataset> Create(const Handle& handle, const Allocator& allocator);

  // FAILED_PRECONDITION until Define has committed. The definition and the constants never change
  // after that.
  absl::StatusOr<Definition> definition() const;
  TensorList constants() const;

  // Both writes are FAILED_PRECONDITION once the dataset has a definition.
  Write AddConstants(TensorList constants);
  Write Define(Definition definition);

  // A write that runs `attempt` until it returns true or fails: again whenever `topic` is woken,
  // and every few seconds. ChangeJob wakes the topic that is the job's name. If the wait fails,
  // `awaited` describes what it was for.
  Write Await(std::string topic, Attempt attempt, std::function<std::string()> awaited);
  Write Wake(std::string topic);
  // A write whose planner may call FindJob, ChangeJob and Renew, as an Attempt may too. Outside a
  // transaction it runs with no pending effect on the dataset.
  Write MakeJobWrite(std::function<absl::Status(WritePlan&)> plan);

  // Null if there is no such job. With `plan`, a transaction sees its own pending effects, and the
  // result is valid until the next call.
  const Job* FindJob(const std::string& name) const;
  const Job* FindJob(const std::string& name, WritePlan& plan) const;
  absl::Status ChangeJob(JobChange change, WritePlan& plan);
  // Extends the reader's hold on the elements that it has not acknowledged.
  void Renew(const std::string& job, int64_t reader);

  const DispatchRecords& dispatch_records() const { return dispatch_records_; }
  absl::Status ChangeDispatch(dispatch::Change change, WritePlan& plan);
  void ReadDispatch(const std::function<void(const DispatchRecords&)>& read) const;

  // Leaves out the hidden jobs.
  void VisitJobs(const std::function<void(const std::string&, const Job&)>& visit) const;

  void NoteUse() { last_use_ = Now(); }
  // Whether Definition::expires is set, and the dataset has not been used since `unused_since`.
  bool HasExpired(Instant unused_since) const;

  // State that the dataset engine keeps with a dataset for the dataset's lifetime. It is never
  // written to disk.
  class Attachment {
   public:
    virtual ~Attachment() = default;
    // Adds the state and memory of the dataset's passes (runs of the pipeline) to `info`.
    virtual void Describe(ResourceInfo& info) const = 0;
  };
  // Returns the attachment, which the first call creates with `make`.
  Attachment& attachment(const std::function<std::unique_ptr<Attachment>()>& make);

  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  int64_t DumpBytes() const override;
  std::optional<Write> VoidLeases() override;
  absl::Status Confine(const Folders& folders, Encoded& effect) const override;

 private:
  struct Event final : Effect {
    using What = std::variant<TensorList, Definition, JobChange, dispatch::Change>;

    explicit Event(What what) : what(std::move(what)) {}

    What what;
  };
  using Holder = std::pair<std::string, int64_t>;  // A job and a reader.

  Dataset(const Handle& handle, MemoryBudget* budget) : Resource(handle), memory_(budget) {}

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ApplyToJob(const JobChange& change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ApplyToDispatch(dispatch::Change& change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  PageReader ReadPages() const override ABSL_SHARED_LOCKS_REQUIRED(mu_);
  std::optional<Ticket> NextToWake(WritePlan& plan) override;
  bool NeedsUpkeep() const override { return true; }
  Instant UpkeepDue() const override { return lease_ends_.First(); }
  absl::Status PlanUpkeep(WritePlan& plan) override;
  void EndUpkeep() override;

  absl::Status AddEvent(Event::What what, WritePlan& plan);
  void WakeAll(const std::string& topic);

  // These five are written under mu_. Planners read them without the lock, as no effect is applied
  // while they run.
  std::optional<Definition> definition_;
  TensorList constants_;
  std::map<std::string, Job> jobs_;
  size_t visible_job_count_ = 0;
  DispatchRecords dispatch_records_;
  int64_t tensor_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t overhead_ ABSL_GUARDED_BY(mu_) = 0;
  Reservation memory_ ABSL_GUARDED_BY(mu_);

  // Only planners and Apply use these four, and they run one at a time. None is written to disk, so
  // leases get their full time again after a restart or a failover.
  std::set<std::pair<std::string, Ticket>> waiting_;
  std::set<Ticket> woken_;
  Deadlines<Holder> lease_ends_;
  bool is_in_service_ = false;  // Whether the timers of leases are running.

  std::atomic<Instant> last_use_ = Now();
  mutable Mutex attachment_mu_;
  std::unique_ptr<Attachment> attachment_ ABSL_GUARDED_BY(attachment_mu_);
};

}  // namespace tensoryard
