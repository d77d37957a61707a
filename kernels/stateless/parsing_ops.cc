// Ops that turn records into tensors.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "kernels/stateless/example_reader.h"
#include "kernels/stateless/stateless.h"

namespace tensoryard {
namespace {

using example::Columns;
using example::Feature;
using example::FindFeatures;
using example::Malformed;
using Texts = absl::Span<const absl::string_view>;

absl::StatusOr<Texts> TextInput(const OpContext& ctx, absl::string_view name) {
  const Tensor& tensor = ctx.input(name);
  if (tensor.dtype() == DType::kString) return tensor.values<absl::string_view>();
  if (tensor.size() == 0) return Texts();
  return Invalid("%s must be strings, got %s", name, tensor.spec());
}

absl::StatusOr<Tensor> DecodeRaw(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Texts texts, TextInput(ctx, "bytes"));
  const DType dtype = ctx.attr<DType>("out_type");
  if (dtype == DType::kString) return Invalid("out_type must not be string");
  const int64_t width = ElementSize(dtype);
  const int64_t length = texts.empty() ? 0 : std::ssize(texts.front());
  if (length % width != 0)
    return Invalid("%d bytes are no whole number of %s", length, DTypeName(dtype));
  for (const absl::string_view text : texts) {
    if (std::ssize(text) != length)
      return Invalid("the strings must be equally long, got %d and %d bytes", length, text.size());
  }
  const bool is_bool = dtype == DType::kBool;
  const Shape shape = Concat(ctx.input("bytes").shape(), {length / width});
  TY_ASSIGN_OR_RETURN(Tensor result,
                      Tensor::Allocate(is_bool ? DType::kUint8 : dtype, shape, ctx.allocator()));
  char* const first = reinterpret_cast<char*>(result.mutable_data());
  char* end = first;
  for (const absl::string_view text : texts) end = std::copy(text.begin(), text.end(), end);
  const int64_t word = IsComplex(dtype) ? width / 2 : width;
  for (char* next = first; next != end && !ctx.attr<bool>("little_endian"); next += word)
    std::reverse(next, next + word);
  return Cast(result, dtype, ctx.allocator());
}
TY_REGISTER_OP(StatelessOp("DecodeRaw")
                   .Input("bytes")
                   .Attr("out_type", AttrType::kDType)
                   .AttrOr("little_endian", true)
                   .Output("output")
                   .Doc("Reads each string as a vector of `out_type`. They must be equally long."),
               Pure<DecodeRaw>);

// Builds the output for one dense feature. `features[i * stride]` is that feature in record i.
absl::StatusOr<Tensor> DenseColumn(const Feature* features, size_t stride, Dims batch,
                                   const PartialShape& given, const Tensor& fallback,
                                   const Allocator& allocator) {
  const DType dtype = fallback.dtype();
  if (std::ranges::count(Feature::kDTypeOfField, dtype) == 0)
    return Invalid("its default must be string, float32 or int64, got %s", fallback.spec());
  Shape shape = given.dims;
  const bool is_padded = !shape.empty() && shape[0] == -1;
  if (is_padded) shape[0] = 1;
  if (given.unknown_rank || !CheckShape(shape).ok())
    return Invalid("only its first size may be unknown, got %s", AttrString(given));
  const int64_t unit = NumElements(shape);
  if (is_padded ? fallback.size() != 1 || unit == 0
                : fallback.size() != 0 && fallback.size() != unit) {
    return Invalid("its default %s does not suit the shape %s", fallback.spec(), AttrString(given));
  }
  const int64_t records = NumElements(batch);
  int64_t longest = is_padded ? 0 : unit;
  for (int64_t i = 0; i < records; ++i) {
    const Feature& feature = features[i * stride];
    if (feature.field == 0 && fallback.size() == 0 && unit != 0)
      return Invalid("a record lacks it, and it has no default");
    if (feature.field == 0) continue;
    TY_ASSIGN_OR_RETURN(const int64_t count, feature.Read(dtype, nullptr));
    if (is_padded ? count % unit != 0 : count != unit)
      return Invalid("%d values do not make the shape %s", count, AttrString(given));
    longest = std::max(longest, count);
  }
  if (is_padded) shape[0] = longest / unit;
  TY_ASSIGN_OR_RETURN(Tensor column, Tensor::Allocate(dtype, Concat(batch, shape), allocator));
  const int64_t row_bytes = longest * ElementSize(dtype);
  for (int64_t i = 0; i < records; ++i) {
    std::byte* const row = column.mutable_data() + i * row_bytes;
    const Feature& feature = features[i * stride];
    const int64_t filled =
        feature.field != 0 ? feature.Read(dtype, row).value() * ElementSize(dtype) : 0;
    for (std::byte* next = row + filled; next != row + row_bytes;)
      next = std::copy_n(fallback.data(), fallback.data_bytes(), next);
  }
  return std::move(column).OwnText(allocator);
}

absl::StatusOr<Outputs> ParseExamples(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Texts records, TextInput(ctx, "serialized"));
  TY_ASSIGN_OR_RETURN(const Texts keys, TextInput(ctx, "dense_keys"));
  const TensorList& defaults = ctx.list_input("dense_defaults");
  const auto& shapes = ctx.attr<ShapeList>("dense_shapes");
  if (defaults.size() != keys.size() || shapes.size() != keys.size()) {
    return Invalid("%d dense_keys need as many defaults and shapes, got %d and %d", keys.size(),
                   defaults.size(), shapes.size());
  }
  Columns columns;
  for (const absl::string_view key : keys) {
    if (!columns.emplace(key, columns.size()).second)
      return Invalid("dense_keys has %s twice", Quote(key));
  }
  const Allocator scratch = ctx.scratch();
  TY_ASSIGN_OR_RETURN(const Reservation room,
                      scratch.Reserve(SaturatingProduct(
                          std::ssize(records), std::ssize(keys) * int64_t{sizeof(Feature)})));
  std::vector<Feature> features(std::max<size_t>(records.size(), 1) * keys.size());
  for (size_t i = 0; i < records.size(); ++i) {
    if (!FindFeatures(records[i], columns, features.data() + i * keys.size())) return Malformed();
  }
  TensorList dense;
  for (size_t i = 0; i < keys.size(); ++i) {
    auto column = DenseColumn(&features[i], keys.size(), ctx.input("serialized").shape(), shapes[i],
                              defaults[i], ctx.allocator());
    if (!column.ok()) return Annotate(column.status(), absl::StrCat("feature ", Quote(keys[i])));
    dense.push_back(*std::move(column));
  }
  return Outputs{TensorList(),     TensorList(), TensorList(),
                 std::move(dense), TensorList(), TensorList()};
}

