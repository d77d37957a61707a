#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "resources/commit/deadlines.h"
#include "resources/dataset/job.h"
#include "resources/resource.h"

namespace tensoryard {

// A pipeline that it cannot look into, and the progress of the jobs that read it. docs/datasets.md
// has the rules.
class Dataset final : public Resource {
 public:
  static constexpr absl::string_view kKind = "dataset";
  static constexpr size_t kMaxJobs = 4096;

  struct Definition {
    Tensor graph;  // These two are string scalars.
    Tensor metadata;
    // Whether its id was generated, and so it goes once it is long unused.
    bool expires = false;
    // For listings.
    int64_t cardinality = 0;
    std::string element;
    Folders folders = Folders::All();  // What its pipeline may read.
  };

  // One try at what may have to wait. It runs in a planner, and gives false to wait.
  using Attempt = std::function<absl::StatusOr<bool>(WritePlan&)>;

  // It has no definition yet.
  static std::shared_ptr<Dataset> Create(const Handle& handle, const Allocator& allocator);

  // FAILED_PRECONDITION until it has one. Neither changes after that.
  absl::StatusOr<Definition> definition() const;
  TensorList constants() const;

  Write AddConstants(TensorList constants);
  Write Define(Definition definition);

  // Tries again whenever `topic` is woken. A change of a job wakes the topic of its name.
  Write Await(std::string topic, Attempt attempt, std::function<std::string()> awaited);
  Write Wake(std::string topic);
  // A write whose planner may use the next three.
  Write MakeJobWrite(std::function<absl::Status(WritePlan&)> plan);

  // For a planner with nothing pending. Null if there is none.
  const Job* FindJob(const std::string& name) const;
  absl::Status ChangeJob(JobChange change, WritePlan& plan);
  // Starts the term of what the reader holds again.
  void Renew(const std::string& job, int64_t reader);

  void VisitJobs(const std::function<void(const std::string&, const Job&)>& visit) const;

  void NoteUse() { last_use_ = Now(); }
  // Whether it expires, and has not been used since then.
  bool HasExpired(Instant unused_since) const;

  // What the dataset engine keeps beside it, for as long as it lives. It is never stored.
  class Attachment {
   public:
    virtual ~Attachment() = default;
    // Adds what the passes over the dataset hold to its description.
    virtual void Describe(ResourceInfo& info) const = 0;
  };
  // It calls `make` only the first time.
  Attachment& attachment(const std::function<std::unique_ptr<Attachment>()>& make);

  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  int64_t SnapshotBytes() const override;
  absl::Status Confine(const Folders& folders, Encoded& effect) const override;

 private:
  struct Event final : Effect {
    using What = std::variant<TensorList, Definition, JobChange>;

    explicit Event(What what) : what(std::move(what)) {}

    What what;
  };
  using Holder = std::pair<std::string, int64_t>;  // A job and a reader.

  Dataset(const Handle& handle, MemoryBudget* budget) : Resource(handle), memory_(budget) {}

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ApplyToJob(const JobChange& change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  PageReader ReadPages() const override ABSL_SHARED_LOCKS_REQUIRED(mu_);
  std::optional<Ticket> NextToWake(WritePlan& plan) override;
  bool NeedsUpkeep() const override { return true; }
  Instant UpkeepDue() const override { return term_ends_.First(); }
  absl::Status PlanUpkeep(WritePlan& plan) override;
  void EndUpkeep() override;

  absl::Status AddEvent(Event::What what, WritePlan& plan);
  void WakeAll(const std::string& topic);

  // Written under mu_. Planners read these three without, as no effect is applied while they run.
  std::optional<Definition> definition_;
  TensorList constants_;
  std::map<std::string, Job> jobs_;
  int64_t tensor_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t overhead_ ABSL_GUARDED_BY(mu_) = 0;
  Reservation memory_ ABSL_GUARDED_BY(mu_);

  // For planners and Apply alone. None is stored, which is why terms start afresh.
  std::set<std::pair<std::string, Ticket>> waiting_;
  std::set<Ticket> woken_;
  Deadlines<Holder> term_ends_;
  bool is_in_service_ = false;

  std::atomic<Instant> last_use_ = Now();
  mutable Mutex attachment_mu_;
  std::unique_ptr<Attachment> attachment_ ABSL_GUARDED_BY(attachment_mu_);
};

}  // namespace tensoryard
