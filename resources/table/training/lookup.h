// Lookups that create missing rows, and lookups that pool rows. Errors name the table.
#pragma once

#include <optional>
#include <vector>

#include "resources/table/table.h"
#include "resources/table/training/bags.h"

namespace tensoryard {

// One row for each bag. An absent key counts as zeros.
absl::StatusOr<Tensor> FindPooledRows(const Table& table, const Tensor& keys,
                                      const Pooling& pooling, bool counts_as_use,
                                      const Allocator& allocator);

// Sets `values` to the keys' rows, or with `pooling` to one row for each bag. If every key has a
// row, that happens at once and no Write is returned. Otherwise the returned Write creates the
// missing rows and sets `values`, which must outlive the Write. If `stores` is false, the new rows
// are used for `values` but not stored. A key that `admit_after` has not admitted yet reads as
// zeros, and only a lookup that stores can admit one. FAILED_PRECONDITION if the table has no
// initializer.
//
// With `always_plans` there is always a Write, whose planner sees the pending effects.
absl::StatusOr<std::optional<Write>> LookUpRows(Table& table, const Tensor& keys,
                                                const std::optional<Pooling>& pooling, bool stores,
                                                const Allocator& allocator, Tensor& values,
                                                bool always_plans = false);

// Recognizes the rows that are still as the table's initializer made them. Not thread-safe.
class InitialRows {
 public:
  explicit InitialRows(const Table& table) : table_(table) {}

  bool Has(const std::byte* key, const std::byte* row);

 private:
  // Whether the first `count` elements of `row` are the initializer's.
  bool StartsAsInitial(uint64_t key_hash, const std::byte* row, int64_t count);

  const Table& table_;
  std::vector<float> wide_;
  std::vector<std::byte> narrow_;
};

// The rest is shared with gradients.cc.

inline constexpr size_t kRowsAhead = 8;  // How many rows ahead a loop prefetches.

inline const float* Floats(const std::byte* data) { return reinterpret_cast<const float*>(data); }
// Rounds the float32 tensor `wide` to `dtype`.
absl::StatusOr<Tensor> FromFloat32(const Tensor& wide, DType dtype, const Allocator& allocator);
// Checks `keys` and `pooling` against the table, and divides the keys into bags.
absl::StatusOr<Bags> BagsOf(const Table& table, const Tensor& keys,
                            const std::optional<Pooling>& pooling);
// The rows that the table's initializer gives these keys.
absl::StatusOr<Tensor> NewRows(const Table& table, absl::Span<const std::byte* const> keys,
                               const Allocator& allocator);

}  // namespace tensoryard