absl::Status RefuseSparse(const OpCall& call) {
  for (const char* name : {"sparse_types", "ragged_value_types"}) {
    if (call.attrs[IndexOf(call.def->attrs, name)] == AttrValue(DTypeList())) continue;
    return absl::UnimplementedError("only dense features can be parsed, not sparse or ragged ones");
  }
  return absl::OkStatus();
}
TY_REGISTER_OP(
    StatelessOp("ParseExampleV2")
        .Input("serialized")
        .Input("names")
        .Input("sparse_keys")
        .Input("dense_keys")
        .Input("ragged_keys")
        .ListInput("dense_defaults")
        .Attr("dense_shapes", AttrType::kShapeList)
        .AttrOr("num_sparse", int64_t{0})
        .AttrOr("sparse_types", DTypeList())
        .AttrOr("ragged_value_types", DTypeList())
        .AttrOr("ragged_split_types", DTypeList())
        .CheckAttrs(RefuseSparse)
        .ListOutput("sparse_indices")
        .ListOutput("sparse_values")
        .ListOutput("sparse_shapes")
        .ListOutput("dense_values")
        .ListOutput("ragged_values")
        .ListOutput("ragged_row_splits")
        .Doc("The dense features of `tf.train.Example` records. A feature has the dtype of its "
             "default, and is required if that is empty. A shape that starts with -1 is padded "
             "with the default to the longest. Sparse and ragged features are refused."),
    Pure<ParseExamples, true>);

}  // namespace
}  // namespace tensoryard
