// The base class of tables, variables, staging maps, quantile streams and datasets.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "resources/access/folders.h"
#include "resources/commit/effect.h"
#include "resources/encoded.h"
#include "tensor/status.h"
#include "tensor/value.h"

namespace tensoryard {

class ShardedResource;

// Returns a random id, so that ids from different runs and daemons do not collide. Never 0.
uint64_t NewId();

// A named piece of state that the daemon holds for its clients.
//
// Each Resource object is one *generation*: an import puts a new object under the old name. The
// *incarnation* belongs to the name's catalog entry instead: it survives an import and a
// rename, but not a deletion. A handle that carries an incarnation is *pinned*: it finds no other
// incarnation, and follows its own to a new name.
//
// Thread-safe. Whoever holds the pointer can keep using the object after it is deleted or replaced.
//
// A subclass declares `static constexpr absl::string_view kKind`. It reads under `mu_`, and offers
// each kind of change as a method that returns a Write for the Committer. The journal, checkpoints
// and backups use a resource only through the methods that take or return Encoded.
class Resource : public EffectTarget, public std::enable_shared_from_this<Resource> {
 public:
  // Makes an empty resource from the result of EncodeSpec.
  using Maker = absl::StatusOr<std::shared_ptr<Resource>> (*)(const Handle&, const Encoded& spec,
                                                              const Allocator&);
  // Returns a dump's next page, which is an effect of about `max_bytes`, or nullopt at the end.
  // The caller must keep the resource alive during each call.
  using PageReader =
      std::function<absl::StatusOr<std::optional<Encoded>>(int64_t max_bytes, const Allocator&)>;

  // A copy of the resource that is read page by page while writes go on. Applying all the pages,
  // and then every effect after `start`, rebuilds the resource.
  struct Dump {
    TargetVersion start;
    PageReader next_page;
  };

  struct KeyChange {
    Tensor keys;  // The first axis runs over the keys.
    bool are_removed = false;
  };

  // How a checkpoint names the rows that a tiered resource keeps in a folder of its own.
  struct DiskRows {
    uint64_t folder = 0;
    uint64_t spill_count = 0;  // The folder has had at least this many writes.
    int64_t service_nanos = 0;
  };
  // What a tiered resource gives a checkpoint in place of a Dump. `finish` writes what has changed
  // into the folder, and blocks. An error from `on_write`, which gets each write's size, ends it.
  struct Saving {
    TargetVersion start;
    std::function<absl::StatusOr<DiskRows>(const std::function<absl::Status(int64_t)>& on_write)>
        finish;
  };

  struct LoadOptions {
    bool adds = false;   // Whether to fail if the disk takes no rows to make room in memory.
    bool warms = false;  // Whether the load alone makes the rows stay longer.
    Allocator allocator = {};
    std::shared_ptr<const Cancellation> cancellation = nullptr;
  };
  using LoadCallback = Callback<absl::StatusOr<std::shared_ptr<void>>>;

  // Each kind calls this once, from a static initializer.
  static bool RegisterKind(absl::string_view kind, Maker make);
  static absl::StatusOr<std::shared_ptr<Resource>> FromSpec(const Handle& handle,
                                                            uint64_t generation,
                                                            const Encoded& spec,
                                                            const Allocator& allocator);

  // A random id of this object. Stored records name the resource by it.
  uint64_t generation() const { return generation_; }
  // Whether the resource has been given a shared name. False while it is private or a draft.
  bool is_published() const { return is_published_; }

  // The resource's name or, for a draft, the name that it will get. Never pinned.
  Handle handle() const;
  // These parts of handle() never change, and cost no copy.
  const std::string& container_name() const { return first_handle_.container; }
  const std::string& kind() const { return first_handle_.kind; }
  bool is_shared() const { return first_handle_.scope == 0; }
  // Only for the catalog, and for code that replays its records. See ResourceManager::Rename.
  void SetName(const std::string& name);
  // For a draft of a restore: the incarnation that the backup has for it. Otherwise 0.
  uint64_t backed_up_incarnation() const { return backed_up_incarnation_; }
  void set_backed_up_incarnation(uint64_t incarnation) { backed_up_incarnation_ = incarnation; }
  absl::Status WithName(const absl::Status& status) const final { return Named(status); }
  absl::string_view container() const final { return container_name(); }

  // Describes the resource, except for its handle, which the ResourceManager fills in.
  virtual ResourceInfo Describe() const = 0;

  // Fails unless `draft`, which is of the same kind, may replace this resource.
  virtual absl::Status CheckReplacement(const Resource& draft) const = 0;
  // Like CheckReplacement, for a draft that began as a copy of this resource's spec. It also fails
  // if the replacement would undo a later change of that spec.
  virtual absl::Status CheckImport(const Resource& draft) const { return CheckReplacement(draft); }

  // The spec from which to make the resource again. If effects can change it, they must be safe to
  // replay on a later spec.
  virtual Encoded EncodeSpec() const = 0;
  virtual Encoded EncodeEffect(const Effect& effect) const = 0;
  // A planner that validates a stored effect and adds it to `plan`.
  virtual absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) = 0;

