// How a table is read.
#include <cstring>
#include <utility>

#include "resources/table/quantization.h"
#include "resources/table/rows/tiered_row_store.h"
#include "resources/table/table.h"
#include "tensor/strided.h"

namespace tensoryard {

Table::Counters& Table::Totals() {
  static Counters totals;
  return totals;
}

void Table::Count(Counter counter, int64_t amount) const {
  if (amount == 0) return;
  (counters_.*counter).fetch_add(amount, std::memory_order_relaxed);
  (Totals().*counter).fetch_add(amount, std::memory_order_relaxed);
}

void Table::CountRead(const Tensor& keys, int64_t misses, bool counts_as_use) const {
  const Table& table = previewed_ != nullptr ? *previewed_ : *this;
  table.Count(&Counters::hits, key_format_.Count(keys) - misses);
  table.Count(&Counters::misses, misses);
  if (previewed_ == nullptr || !counts_as_use) return;
  const ReaderLock lock(table.mu_);
  if (!table.settings_.tracks_use()) return;
  table.NoteUse();
  table.store_->Fetch(keys, counts_as_use, {.budget = &budget_, .overdraw = true}).IgnoreError();
}

absl::StatusOr<RowStore::Fetched> Table::FetchToRead(const Tensor& keys, bool counts_as_use,
                                                     const Allocator& allocator) const {
  if (counts_as_use) NoteUse();
  TY_ASSIGN_OR_RETURN(RowStore::Fetched fetched,
                      Named(store_->Fetch(keys, counts_as_use, allocator.ForTemporaries())));
  CountRead(keys, fetched.absent_count, counts_as_use);
  return fetched;
}

absl::StatusOr<Tensor> Table::Find(const Tensor& keys, const Tensor& default_value,
                                   const Allocator& allocator, bool counts_as_use) const {
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(keys));
  const Shape shape = Concat(batch, spec_.value_shape);
  const bool one_row = default_value.shape() == spec_.value_shape;
  const bool each_key = !one_row && default_value.shape() == shape;
  if (default_value.dtype() != spec_.value_dtype ||
      !(one_row || each_key || default_value.rank() == 0)) {
    return Reject("the default must be a scalar, %s or %s, got %s",
                  SpecString(spec_.value_dtype, spec_.value_shape),
                  SpecString(spec_.value_dtype, shape), default_value.spec());
  }
  TY_ASSIGN_OR_RETURN(Tensor values,
                      Named(Tensor::AllocateOutput(spec_.value_dtype, shape, allocator)));
  Tensor defaults = default_value;
  if (!one_row && !each_key && NumElements(batch) > 0) {
    TY_ASSIGN_OR_RETURN(defaults, Named(Broadcast(default_value, spec_.value_shape, allocator)));
  }
  const ReaderLock lock(mu_);
  TY_RETURN_IF_ERROR(CheckFilled(absl::StatusCode::kFailedPrecondition));
  if (counts_as_use) NoteUse();
  const int64_t stride = each_key ? spec_.row_bytes() : 0;
  RowStore::Hints pinned;  // Keeps the strings that `values` will point to.
  if (spec_.value_dtype == DType::kString)
    TY_RETURN_IF_ERROR(Named(store_->Pin(keys, /*adds=*/false, allocator, pinned)));
  TY_ASSIGN_OR_RETURN(
      const int64_t misses,
      Named(spec_.is_quantized()
                ? FindQuantized(keys, defaults.data(), stride, counts_as_use, allocator, values)
                : store_->Find(keys, defaults.data(), stride, counts_as_use, values)));
  CountRead(keys, misses, counts_as_use);
  return Named(std::move(values).OwnText(allocator));
}

absl::StatusOr<int64_t> Table::FindQuantized(const Tensor& keys, const std::byte* defaults,
                                             int64_t default_stride, bool counts_as_use,
                                             const Allocator& allocator, Tensor& values) const {
  constexpr size_t kRowsAhead = 8;
  TY_ASSIGN_OR_RETURN(const RowStore::Fetched fetched,
                      store_->Fetch(keys, counts_as_use, allocator.ForTemporaries()));
  const int64_t width = spec_.value_width();
  for (size_t i = 0; i < fetched.rows.size(); ++i) {
    if (i + kRowsAhead < fetched.rows.size())
      PrefetchRow(fetched.rows[i + kRowsAhead].values, QuantizedBytes(width));
    float* to = values.mutable_values<float>().data() + i * width;
    if (const std::byte* row = fetched.rows[i].values) {
      WidenRow(spec_, row, width, to);
    } else {
      std::memcpy(to, defaults + i * default_stride, width * sizeof(float));
    }
  }
  return fetched.absent_count;
}

