// The variable resource: one dense tensor, such as a model's weights.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "resources/resource.h"
#include "resources/variable/indexing.h"
#include "tensor/arithmetic.h"
#include "tensor/strided.h"

namespace tensoryard {

// A tensor that changes in place. Its dtype is fixed; Assign may change its shape. A write is
// either an *assignment*, which replaces the whole value, or a *patch*, which overwrites a slice or
// some rows. Errors name the variable.
//
// Thread-safe: a read sees all of a write or none of it, and waits only while a write is being
// applied. A method that returns a Write changes nothing until the caller commits the Write. Shapes
// and indices are checked at that time, and a failed commit leaves the value as it was.
class Variable final : public Resource {
 public:
  static constexpr absl::string_view kKind = "variable";

  // A variable that holds `value` once `plan` has committed.
  static std::shared_ptr<Variable> Create(Handle handle, const Tensor& value, WritePlan& plan);
  // A variable that holds zeros, or empty strings, once `plan` has committed.
  static absl::StatusOr<std::shared_ptr<Variable>> CreateZeros(Handle handle, DType dtype,
                                                               Dims shape, WritePlan& plan);

  DType dtype() const { return dtype_; }
  Shape shape() const;
  // Fails unless the argument called `name` is of the variable's dtype.
  absl::Status CheckDType(absl::string_view name, DType dtype) const;

  // Roughly the bytes that an op touches: on the whole variable, on a slice, or on indexed rows.
  int64_t Cost() const;
  int64_t Cost(const SliceSpec& slice) const;
  int64_t Cost(const Indexing& indexing) const;

  // Returns the whole value, copy-on-write: the result shares the variable's buffer, and a patch
  // that finds the buffer still shared copies it first. Patched strings are copied at once.
  absl::StatusOr<Tensor> Read(const Allocator& allocator) const;
  absl::StatusOr<Tensor> ReadSlice(const SliceSpec& slice, const Allocator& allocator) const;
  absl::StatusOr<Tensor> Gather(const Indexing& indexing, const Allocator& allocator) const;
  // Elements from `start` on in row-major order: about `max_bytes`, and one at least if any remain.
  absl::StatusOr<Tensor> ReadRange(int64_t start, int64_t max_bytes,
                                   const Allocator& allocator) const;

  // Replaces the value. With `keep_shape`, the write fails unless `value` has the current shape.
  absl::StatusOr<Write> Assign(const Tensor& value, bool keep_shape);
  // variable = variable OP operand, for an operand of the same shape.
  absl::StatusOr<Write> Update(BinaryOp op, const Tensor& operand);
  // `value` broadcasts to the slice.
  absl::StatusOr<Write> AssignSlice(const SliceSpec& slice, const Tensor& value);
  // Overwrites the elements from `start` on, in row-major order.
  absl::StatusOr<Write> AssignRange(int64_t start, const Tensor& values);
  // row = row OP update, or just the update if there is no `op`, for each index in order.
  // `updates` is a scalar or has a row for each index.
  absl::StatusOr<Write> Scatter(std::optional<BinaryOp> op, const Indexing& indexing,
                                const Tensor& updates);

  // The methods from here to PlanRows are for the planner of a write that has this variable among
  // its targets.

  // The value as the plan's pending effects leave it. If the last of those effects is a patch, a
  // transaction gets a patched copy, and any other write is postponed.
  absl::StatusOr<Tensor> Latest(WritePlan& plan) const;
  Shape LatestShape(const WritePlan& plan) const;
  // These two gather from Latest. After pending patches of rows, they copy only the selected rows.
  absl::StatusOr<Tensor> LatestRows(const RowSelection& selection, const Allocator& allocator,
                                    WritePlan& plan) const;
  absl::StatusOr<Tensor> GatherLatest(const Indexing& indexing, const Allocator& allocator,
                                      WritePlan& plan) const;
  void PlanAssign(Tensor value, WritePlan& plan);
  // Plans a patch. `values` has one row for each selected row. If a row is selected twice, the last
  // value wins.
  absl::Status PlanRows(RowSelection selection, Tensor values, WritePlan& plan);

  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  int64_t DumpBytes() const override;
  absl::StatusOr<std::shared_ptr<Resource>> Preview(const Tensor* keys,
                                                    WritePlan& plan) const override;

 private:
  struct VariableEffect;

  Variable(Handle handle, DType dtype, MemoryBudget* budget);

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  PageReader ReadPages() const override ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::StatusOr<Tensor> CopyRange(int64_t start, int64_t max_bytes,
                                   const Allocator& allocator) const
      ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Keeps the text of a string patch alive, now that value_ points into it.
  void RetainText(const Tensor& patch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const VariableEffect* PendingAssignment(const WritePlan& plan) const;
  // The value of the last pending assignment, or else the stored one, and the patches after it.
  std::pair<Tensor, absl::Span<const Effect* const>> BaseAndPatches(const WritePlan& plan) const;
  // The bytes that a patch must copy first: the whole value if a reader shares it, and otherwise 0.
  int64_t CopyCost() const;
  absl::Status PlanZeros(Dims shape, WritePlan& plan);
  absl::Status PlanSlice(StridedView to, const Tensor& value, WritePlan& plan);
  absl::Status PlanPatch(std::unique_ptr<VariableEffect> effect, WritePlan& plan);

  const DType dtype_;
  const Allocator unrefusing_;  // Never fails. For Apply, whose planner has reserved the room.
  Tensor value_ ABSL_GUARDED_BY(mu_);
  int64_t assignments_ ABSL_GUARDED_BY(mu_) = 0;  // Counts assignments, but not patches.
  // For strings: the patches that elements of value_ may point into, until the text is repacked.
  std::vector<Tensor> patches_ ABSL_GUARDED_BY(mu_);
  int64_t patch_bytes_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace tensoryard
