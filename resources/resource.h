#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "resources/access/folders.h"
#include "resources/commit/effect.h"
#include "resources/encoded.h"
#include "tensor/status.h"
#include "tensor/value.h"

namespace tensoryard {

// Random, so that ids from different runs and daemons do not meet. Never 0.
uint64_t NewId();

// One generation of a named piece of state: an import puts a new object under the old name.
// Thread-safe. Whoever holds the pointer can go on using it after it is deleted or replaced.
//
// A subclass declares `static constexpr absl::string_view kKind`. It reads under `mu_`, and offers
// each way of changing it as a method that returns a Write. The methods that deal in Encoded are
// all that the journal, checkpoints and backups know of a kind.
class Resource : public EffectTarget, public std::enable_shared_from_this<Resource> {
 public:
  // Makes an empty resource from what EncodeSpec gave.
  using Maker = absl::StatusOr<std::shared_ptr<Resource>> (*)(const Handle&, const Encoded& spec,
                                                              const Allocator&);
  // Gives the next effect of a snapshot, of about `max_bytes`, or none at the end. The caller
  // keeps the resource alive during each call.
  using PageReader =
      std::function<absl::StatusOr<std::optional<Encoded>>(int64_t max_bytes, const Allocator&)>;

  // Its pages, and then every effect after `start`, rebuild the resource.
  struct Snapshot {
    History start;
    PageReader next_page;
  };

  struct KeyChange {
    Tensor keys;  // One for each entry of the first axis.
    bool are_removed = false;
  };

  // For a static initializer of each kind.
  static bool RegisterKind(absl::string_view kind, Maker make);
  static absl::StatusOr<std::shared_ptr<Resource>> FromSpec(const Handle& handle,
                                                            uint64_t generation,
                                                            const Encoded& spec,
                                                            const Allocator& allocator);

  // Tells this object from all others, in the log too.
  uint64_t generation() const { return generation_; }
  // Whether it has been given a shared name, as opposed to being private or still a draft.
  bool is_published() const { return is_published_; }

  // The name that it has or, for a draft, will have. Never pins an incarnation.
  const Handle& handle() const { return handle_; }
  absl::Status Blame(const absl::Status& status) const final { return Named(status); }
  absl::string_view container() const final { return handle_.container; }

  // All but the handle, which the manager fills in.
  virtual ResourceInfo Describe() const = 0;

  // Whether `draft`, which is of the same kind, may take this resource's place.
  virtual absl::Status CheckReplacement(const Resource& draft) const = 0;

  // What it was created with. Never changes.
  virtual Encoded EncodeSpec() const = 0;
  virtual Encoded EncodeEffect(const Effect& effect) const = 0;
  // A planner that checks a stored effect and adds it.
  virtual absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) = 0;

  // For a restore: changes a stored effect so that the resource can read no file outside `folders`.
  virtual absl::Status Confine(const Folders& /*folders*/, Encoded& /*effect*/) const {
    return absl::OkStatus();
  }
  // For the change feed: the keys of the rows that an effect stores or removes, if that is all.
  virtual std::optional<KeyChange> KeysOf(const Effect& /*effect*/) const { return std::nullopt; }

  // Roughly what the pages of a snapshot would take.
  virtual int64_t SnapshotBytes() const = 0;
  // Whether removals have left memory unused that Compact would give back. It takes no lock.
  virtual bool needs_compaction() const { return false; }
  // Gives back some of that, in a millisecond or so, and says
  // whether to call again at once. It changes no contents, so it needs no place in the queue.
  virtual bool Compact() { return false; }

  Snapshot StartSnapshot() const;
  History CurrentHistory() const;

  // An error that names this resource.
  template <typename... Args>
  absl::Status Fail(absl::StatusCode code, const absl::FormatSpec<Args...>& format,
                    const Args&... args) const {
    return Named(Error(code, format, args...));
  }
  template <typename... Args>
  absl::Status Reject(const absl::FormatSpec<Args...>& format, const Args&... args) const {
    return Named(Invalid(format, args...));
  }
  // Puts this resource's name before an error, in a Status or a StatusOr.
  template <typename Result>
  Result Named(Result result) const {
    if (result.ok()) return result;
    return Annotate(std::move(result), handle_.ToString());
  }

 protected:
  explicit Resource(Handle handle) : handle_(std::move(handle)) { handle_.incarnation = 0; }

  // Writes go on between pages. So a kind whose effects can be applied again, on top of a later
  // state, may read each page when it is asked for. Any other must copy its state here.
  virtual PageReader ReadPages() const ABSL_SHARED_LOCKS_REQUIRED(mu_) = 0;

  // A write to this resource alone, which it keeps alive.
  Write MakeWrite(int64_t cost_bytes, std::function<absl::Status(WritePlan&)> plan) {
    return {.targets = {shared_from_this()}, .cost_bytes = cost_bytes, .plan = std::move(plan)};
  }

 private:
  friend class Catalog;

  Handle handle_;
  uint64_t generation_ = NewId();
  std::atomic<bool> is_published_ = false;
};

}  // namespace tensoryard
