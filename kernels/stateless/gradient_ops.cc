// The ops with which optimizers sum gradients and turn sparse ones into dense ones.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "kernels/stateless/stateless.h"
#include "resources/variable/indexing.h"
#include "tensor/arithmetic.h"

namespace tensoryard {
namespace {

absl::StatusOr<Tensor> AddAll(const OpContext& ctx) {
  const TensorList& terms = ctx.list_input("inputs");
  if (terms.empty()) return Invalid("inputs must not be empty");
  TY_ASSIGN_OR_RETURN(Tensor sum, terms.front().Clone(ctx.allocator()));
  for (const Tensor& term : absl::MakeSpan(terms).subspan(1)) {
    if (term.dtype() != sum.dtype() || term.shape() != sum.shape())
      return Invalid("cannot add %s to %s", term.spec(), sum.spec());
    TY_ASSIGN_OR_RETURN(const BinaryLoop add, SelectLoop(BinaryOp::kAdd, term));
    add(sum.data(), term.data(), 1, sum.mutable_data(), sum.size());
  }
  return sum;
}
TY_REGISTER_OP(StatelessOp("AddN").ListInput("inputs").Output("sum").Doc(
                   "The sum of tensors of one dtype and shape."),
               Pure<AddAll>);

absl::StatusOr<Tensor> SumSegments(const OpContext& ctx) {
  const Tensor& data = ctx.input("data");
  TY_ASSIGN_OR_RETURN(const Tensor ids, WideIntegers(ctx, "segment_ids"));
  TY_ASSIGN_OR_RETURN(const int64_t count, ctx.IntegerInput("num_segments"));
  if (Dims(data.shape()).subspan(0, ids.rank()) != Dims(ids.shape())) {
    return Invalid("the shape of data must start with that of segment_ids, got %s and %s",
                   data.spec(), ShapeString(ids.shape()));
  }
  const Dims row = Dims(data.shape()).subspan(ids.rank());
  TY_ASSIGN_OR_RETURN(const BinaryLoop add, SelectLoop(BinaryOp::kAdd, data));
  TY_ASSIGN_OR_RETURN(Tensor sums,
                      Tensor::Zeros(data.dtype(), Concat({count}, row), ctx.allocator()));
  const int64_t width = NumElements(row);
  const int64_t row_bytes = width * ElementSize(data.dtype());
  for (int64_t i = 0; i < ids.size(); ++i) {
    const int64_t id = ids.values<int64_t>()[i];
    if (id >= count) return Invalid("segment %d is not among the %d", id, count);
    if (id < 0) continue;
    std::byte* const sum = sums.mutable_data() + id * row_bytes;
    add(sum, data.data() + i * row_bytes, 1, sum, width);
  }
  return sums;
}
TY_REGISTER_OP(StatelessOp("UnsortedSegmentSum")
                   .Input("data")
                   .Input("segment_ids")
                   .Input("num_segments")
                   .Output("output")
                   .Doc("Row `i` is the sum of the rows of `data` whose id is `i`. Rows with a "
                        "negative id are left out."),
               Pure<SumSegments, true>);

absl::StatusOr<Tensor> ScatterNd(const OpContext& ctx) {
  const Tensor& updates = ctx.input("updates");
  TY_ASSIGN_OR_RETURN(const Shape shape, ShapeInput(ctx, "shape"));
  TY_ASSIGN_OR_RETURN(const BinaryLoop add, SelectLoop(BinaryOp::kAdd, updates));
  TY_ASSIGN_OR_RETURN(Tensor sums, Tensor::Zeros(updates.dtype(), shape, ctx.allocator()));
  const Indexing indexing = {.indices = ctx.input("indices"), .coordinates = true};
  TY_ASSIGN_OR_RETURN(const RowSelection selection, indexing.Select(shape, ctx.scratch()));
  if (updates.shape() != selection.shape()) {
    return Invalid("updates must have the shape %s, got %s", ShapeString(selection.shape()),
                   updates.spec());
  }
  const int64_t row_bytes = selection.row_size() * ElementSize(updates.dtype());
  const std::byte* update = updates.data();
  for (const int64_t row : selection.rows.values<int64_t>()) {
    std::byte* const sum = sums.mutable_data() + row * row_bytes;
    add(sum, std::exchange(update, update + row_bytes), 1, sum, selection.row_size());
  }
  return sums;
}
TY_REGISTER_OP(
    StatelessOp("ScatterNd")
        .Input("indices")
        .Input("updates")
        .Input("shape")
        .Output("output")
        .Doc("Zeros of `shape`, to which `updates` are added as by ResourceScatterNdAdd."),
    Pure<ScatterNd, true>);

absl::StatusOr<Tensor> Where(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Tensor mask, Cast(ctx.input("condition"), DType::kBool, ctx.scratch()));
  const auto flags = mask.values<bool>();
  const auto rank = static_cast<int64_t>(mask.rank());
  const Shape shape = {std::ranges::count(flags, true), rank};
  TY_ASSIGN_OR_RETURN(Tensor places, Tensor::Allocate(DType::kInt64, shape, ctx.allocator()));
  int64_t* place = places.mutable_values<int64_t>().data();
  for (int64_t i = 0; i < mask.size(); ++i) {
    if (!flags[i]) continue;
    for (int64_t axis = rank - 1, rest = i; axis >= 0; rest /= mask.shape()[axis--])
      place[axis] = rest % mask.shape()[axis];
    place += rank;
  }
  return places;
}
TY_REGISTER_OP(
    StatelessOp("Where")
        .Input("condition")
        .Output("index")
        .Doc("The coordinates of each element that is not zero or false, as rows of int64."),
    Pure<Where, true>);

absl::StatusOr<Outputs> Unique(const OpContext& ctx) {
  constexpr int64_t kBytesPerEntry = 64;
  const Tensor& x = ctx.input("x");
  if (x.rank() != 1) return Invalid("x must be a vector, got %s", x.spec());
  TY_ASSIGN_OR_RETURN(const Tensor ids, WideIntegers(ctx, "x"));
  TY_ASSIGN_OR_RETURN(const Reservation room, ctx.scratch().Reserve(kBytesPerEntry * x.size()));
  TY_ASSIGN_OR_RETURN(Tensor distinct, Tensor::Allocate(DType::kInt64, x.shape(), ctx.allocator()));
  TY_ASSIGN_OR_RETURN(Tensor places, Tensor::Allocate(DType::kInt64, x.shape(), ctx.allocator()));
  absl::flat_hash_map<int64_t, int64_t> seen;
  for (int64_t i = 0; i < x.size(); ++i) {
    const auto [id, place] = *seen.emplace(ids.values<int64_t>()[i], std::ssize(seen)).first;
    distinct.mutable_values<int64_t>()[place] = id;
    places.mutable_values<int64_t>()[i] = place;
  }
  TY_ASSIGN_OR_RETURN(distinct,
                      Cast(distinct.Rows(0, std::ssize(seen)), x.dtype(), ctx.allocator()));
  TY_ASSIGN_OR_RETURN(places, Cast(places, ctx.attr<DType>("out_idx"), ctx.allocator()));
  return Outputs{distinct, places};
}
TY_REGISTER_OP(StatelessOp("Unique")
                   .Input("x")
                   .AttrOr("out_idx", DType::kInt32)
                   .Output("y")
                   .Output("idx")
                   .Doc("The distinct integers of a vector, in the order in which they first come, "
                        "and the place of each element among them."),
               Pure<Unique>);

}  // namespace
}  // namespace tensoryard
