// Fills a static table from a text file, such as a vocabulary.
#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "kernels/dataset/engine.h"
#include "kernels/ops/table_kernel.h"

namespace tensoryard {
namespace {

// The values of `key_index` and `value_index` that name no field.
constexpr int64_t kLineNumber = -1;
constexpr int64_t kWholeLine = -2;

absl::Status CheckColumn(absl::string_view attr, int64_t index, DType dtype) {
  using enum DType;
  const bool is_integer = dtype == kInt32 || dtype == kInt64;
  const bool is_float = dtype == kFloat32 || dtype == kFloat64;
  const bool fits = index == kLineNumber
                        ? dtype == kInt64
                        : is_integer || dtype == kString || (is_float && index >= 0);
  if (index >= kWholeLine && index <= INT32_MAX && fits) return absl::OkStatus();
  return Invalid("%s %d cannot give %s", attr, index, DTypeName(dtype));
}

// Sets element `row` of `column` from `line`, into which a string then points.
absl::Status ParseLineInto(Tensor& column, int64_t row, absl::string_view line, int64_t index,
                           char delimiter, int64_t offset) {
  if (index == kLineNumber) {
    column.mutable_values<int64_t>()[row] = row + offset;
    return absl::OkStatus();
  }
  absl::string_view field = line;
  if (index != kWholeLine) {
    int64_t count = 0;
    for (const absl::string_view each : absl::StrSplit(line, delimiter)) {
      field = each;
      if (++count > index) break;
    }
    if (count <= index)
      return Invalid("Invalid number of columns: expected %d or more, got %d", index + 1, count);
  }
  bool is_valid = true;
  if (column.dtype() == DType::kInt32) {
    // TensorFlow adds the offset to int32 fields, though not to int64 ones.
    int32_t& number = column.mutable_values<int32_t>()[row];
    is_valid = absl::SimpleAtoi(field, &number) && !__builtin_add_overflow(number, offset, &number);
  } else if (column.dtype() == DType::kInt64) {
    is_valid = absl::SimpleAtoi(field, &column.mutable_values<int64_t>()[row]);
  } else if (column.dtype() == DType::kFloat32) {
    is_valid = absl::SimpleAtof(field, &column.mutable_values<float>()[row]);
  } else if (column.dtype() == DType::kFloat64) {
    is_valid = absl::SimpleAtod(field, &column.mutable_values<double>()[row]);
  } else {
    column.mutable_values<absl::string_view>()[row] = field;
  }
  if (is_valid) return absl::OkStatus();
  return Invalid("%s is not a valid %s", Quote(field), DTypeName(column.dtype()));
}

// Lines are exactly TensorFlow's, even with a byte-order mark or a CR inside. Any repair would give
// a token another id here than in a saved model that plain TensorFlow serves.
absl::StatusOr<Table::Rows> ReadTextRows(const OpContext& ctx, const TableSpec& spec,
                                         InputFile& file) {
  const Allocator allocator = ctx.scratch();
  TY_ASSIGN_OR_RETURN(Tensor bytes, Tensor::Allocate(DType::kUint8, {file.size()}, allocator));
  TY_RETURN_IF_ERROR(file.ReadAllAt(0, bytes.size(), bytes.mutable_data()));
  const absl::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const int64_t lines =
      std::ranges::count(text, '\n') + (text.empty() || text.back() == '\n' ? 0 : 1);
  const int64_t wanted = ctx.attr<int64_t>("vocab_size");
  if (lines < wanted)
    return Invalid("Invalid vocab_size: it is %d, but there are %d lines", wanted, lines);
  const int64_t count = wanted < 0 ? lines : wanted;
  if (count == 0) return Invalid("there is no line to read");

  TY_ASSIGN_OR_RETURN(Tensor keys, Tensor::Zeros(spec.key_dtype, {count}, allocator));
  TY_ASSIGN_OR_RETURN(Tensor values, Tensor::Zeros(spec.value_dtype, {count}, allocator));
  const auto parse =
      [&, delimiter = ctx.attr<std::string>("delimiter").front(),
       offset = ctx.attr<int64_t>("offset"), key_index = ctx.attr<int64_t>("key_index"),
       value_index = ctx.attr<int64_t>("value_index")](int64_t row, absl::string_view line) {
        if (line.empty()) return Invalid("Invalid content: the line is empty");
        TY_RETURN_IF_ERROR(ParseLineInto(keys, row, line, key_index, delimiter, offset));
        return ParseLineInto(values, row, line, value_index, delimiter, offset);
      };
  int64_t row = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    if (const absl::Status status = parse(row, absl::StripSuffix(line, "\r")); !status.ok())
      return Annotate(status, absl::StrFormat("line %d", row + 1));
    if (++row == count) break;
  }
  TY_ASSIGN_OR_RETURN(keys, std::move(keys).OwnText(allocator));
  TY_ASSIGN_OR_RETURN(values, std::move(values).OwnText(allocator));
  return Table::Rows{keys, values};
}

absl::Status CheckTextFileArguments(const OpContext& ctx, const TableSpec& spec) {
  if (spec.type != TableSpec::Type::kStatic)
    return Invalid("only a static table can be filled from a text file");
  if (const Tensor& name = ctx.input("filename"); name.spec() != "string[]")
    return Invalid("filename should be a single string, got %s", name.spec());
  if (const auto& delimiter = ctx.attr<std::string>("delimiter"); delimiter.size() != 1)
    return Invalid("delimiter must be one byte, got %s", Quote(delimiter));
  if (const int64_t offset = ctx.attr<int64_t>("offset"); offset > INT64_MAX / 2)
    return Invalid("offset is too large: %d", offset);
  for (const auto& [attr, dtype] :
       {std::pair("key_index", spec.key_dtype), std::pair("value_index", spec.value_dtype)}) {
    TY_RETURN_IF_ERROR(CheckColumn(attr, ctx.attr<int64_t>(attr), dtype));
  }
  return absl::OkStatus();
}

absl::Status FillFromTextFile(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto table, ctx.resource<Table>("table_handle"));
  TY_RETURN_IF_ERROR(table->Named(CheckTextFileArguments(ctx, table->spec())));
  TY_ASSIGN_OR_RETURN(const DatasetEngine* const engine, ctx.datasets());
  return ctx.Continue(INT64_MAX, [&ctx, table, engine] {
    const std::string path(ctx.input("filename").values<absl::string_view>()[0]);
    TY_ASSIGN_OR_RETURN(const auto file,
                        table->Named(engine->root().ConfinedTo(ctx.access().folders()).Open(path)));
    TY_ASSIGN_OR_RETURN(
        const auto rows,
        table->Named(Annotate(ReadTextRows(ctx, table->spec(), *file), "file " + Quote(path))));
    return ctx.Commit(table->Import(rows.keys, rows.values));
  });
}
TY_REGISTER_OP(
    OpDef("InitializeTableFromTextFileV2")
        .Alias("InitializeTableFromTextFile")
        .Writes("table_handle", Table::kKind)
        .Input("filename")
        .Attr("key_index", AttrType::kInt)
        .Attr("value_index", AttrType::kInt)
        .AttrOr("vocab_size", int64_t{-1})
        .AttrOr("delimiter", std::string("\t"))
        .AttrOr("offset", int64_t{0})
        .RunsAlone()
        .Doc(
            "Fills a static table from the first `vocab_size` lines, or all lines, of a file under "
            "the dataset root. An index picks a field of each line; -2 is the whole line, and -1 "
            "is `offset` plus the line's number, from 0."),
    FillFromTextFile);

}  // namespace
}  // namespace tensoryard
