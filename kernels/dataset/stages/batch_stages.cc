// Batches, plain and padded.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/dataset/stage_arguments.h"
#include "kernels/stateless/stateless.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxPaddedComponents = 4096;

struct Padding {
  std::vector<int64_t> shape;  // -1 stands for the largest in the batch.
  Tensor value;
};

absl::StatusOr<Tensor> Pad(const TensorList& parts, const Padding& padding,
                           const Allocator& allocator) {
  Shape shape = ToShape(padding.shape);
  for (const Tensor& part : parts) {
    bool fits = part.rank() == shape.size() && part.dtype() == padding.value.dtype();
    for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
      if (padding.shape[axis] == -1) shape[axis] = std::max(shape[axis], part.shape()[axis]);
      fits = part.shape()[axis] <= shape[axis];
    }
    if (!fits)
      return Invalid("cannot pad %s to %s", part.spec(),
                     SpecString(padding.value.dtype(), padding.shape));
  }
  const Shape whole_shape = Concat({std::ssize(parts)}, shape);
  TY_RETURN_IF_ERROR(CheckShape(whole_shape));
  TY_ASSIGN_OR_RETURN(Tensor whole, Broadcast(padding.value, whole_shape, allocator));
  StridedView place = WholeView(shape);
  for (const Tensor& part : parts) {
    place.shape = part.shape();
    CopyStrided(ElementSize(part.dtype()), part.data(), WholeView(part.shape()),
                whole.mutable_data(), place);
    place.offset += NumElements(shape);
  }
  return whole.dtype() == DType::kString ? whole.Clone(allocator) : whole;
}

// Stacks each `size` elements into one. Without `paddings`, their shapes must agree.
Iterator Batch(RunContext& run, StagePtr input, int64_t size, bool drops_remainder,
               std::vector<Padding> paddings, int64_t skip) {
  Iterator source = input->StartAfter(run, SaturatingProduct(skip, size));
  std::vector<TensorList> columns(paddings.size());
  for (Element element;;) {
    std::vector<Reservation> memory;
    while (std::ssize(memory) < size && source.Next(element)) {
      if (columns.empty()) columns.resize(element.size());
      if (columns.size() != element.size())
        TY_FAIL(Invalid("batch: expected %d components, got %d", columns.size(), element.size()));
      TY_ASSIGN_OR_FAIL(memory.emplace_back(),
                        Annotate(run.allocator().Reserve(ElementOverhead(element)), "batch"));
      for (size_t i = 0; i < element.size(); ++i) columns[i].push_back(std::move(element[i]));
    }
    if (memory.empty() || (drops_remainder && std::ssize(memory) < size)) co_return;
    element.clear();
    for (size_t i = 0; i < columns.size(); ++i) {
      auto joined = paddings.empty() ? Stack(columns[i], run.allocator())
                                     : Pad(columns[i], paddings[i], run.allocator());
      if (!joined.ok()) TY_FAIL(Annotate(joined.status(), absl::StrCat("batch, component ", i)));
      element.push_back(*std::move(joined));
      columns[i].clear();
    }
    memory.clear();
    co_yield element;
  }
}

StagePtr MakeBatch(const StagePtr& input, int64_t size, bool drops_remainder,
                   const std::vector<Padding>& paddings = {}) {
  if (input->in_batches != nullptr && paddings.empty())
    return input->in_batches(size, drops_remainder);
  const int64_t all = input->cardinality;
  const int64_t count = all < 0 ? all : drops_remainder ? all / size : RangeLength(0, all, size);
  return MakeResumableStage(input->resume != nullptr, count, Batch, input, size, drops_remainder,
                            paddings);
}

template <bool kIsParallel>
StagePtr BuildBatch(StageArguments& args) {
  const StagePtr input = args.Input();
  const int64_t size = args.Integer("batch_size", 1);
  if (kIsParallel) args.Integer("num_parallel_calls");
  return MakeBatch(input, size, args.Flag("drop_remainder"));
}
TY_REGISTER_STAGE({"BatchDatasetV2"}, {BuildBatch<false>});
TY_REGISTER_STAGE({"ParallelBatchDataset"}, {BuildBatch<true>});

StagePtr BuildPaddedBatch(StageArguments& args) {
  const StagePtr input = args.Input();
  const int64_t size = args.Integer("batch_size", 1);
  std::vector<Padding> paddings(std::clamp<size_t>(args.remaining() / 2, 1, kMaxPaddedComponents));
  for (Padding& padding : paddings) padding.shape = args.Integers("padded_shapes", kMaxRank);
  for (Padding& padding : paddings) {
    padding.value = args.AnyTensor("padding_values");
    if (padding.value.rank() != 0)
      args.Refuse(Invalid("padding_values must be scalars, got %s", padding.value.spec()));
  }
  return MakeBatch(input, size, args.Flag("drop_remainder"), paddings);
}
TY_REGISTER_STAGE({"PaddedBatchDatasetV2"}, {BuildPaddedBatch});

}  // namespace
}  // namespace tensoryard
