// The interface between a table and the storage of its rows.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "resources/table/rows/service_clock.h"
#include "resources/table/table_settings.h"
#include "tensor/tensor.h"
#include "wire/hash_slots.h"

namespace tensoryard {

// Keys shaped K + key_shape, for any batch shape K, and their rows.
struct TableRows {
  Tensor keys;
  Tensor values;
  // float32, of shape K + [n]. A row that is stored without them gets the optimizer's initial
  // state.
  std::optional<Tensor> optimizer_slots;
};

// How some rows have been used, in the form that is stored.
struct TableUsage {
  static constexpr int64_t kColumns = 3;

  Tensor keys;  // Shaped [n] + key_shape.
  // int64, shaped [n, kColumns]: the nanoseconds from each row's last use to `time`, those from its
  // last write, and its rank less `floor`. RowUsage explains ranks.
  Tensor rows;
  ServiceTime time{0};
  int64_t floor = 0;
};

// Holds the rows of one table. It makes no promise that they are in memory: callers name rows by
// their keys, a batch at a time, and any read may fail. MemoryRowStore and TieredRowStore implement
// it.
//
// Not thread-safe, but const methods may run together. Tensors passed in must hold whole keys and
// rows of the table's dtypes. Changes cannot fail: the store charges its memory to the budget
// without being refused, so callers reserve GrowthBound or Growth before an Upsert. And they
// never wait for a disk, so callers Pin the keys of an Upsert, an Erase or a SetUsage first.
class RowStore {
 public:
  static constexpr int64_t kProbeBytes = 128;  // What finding a key touches: two cache lines.
  static constexpr int64_t kMaxRows = 4'000'000'000;  // In memory.
  // A position of ScanHashSlots has the hash slot in its high 32 bits, and the next tag in the
  // rest.
  static constexpr int64_t kEndOfHashSlots = int64_t{kHashSlotCount} << 32;

  // The size that counts toward a table's cap. `bytes` covers keys, values, optimizer slots, usage
  // and each row's share of the index.
  struct Load {
    int64_t rows = 0;
    int64_t bytes = 0;
  };

  // What a planner knows about the rows of an Upsert, and the journal does not keep.
  struct Hints {
    static constexpr uint32_t kNone = UINT32_MAX;
    // Where Fetch found each key, which spares a second search. They are ignored if stale.
    int64_t store_id = 0;
    std::vector<uint32_t> places = {};
    std::vector<uint32_t> uses = {};      // How many uses each row counts. If empty, one.
    std::shared_ptr<void> pin = nullptr;  // Keeps the rows in memory.
  };

  // The rows of a batch of keys. The pointers are valid while this object lives and the store does
  // not change.
  struct Fetched {
    struct Row {
      const std::byte* values = nullptr;           // Null if the key has no row.
      const std::byte* optimizer_slots = nullptr;  // Null means the initial state.
    };
    std::vector<Row> rows;
    int64_t absent_count = 0;
    Hints hints;
    Reservation memory;
  };

  // Where a scan stands. The default is the start.
  struct Cursor {
    int64_t contents = 0;  // Identifies the contents being scanned, and the order of their rows.
    int64_t position = 0;
  };
  struct Page {
    TableRows rows;
    Cursor next;
    bool last = false;
  };
  struct DumpPage {
    TableRows rows;                   // With their optimizer slots.
    std::optional<TableUsage> usage;  // Of the same rows, if the store tracks it.
  };
  // Returns the next rows of a dump, up to about `max_bytes`, or nullopt at the end. A page may be
  // empty. A call is quick, and may run beside const methods. A failure ends the dump.
  using PageReader =
      std::function<absl::StatusOr<std::optional<DumpPage>>(int64_t max_bytes, const Allocator&)>;

  // A pass over all rows, in parts that several threads may read at once. It has at least the rows
  // that exist throughout. The store may change between parts.
  struct Sweep {
    using Pointers = absl::Span<const std::byte* const>;
    using Visitor = absl::FunctionRef<absl::Status(Pointers keys, Pointers values)>;

    int64_t part_count = 0;
    std::function<absl::Status(int64_t part, const Allocator&, Visitor)> read;
  };

  virtual ~RowStore() = default;

  // Whether reads may wait for the disk. The scans of such a store may run beside its changes.
  virtual bool is_tiered() const { return false; }
  // Brings the rows of `keys` into memory, and notes that in `hints`. With `adds`, fails if the
  // disk takes no rows to make room.
  virtual absl::Status Pin(const Tensor& /*keys*/, bool /*adds*/, const Allocator& /*allocator*/,
                           Hints& /*hints*/) const {
    return absl::OkStatus();
  }

  // A random id. It changes when the rows are reordered, which ends all scans.
  virtual int64_t id() const = 0;
  virtual Load load() const = 0;
  int64_t size() const { return load().rows; }
  // The number of rows in one hash slot. Only for a sharded table.
  virtual int64_t SizeOf(int hash_slot) const = 0;
  // The memory charged to the budget.
  virtual int64_t bytes() const = 0;
  // Roughly what all pages of a dump come to.
  virtual int64_t dump_bytes() const = 0;

