#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "resources/resource.h"
#include "resources/table/row_store.h"
#include "resources/table/table_spec.h"

namespace tensoryard {

// A hash table from keys to tensors of one dtype and shape. Thread-safe.
//
// Keys come shaped K + key_shape for any batch shape K, and values K + value_shape. Errors name
// the table.
class Table final : public Resource {
 public:
  static constexpr absl::string_view kKind = "table";

  struct Rows {
    Tensor keys;
    Tensor values;
  };

  // Where a scan stands. The default is the start.
  struct Cursor {
    int64_t contents = 0;  // Tells the rows apart from those before and after an import.
    int64_t row = 0;
  };
  struct Page {
    Rows rows;
    Cursor next;
    bool last = false;
  };

  // A static table cannot be read until Import has filled it, unless it is a draft.
  static absl::StatusOr<std::shared_ptr<Table>> Create(Handle handle, TableSpec spec,
                                                       MemoryBudget& budget, bool is_draft = false);

  const TableSpec& spec() const { return spec_; }
  int64_t size() const;
  // Roughly the bytes that finding or storing `keys` touches.
  int64_t Cost(const Tensor& keys) const;

  // An absent key gets `default_value`: a scalar, one row, or a row for each key.
  absl::StatusOr<Tensor> Find(const Tensor& keys, const Tensor& default_value,
                              const Allocator& allocator) const;
  absl::StatusOr<Tensor> Contains(const Tensor& keys, const Allocator& allocator) const;

  // The next rows, up to about `max_bytes`. A scan returns once each row that is there throughout,
  // and is ABORTED if an import overtakes it.
  absl::StatusOr<Page> Scan(Cursor cursor, int64_t max_bytes, const Allocator& allocator) const;

  // The last of equal keys wins. Both are UNIMPLEMENTED on a static table.
  absl::StatusOr<Write> Insert(const Tensor& keys, const Tensor& values);
  absl::StatusOr<Write> Remove(const Tensor& keys);

  // Replaces the contents. A static table refuses one key with two values, and once filled
  // accepts only the rows it has.
  absl::StatusOr<Write> Import(const Tensor& keys, const Tensor& values);
  // Adds one page of an import to a draft.
  absl::StatusOr<Write> ImportPage(const Tensor& keys, const Tensor& values);

  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  int64_t SnapshotBytes() const override;

 private:
  struct TableEffect;

  Table(Handle handle, TableSpec spec, MemoryBudget& budget, bool filled);

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  PageReader ReadPages() const override ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::StatusOr<Page> ReadPage(int64_t row, int64_t max_bytes, const Allocator& allocator) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);

  bool is_static() const { return spec_.type == TableSpec::Type::kStatic; }
  std::unique_ptr<RowStore> NewStore() const;
  absl::StatusOr<std::unique_ptr<RowStore>> BuildStore(const Rows& rows, WritePlan& plan) const;
  absl::Status PlanUpsert(const Rows& rows, WritePlan& plan);

  // The batch shape. `values` may be null.
  absl::StatusOr<Shape> CheckArguments(const Tensor& keys, const Tensor* values) const;
  absl::Status CheckMutable() const;
  absl::Status CheckFilled(absl::StatusCode code) const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status CheckNoConflict(const RowStore& store, const Rows& rows) const;
  absl::Status CheckRefill(const RowStore& store) const ABSL_SHARED_LOCKS_REQUIRED(mu_);

  const TableSpec spec_;
  const bool began_filled_;
  MemoryBudget& budget_;
  std::unique_ptr<RowStore> store_ ABSL_GUARDED_BY(mu_);
  bool filled_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
