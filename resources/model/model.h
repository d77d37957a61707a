// The model resource, which hands sets of tensors from a learner to its readers.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "resources/commit/deadlines.h"
#include "resources/commit/wait_queue.h"
#include "resources/model/version_holds.h"
#include "resources/resource.h"

namespace tensoryard {

// The last few *versions* of a set of named tensors. docs/models.md has the rules.
//
// Publishing adds a version, whose number is one above the latest, and drops the oldest beyond
// `keep`. A version that does not fit one message first arrives as an *upload*: bytes under an id
// that the publisher chooses. Uploads are part of the model's stored state, so a publisher goes on
// through a restart, and the publishing itself is a small write that a transaction can hold.
//
// Thread-safe. A method that returns a Write changes nothing until the caller commits the Write.
class Model final : public Resource {
 public:
  static constexpr absl::string_view kKind = "model";
  static constexpr int64_t kDefaultKeep = 3;

  // Runs in the planner, so before the write has committed.
  using OnVersion = std::function<void(const ModelVersion&, WritePlan&)>;

  struct Page {
    VersionPtr version;
    TensorList data;
    bool is_last = false;
  };

  static absl::StatusOr<std::shared_ptr<Model>> Create(const Handle& handle, int64_t keep,
                                                       const Allocator& allocator);

  // Returns the first page of the version `number`, or of the latest. NOT_FOUND if there is none.
  // Unless the page is the last, the version is held for `reader`, who picks that id at random.
  absl::StatusOr<Page> Get(std::optional<int64_t> number, int64_t reader, int64_t max_bytes);
  // Returns a further page. ABORTED if the version is neither kept nor held.
  absl::StatusOr<Page> Read(int64_t stamp, int64_t reader, int64_t start, int64_t max_bytes);
  // Waits for a version above `newer_than`. If the reader has seen a version of that number, and
  // gives its `stamp`, any other latest version will do, as after a rollback.
  Write Wait(int64_t newer_than, std::optional<int64_t> stamp, OnVersion on_found);

  // Adds the elements of `values` to an upload, which must have `start` bytes. At 0 it begins.
  absl::StatusOr<Write> Upload(int64_t upload, int64_t start, const TensorList& values);
  // Makes a version of the bytes of `upload`, unless that is 0, followed by those of `values`.
  absl::StatusOr<Write> Publish(ModelLayout layout, int64_t upload, const TensorList& values,
                                OnVersion on_published);
  Write DropUpload(int64_t upload);

  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  int64_t DumpBytes() const override { return Describe().bytes; }
  std::optional<Write> VoidLeases() override;

 private:
  static constexpr int64_t kMaxKeep = 1024;
  static constexpr size_t kMaxUploads = 256;
  // An upload is dropped after this long without a page or, once another begins, after kAbandoned.
  static constexpr std::chrono::minutes kUploadLife{10};
  static constexpr std::chrono::seconds kAbandoned{30};

  // The members are applied in the order of their declaration.
  struct Event final : Effect {
    std::vector<int64_t> dropped;  // Uploads.
    int64_t upload = 0;
    TensorList chunks;  // Added to `upload`.
    // Unless its number is 0, a version that takes the bytes of `upload` as its `data`.
    ModelVersion published;
    VersionPtr displaced;  // Apply moves the oldest version here, to be freed outside the lock.
  };

  struct State {
    // Returns the version that has made way, if any.
    VersionPtr Apply(const Event& event, int64_t keep);
    int64_t latest() const { return versions.empty() ? 0 : versions.back()->number; }
    int64_t SizeOf(int64_t upload) const;

    std::deque<VersionPtr> versions;  // Oldest first.
    std::map<int64_t, ByteChunks> uploads;
  };

  Model(const Handle& handle, int64_t keep, MemoryBudget* budget)
      : Resource(handle), keep_(keep), overhead_(budget) {}

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  PageReader ReadPages() const override ABSL_SHARED_LOCKS_REQUIRED(mu_);
  std::optional<Ticket> NextToWake(WritePlan& plan) override;
  bool NeedsUpkeep() const override { return true; }
  Instant UpkeepDue() const override;
  absl::Status PlanUpkeep(WritePlan& plan) override;
  void EndUpkeep() override { upload_ends_ = {}; }

  Page PageOf(const VersionPtr& version, int64_t reader, int64_t start, int64_t max_bytes);
  // The state as the plan's pending effects will leave it.
  const State& Planned(WritePlan& plan) const;
  absl::StatusOr<TensorList> ChunksOf(const TensorList& values) const;
  absl::Status CheckUpload(const State& state, int64_t upload, int64_t bytes) const;
  absl::Status Add(std::unique_ptr<Event> event, WritePlan& plan);
  static Encoded Encode(const Event& event);

  const int64_t keep_;
  // Written under mu_. Planners read it without the lock, as no effect is applied while they run.
  State state_;
  Reservation overhead_ ABSL_GUARDED_BY(mu_);
  VersionHolds holds_;

  // Only planners and Apply use these, and they run one at a time.
  WaitQueue waiters_;  // By the lowest version that will do.
  Deadlines<int64_t> upload_ends_;
  std::atomic<int64_t> waiter_count_ = 0;
};

}  // namespace tensoryard