absl::StatusOr<Tensor> Table::Contains(const Tensor& keys, const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(keys));
  TY_ASSIGN_OR_RETURN(Tensor found, Named(Tensor::Allocate(DType::kBool, batch, allocator)));
  const ReaderLock lock(mu_);
  TY_RETURN_IF_ERROR(CheckFilled(absl::StatusCode::kFailedPrecondition));
  TY_RETURN_IF_ERROR(Named(store_->Contains(keys, found)));
  return found;
}

absl::StatusOr<Tensor> Table::UsageOf(const Tensor& keys, const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(keys));
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(const Tensor usage, Named(store_->UsageOf(keys, allocator)));
  return Named(usage.Reshape(Concat(batch, {TableUsage::kColumns})));
}

absl::StatusOr<std::pair<Table::Rows, int64_t>> Table::Peek(const Tensor& keys, int64_t max_bytes,
                                                            const Allocator& allocator) const {
  constexpr int64_t kBytesPerKey = 2 * sizeof(std::byte*);  // For the two vectors below.
  const int64_t row_bytes = spec_.row_bytes();
  const int64_t most = std::min(keys.shape()[0], max_bytes / (row_bytes + 2 * kBytesPerKey) + 1);
  TY_ASSIGN_OR_RETURN(const Reservation memory, Named(allocator.Reserve(most * kBytesPerKey)));
  RowStore::Hints pinned;  // So that the lock is not held during a wait for the disk.
  if (const std::shared_ptr<RowStore> tiered = TieredStore())
    TY_RETURN_IF_ERROR(Named(tiered->Pin(keys.Rows(0, most), /*adds=*/false, allocator, pinned)));
  const ReaderLock lock(mu_);
  TY_ASSIGN_OR_RETURN(const RowStore::Fetched fetched,
                      Named(store_->Fetch(keys.Rows(0, most), /*counts_as_use=*/false, allocator)));
  std::vector<const std::byte*> found_keys;
  std::vector<const std::byte*> found_rows;
  int64_t taken = 0;
  for (; taken < most; ++taken) {
    const std::byte* key = key_format_.At(keys, taken);
    const std::byte* row = fetched.rows[taken].values;
    if (row == nullptr) continue;
    max_bytes -= key_format_.BytesOf(key) + row_bytes +
                 TextBytes(spec_.value_dtype, row, spec_.value_width());
    if (max_bytes < 0 && taken > 0) break;
    found_keys.push_back(key);
    found_rows.push_back(row);
  }
  Rows rows;
  TY_ASSIGN_OR_RETURN(rows.keys,
                      Named(Collect(spec_.key_dtype, spec_.key_shape, found_keys, allocator)));
  TY_ASSIGN_OR_RETURN(rows.values, Named(Collect(stored_spec_.value_dtype, stored_spec_.value_shape,
                                                 found_rows, allocator)));
  if (spec_.is_quantized()) {
    TY_ASSIGN_OR_RETURN(rows.values, Named(Dequantize(spec_, rows.values, allocator)));
  }
  return std::pair(std::move(rows), taken);
}

absl::StatusOr<Table::Page> Table::Scan(Cursor cursor, int64_t max_bytes,
                                        const Allocator& allocator,
                                        bool with_optimizer_slots) const {
  return ReadPage(max_bytes, allocator, [&](const RowStore& store, int64_t stored_bytes) {
    return store.Scan(cursor, stored_bytes, with_optimizer_slots, allocator);
  });
}

absl::StatusOr<Table::Page> Table::ReadPage(
    int64_t max_bytes, const Allocator& allocator,
    absl::FunctionRef<absl::StatusOr<Page>(const RowStore&, int64_t)> scan) const
    ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const bool is_whole = max_bytes == INT64_MAX;
  if (spec_.is_quantized() && !is_whole) max_bytes /= sizeof(float);
  std::optional<ReaderLock> lock(std::in_place, mu_);
  TY_RETURN_IF_ERROR(CheckFilled(absl::StatusCode::kAborted));
  const std::shared_ptr<const RowStore> store = store_;
  if (store->is_tiered() && !is_whole) lock.reset();
  TY_ASSIGN_OR_RETURN(Page page, Named(scan(*store, max_bytes)));
  lock.reset();
  if (!spec_.is_quantized()) return page;
  TY_ASSIGN_OR_RETURN(page.rows.values, Named(Dequantize(spec_, page.rows.values, allocator)));
  return page;
}

}  // namespace tensoryard