  // Copies each key's row into `values`. Absent key i gets the row at
  // `defaults + i * default_stride`. Returns how many keys are absent. Strings in `values` are
  // valid until the store changes, so the caller must call OwnText.
  virtual absl::StatusOr<int64_t> Find(const Tensor& keys, const std::byte* defaults,
                                       int64_t default_stride, bool counts_as_use,
                                       Tensor& values) const = 0;
  virtual absl::Status Contains(const Tensor& keys, Tensor& found) const = 0;
  virtual absl::StatusOr<Fetched> Fetch(const Tensor& keys, bool counts_as_use,
                                        const Allocator& allocator) const = 0;

  // Returns the next rows of an export, up to about `max_bytes`. A row that exists throughout is
  // returned exactly once. ABORTED if the cursor is from another store or another order of rows.
  virtual absl::StatusOr<Page> Scan(Cursor cursor, int64_t max_bytes, bool with_optimizer_slots,
                                    const Allocator& allocator) const = 0;
  // Like Scan, for a sharded table. It goes by hash slot, in an order that every store of one
  // edition shares. The high 32 bits of a position are its hash slot. The page ends at the first
  // hash slot that is not in `hash_slots`; with `skips`, such hash slots are skipped instead.
  virtual absl::StatusOr<Page> ScanHashSlots(int64_t position, const HashSlotSet& hash_slots,
                                             bool skips, int64_t max_bytes,
                                             bool with_optimizer_slots,
                                             const Allocator& allocator) const = 0;
  // These two start a dump, which has at least the rows that exist throughout. The store may
  // change between pages, but keeps its id() while the reader exists. ReadAll gives at least one
  // page.
  virtual PageReader ReadAll() const = 0;
  virtual PageReader ReadHashSlots(const HashSlotSet& hash_slots) const = 0;
  // A part of a store in memory has at most `rows_per_part` rows.
  virtual Sweep StartSweep(int64_t rows_per_part) const = 0;

  // Roughly the most that storing `rows` can add to bytes().
  virtual int64_t GrowthBound(const TableRows& rows) const = 0;
  // A tighter bound than GrowthBound, at the cost of looking the keys up. Assumes that `leaving`
  // rows are removed first.
  virtual int64_t Growth(const TableRows& rows, int64_t leaving) const = 0;
  // The share of load().bytes that a row with this key and these values has.
  virtual int64_t BytesOf(const std::byte* key, const std::byte* values) const = 0;
  // What load() would be after an Upsert of `rows`.
  virtual absl::StatusOr<Load> LoadAfter(const TableRows& rows,
                                         const Allocator& allocator) const = 0;

  // Starts or stops tracking what `settings` need to evict and expire rows. A new store tracks
  // nothing. Where it starts, every row counts as just used. `clock` must outlive the store.
  virtual void TrackUsage(const TableSettings& settings, const ServiceClock& clock) = 0;
  // What TrackUsage would add to bytes().
  virtual int64_t GrowthToTrack(const TableSettings& settings) const = 0;

  // How many rows ChooseVictims samples: so many for each victim, and so many more.
  static constexpr int64_t kSamplesPerVictim = 8;
  static constexpr int64_t kLeastSamples = 32;
  struct Victims {
    Tensor keys;
    Load load;
  };
  // Chooses little-used rows whose load is at least `excess`. None has a key among `kept`. If all
  // other rows are too few, returns their load and no keys.
  virtual absl::StatusOr<Victims> ChooseVictims(Load excess, Eviction policy, const Tensor& kept,
                                                const Allocator& allocator) const = 0;

  // The next two need a store that tracks use. Each examines a short stretch of rows from `cursor`
  // on, and advances `cursor`, or resets it after the last stretch.
  struct Expired {
    Tensor keys;
    ServiceTime oldest;  // No other row of this stretch was last used or written earlier.
  };
  // Returns the rows that have not been used after `cutoff` or, with Expiry::kWrite, written.
  virtual absl::StatusOr<Expired> FindExpired(std::optional<Cursor>& cursor, ServiceTime cutoff,
                                              const Allocator& allocator) const = 0;
  // Returns the usage of the rows that have been used at `since` or later.
  virtual absl::StatusOr<TableUsage> ReadUsage(std::optional<Cursor>& cursor, ServiceTime since,
                                               const Allocator& allocator) const = 0;
  // The TableUsage::rows of `keys`. They are zeros for an absent key, or if use is not tracked.
  virtual absl::StatusOr<Tensor> UsageOf(const Tensor& keys, const Allocator& allocator) const = 0;
  // Gives the rows these ages, counted back from the clock's present time, and these ranks above
  // the present floor. Absent keys are skipped.
  virtual void SetUsage(const TableUsage& usage) = 0;

  // Inserts or overwrites rows, which counts as a use. If a key comes twice, its last row wins.
  virtual void Upsert(const TableRows& rows, const Hints& hints) = 0;
  virtual void Erase(const Tensor& keys) = 0;

  // These two are as in Resource.
  virtual bool needs_compaction() const = 0;
  virtual bool Compact() = 0;
};

}  // namespace tensoryard
