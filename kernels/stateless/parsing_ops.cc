// Ops that turn records into tensors.
#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "kernels/stateless/stateless.h"
#include "tensor/text.h"

namespace tensoryard {
namespace {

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
  TY_ASSIGN_OR_RETURN(
      Tensor result,
      Tensor::Allocate(is_bool ? DType::kUint8 : dtype,
                       Concat(ctx.input("bytes").shape(), {length / width}), ctx.allocator()));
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

// Steps through a protobuf message without building it, so a record takes no memory of its own.
class Fields {
 public:
  explicit Fields(absl::string_view message) : rest_(message) {}

  // False at the end, and at a malformed field.
  bool Next() {
    uint64_t tag = 0;
    if (rest_.empty() || !Varint(tag)) return false;
    number = tag >> 3;
    is_delimited = (tag & 7) == 2;
    const absl::string_view start = rest_;
    uint64_t length = (tag & 7) == 1 ? 8 : 4;
    if ((tag & 7) == 0) {
      if (!Varint(length)) return false;
      bytes = start.substr(0, start.size() - rest_.size());
      return true;
    }
    is_sound_ = (is_delimited ? Varint(length) : (tag & 3) == 1) && length <= rest_.size();
    if (!is_sound_) return false;
    bytes = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return true;
  }

  bool Varint(uint64_t& value) {
    value = 0;
    for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(rest_.front());
      rest_.remove_prefix(1);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return true;
    }
    return is_sound_ = false;
  }

  bool is_done() const { return rest_.empty(); }
  bool is_sound() const { return is_sound_; }

  uint64_t number = 0;
  bool is_delimited = false;
  absl::string_view bytes;  // Of the value, so a number reads alike packed or not.

 private:
  absl::string_view rest_;
  bool is_sound_ = true;
};

absl::Status Malformed() { return Invalid("a record is no tf.train.Example"); }

// One feature of one Example.
struct Feature {
  static constexpr std::array kDTypeOfField = {DType::kString, DType::kFloat32, DType::kInt64};

  // Counts the values, and writes them to `out` unless that is null.
  absl::StatusOr<int64_t> Read(DType dtype, std::byte* out) const {
    if (kDTypeOfField.at(field - 1) != dtype) {
      return Invalid("expected %s, got %s", DTypeName(dtype),
                     DTypeName(kDTypeOfField.at(field - 1)));
    }
    int64_t count = 0;
    const auto put = [&](const void* values, int64_t added) {
      if (out != nullptr && added > 0)
        std::memcpy(out + count * ElementSize(dtype), values, added * ElementSize(dtype));
      count += added;
    };
    Fields values(list);
    while (values.Next()) {
      if (values.number != 1) continue;
      if (dtype == DType::kString) {
        put(&values.bytes, 1);
      } else if (dtype == DType::kFloat32) {
        if (values.bytes.size() % 4 != 0) return Malformed();
        put(values.bytes.data(), std::ssize(values.bytes) / 4);
      } else {
        Fields packed(values.bytes);
        for (uint64_t number = 0; !packed.is_done(); put(&number, 1)) {
          if (!packed.Varint(number)) return Malformed();
        }
      }
    }
    if (!values.is_sound()) return Malformed();
    return count;
  }

  uint64_t field = 0;  // 0 if it is absent.
  absl::string_view list;
};

using Columns = absl::flat_hash_map<absl::string_view, size_t>;

// Fills in those of `features` that the record has. Of repeated ones the last counts.
bool FindFeatures(absl::string_view record, const Columns& columns, Feature* features) {
  Fields example(record);
  while (example.Next()) {
    if (example.number != 1) continue;
    Fields entries(example.bytes);
    while (entries.Next()) {
      absl::string_view key;
      absl::string_view value;
      Fields entry(entries.bytes);
      while (entry.Next()) (entry.number == 1 ? key : value) = entry.bytes;
      if (!entries.is_delimited || !entry.is_sound()) return false;
      const auto column = columns.find(key);
      if (column == columns.end()) continue;
      Fields kinds(value);
      features[column->second] = {};
      while (kinds.Next()) {
        if (kinds.number >= 1 && kinds.number <= 3)
          features[column->second] = {kinds.number, kinds.bytes};
      }
      if (!kinds.is_sound()) return false;
    }
    if (!example.is_delimited || !entries.is_sound()) return false;
  }
  return example.is_sound();
}

// `features[i * stride]` is that of record i.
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
TY_REGISTER_OP(StatelessOp("ParseExampleV2")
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
                   .Doc("The dense features of `tf.train.Example` records. A feature has the dtype "
                        "of its default, and is "
                        "required if that is empty. A shape that starts with -1 is padded with the "
                        "default to the longest. "
                        "Sparse and ragged features are refused."),
               Pure<ParseExamples, true>);

}  // namespace
}  // namespace tensoryard