  // For a restore: edits a stored effect so that the resource can read no file outside `folders`.
  virtual absl::Status Confine(const Folders& /*folders*/, Encoded& /*effect*/) const {
    return absl::OkStatus();
  }
  // For the change feed: the keys of the rows that the effect stores or removes. Nullopt if the
  // effect does anything else.
  virtual std::optional<KeyChange> KeysOf(const Effect& /*effect*/) const { return std::nullopt; }

  // Keeps unused rows from ageing and expiring until the result is destroyed.
  virtual std::shared_ptr<void> HoldExpiry() { return nullptr; }
  // Has the upkeep journal at once what reads have changed, such as when each row was last used.
  // is_flushing is true until it has.
  virtual void StartFlush() {}
  virtual bool is_flushing() const { return false; }

  // Whether an op may read the resource, or plan a write to it, before its turn. The op's work may
  // be thrown away, so it must leave no trace, as noting the use of rows would.
  virtual bool MayRunAhead() const { return false; }

  // Whether the resource keeps rows on disk. Once true, it stays so. Takes no lock. The next five
  // methods are only for such a resource.
  virtual bool is_tiered() const { return false; }
  // Returns a *pin*, which keeps the rows of `keys` in memory, or null if some are not there.
  virtual std::shared_ptr<void> TryPin(const Tensor& /*keys*/) const { return nullptr; }
  // Brings the rows into memory, and gives `done` their pin on any thread. Does not block.
  virtual void StartLoad(const Tensor& /*keys*/, const LoadOptions& /*options*/,
                         const LoadCallback& done) const {
    done(std::shared_ptr<void>());
  }
  virtual Saving StartSave() const { return {}; }
  // Roughly what a Saving would write.
  virtual int64_t UnsavedBytes() const { return 0; }
  // For recovery: makes the rows of a checkpoint the contents of this new resource.
  virtual absl::Status OpenDiskRows(const DiskRows& /*saved*/) {
    return Fail(absl::StatusCode::kDataLoss, "its kind keeps no rows on disk");
  }

  // Null unless the resource is one shard's piece of a sharded one.
  virtual ShardedResource* sharded() { return nullptr; }

  // The approximate size of all pages of a dump.
  virtual int64_t DumpBytes() const = 0;
  // Whether removals have left unused memory that Compact would free. Takes no lock.
  virtual bool needs_compaction() const { return false; }
  // Frees some unused memory, in about a millisecond, and returns whether to call again at once.
  // The contents do not change, so this need not go through the Committer.
  virtual bool Compact() { return false; }

  // For a transaction that has this resource among its targets: returns a private copy with the
  // plan's pending effects applied, for an op to read. If the op reads only the rows of `keys`, the
  // copy may lack the rest. By default it is rebuilt from the resource's pages, once for each plan.
  virtual absl::StatusOr<std::shared_ptr<Resource>> Preview(const Tensor* keys,
                                                            WritePlan& plan) const;

  // For a restore: a write that ends every lease without counting an attempt. The leases' holders
  // have gone on with another history. Nullopt for a kind that has no leases.
  virtual std::optional<Write> VoidLeases() { return std::nullopt; }

  Dump StartDump() const;
  TargetVersion CurrentVersion() const;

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
  // Prefixes the error in a Status or a StatusOr with this resource's name.
  template <typename Result>
  Result Named(Result result) const {
    if (result.ok()) return result;
    return Annotate(std::move(result), handle().ToString());
  }

 protected:
  explicit Resource(Handle handle) : first_handle_(std::move(handle)) {
    first_handle_.incarnation = 0;
  }

  // Starts a dump. Writes continue between pages. A kind whose effects can safely be replayed
  // on top of a later state may read each page on demand. Any other kind must copy its state here.
  virtual PageReader ReadPages() const ABSL_SHARED_LOCKS_REQUIRED(mu_) = 0;

  // Lets `write` park. `awaited` is as in Write. `leave` takes the write out of the resource's own
  // list of waiters.
  void LetWait(Write& write, std::function<std::string(WritePlan&)> awaited,
               std::function<void(const WritePlan&)> leave) const;

  // Makes a write whose only target is this resource. The write keeps the resource alive.
  Write MakeWrite(int64_t cost_bytes, std::function<absl::Status(WritePlan&)> plan) {
    return {.targets = {shared_from_this()}, .cost_bytes = cost_bytes, .plan = std::move(plan)};
  }

 private:
  friend class Catalog;

  // Applies a stored effect at once. Only for a preview, which nobody else can reach.
  absl::Status ApplyEncoded(const Encoded& effect, const Allocator& allocator);

  Handle first_handle_;
  mutable Mutex name_mu_;
  std::optional<std::string> later_name_ ABSL_GUARDED_BY(name_mu_);
  uint64_t generation_ = NewId();
  std::atomic<uint64_t> backed_up_incarnation_ = 0;
  std::atomic<bool> is_published_ = false;
};

}  // namespace tensoryard
