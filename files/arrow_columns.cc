#include "files/arrow_columns.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "arrow/array.h"
#include "arrow/compute/cast.h"
#include "arrow/compute/exec.h"
#include "arrow/extension_type.h"
#include "arrow/type.h"
#include "arrow/util/byte_size.h"
#include "base/cancellation.h"
#include "base/text.h"
#include "files/conversion.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

using ArrayPtr = std::shared_ptr<arrow::Array>;
using TypePtr = std::shared_ptr<arrow::DataType>;

bool IsList(const arrow::DataType& type) {
  return arrow::is_list_like(type) || arrow::is_list_view(type);
}

// The type that Arrow casts to before we read `type`, or `type` itself.
TypePtr PlainType(const TypePtr& type) {
  if (type->id() == arrow::Type::EXTENSION)
    return PlainType(static_cast<const arrow::ExtensionType&>(*type).storage_type());
  if (type->id() == arrow::Type::DICTIONARY)
    return PlainType(static_cast<const arrow::DictionaryType&>(*type).value_type());
  if (arrow::is_decimal(*type))
    return static_cast<const arrow::DecimalType&>(*type).scale() == 0 ? arrow::int64()
                                                                      : arrow::float64();
  if (arrow::is_binary_view_like(*type) || type->id() == arrow::Type::FIXED_SIZE_BINARY)
    return arrow::large_binary();
  return type;
}

bool IsTime(const arrow::DataType& type) {
  return arrow::is_temporal(type) || type.id() == arrow::Type::DURATION;
}

std::optional<DType> ScalarDType(const arrow::DataType& type) {
  if (arrow::is_base_binary_like(type)) return DType::kString;
  if (IsTime(type)) return type.bit_width() == 32 ? DType::kInt32 : DType::kInt64;
  for (const DType dtype : AllDTypes()) {
    if (const TypePtr own = ArrowTypeOf(dtype); own != nullptr && own->id() == type.id())
      return dtype;
  }
  return std::nullopt;
}

// `name_bytes` counts the names of all the leaves, each of which repeats those of its structs.
absl::Status AddLeaves(const TypePtr& given, Leaf leaf, std::vector<Leaf>& leaves,
                       size_t& name_bytes) {
  constexpr size_t kMaxNameBytes = 4 << 20;
  FileColumn& column = leaf.column;
  for (const std::string& name : column.path) name_bytes += name.size();
  if (leaves.size() == kMaxColumns || column.path.size() + column.shape.size() > kMaxNesting ||
      name_bytes > kMaxNameBytes) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "a file may have at most %d columns, nested %d deep, with %s of names",
                 kMaxColumns, kMaxNesting, FormatBytes(kMaxNameBytes));
  }
  const TypePtr type = PlainType(given);
  if (IsList(*type)) {
    // Within a list that may be empty, no size is certain.
    const bool is_fixed = type->id() == arrow::Type::FIXED_SIZE_LIST &&
                          (column.shape.empty() || column.shape.back() > 0);
    column.shape.push_back(
        is_fixed ? static_cast<const arrow::FixedSizeListType&>(*type).list_size() : -1);
    return AddLeaves(type->field(0)->type(), std::move(leaf), leaves, name_bytes);
  }
  if (type->id() == arrow::Type::STRUCT) {
    for (const auto& field : type->fields()) {
      Leaf inner = leaf;
      inner.column.path.push_back(field->name());
      TY_RETURN_IF_ERROR(AddLeaves(field->type(), std::move(inner), leaves, name_bytes));
    }
    return absl::OkStatus();
  }
  column.dtype = ScalarDType(*type);
  column.has_nulls = type->id() == arrow::Type::NA;
  // A time zone does not change the integers.
  if (IsTime(*type))
    column.unit =
        type->id() == arrow::Type::TIMESTAMP
            ? arrow::timestamp(static_cast<const arrow::TimestampType&>(*type).unit())->ToString()
            : type->ToString();
  leaves.push_back(std::move(leaf));
  return absl::OkStatus();
}

arrow::Result<ArrayPtr> MakePlain(ArrayPtr array, arrow::MemoryPool* pool) {
  while (array->type_id() == arrow::Type::EXTENSION)
    array = static_cast<const arrow::ExtensionArray&>(*array).storage();
  const TypePtr type = PlainType(array->type());
  if (type == array->type()) return array;
  if (array->type_id() ==
      arrow::Type::DICTIONARY) {  // Arrow cannot look entries up in a string view.
    const auto& coded = static_cast<const arrow::DictionaryArray&>(*array);
    ARROW_ASSIGN_OR_RAISE(const ArrayPtr entries, MakePlain(coded.dictionary(), pool));
    array = std::make_shared<arrow::DictionaryArray>(
        arrow::dictionary(coded.indices()->type(), entries->type()), coded.indices(), entries);
  }
  arrow::compute::ExecContext context(pool);
  return arrow::compute::Cast(*array, type, arrow::compute::CastOptions::Safe(), &context);
}

// The scalars of a column, and the lists around them.
struct Flattened {
  ArrayPtr scalars;
  TensorList offsets;
  bool has_null_lists = false;
};

template <typename List>
absl::Status FlattenLists(ArrowIo& io, Flattened& flat) {
  const ArrayPtr array = flat.scalars;
  const auto& lists = static_cast<const List&>(*array);
  TY_ASSIGN_OR_RETURN(Tensor offsets,
                      Tensor::Allocate(DType::kInt64, {lists.length() + 1}, io.allocator()));
  const auto starts = offsets.mutable_values<int64_t>();
  const bool has_nulls = lists.null_count() > 0;
  starts[0] = 0;
  for (int64_t i = 0; i < lists.length(); ++i)
    starts[i + 1] = starts[i] + (has_nulls && lists.IsNull(i) ? 0 : lists.value_length(i));
  TY_ASSIGN_OR_RETURN(flat.scalars, io.Call([&] { return lists.Flatten(io.pool()); }));
  if (flat.scalars->length() != starts.back())
    return absl::DataLossError("its lists and their values disagree");
  flat.has_null_lists |= has_nulls;
  flat.offsets.push_back(std::move(offsets));
  return absl::OkStatus();
}

// Returns the index of the field with which the dotted `name` starts, or -1, and removes that from
// `name`. `name` is unset once all of it is used.
int TakeField(const auto& fields, std::optional<std::string>& name) {
  const std::string whole = name.value_or("");
  for (size_t end = whole.size(); end != whole.npos;
       end = end == 0 ? whole.npos : whole.rfind('.', end - 1)) {
    const int index = fields.GetFieldIndex(whole.substr(0, end));
    if (index < 0) continue;
    name = end < whole.size() ? std::optional(whole.substr(end + 1)) : std::nullopt;
    return index;
  }
  return -1;
}

// The column `whole_name` of `rows` rows of `batch`. A field that is absent is null.
absl::StatusOr<Flattened> Flatten(ArrowIo& io, const arrow::RecordBatch& batch, int64_t first,
                                  int64_t rows, const std::string& whole_name) {
  std::optional<std::string> name = whole_name;
  const int top = TakeField(*batch.schema(), name);
  if (top < 0) return Flattened{std::make_shared<arrow::NullArray>(rows)};
  for (Flattened flat = {batch.column(top)->Slice(first, rows)};;) {
    TY_ASSIGN_OR_RETURN(flat.scalars,
                        Annotate(io.Call([&] { return MakePlain(flat.scalars, io.pool()); }),
                                 "column " + Quote(whole_name)));
    const arrow::Type::type id = flat.scalars->type_id();
    if (id == arrow::Type::STRUCT && name) {
      const auto& fields = static_cast<const arrow::StructArray&>(*flat.scalars);
      const int index = TakeField(*fields.struct_type(), name);
      TY_ASSIGN_OR_RETURN(flat.scalars, io.Call([&]() -> arrow::Result<ArrayPtr> {
        if (index < 0) return std::make_shared<arrow::NullArray>(fields.length());
        return fields.GetFlattenedField(index, io.pool());
      }));
      continue;
    }
    if (!IsList(*flat.scalars->type())) {
      if (name) flat.scalars = std::make_shared<arrow::NullArray>(flat.scalars->length());
      return flat;
    }
    TY_RETURN_IF_ERROR(
        id == arrow::Type::FIXED_SIZE_LIST   ? FlattenLists<arrow::FixedSizeListArray>(io, flat)
        : id == arrow::Type::LARGE_LIST      ? FlattenLists<arrow::LargeListArray>(io, flat)
        : id == arrow::Type::LIST_VIEW       ? FlattenLists<arrow::ListViewArray>(io, flat)
        : id == arrow::Type::LARGE_LIST_VIEW ? FlattenLists<arrow::LargeListViewArray>(io, flat)
                                             : FlattenLists<arrow::ListArray>(io, flat));
  }
}

// Copies `array`, whose scalars have `dtype`. A null becomes 0, or "0", which convert to any dtype.
absl::StatusOr<Tensor> ToTensor(const arrow::Array& array, DType dtype,
                                const Allocator& allocator) {
  const int64_t size = array.length();
  TY_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, {size}, allocator));
  if (dtype == DType::kString) {
    const auto texts = tensor.mutable_values<absl::string_view>();
    const bool is_large = arrow::is_large_binary_like(*array.type());
    for (int64_t i = 0; i < size; ++i) {
      const std::string_view text =
          array.IsNull(i) ? "0"
          : is_large      ? static_cast<const arrow::LargeBinaryArray&>(array).GetView(i)
                          : static_cast<const arrow::BinaryArray&>(array).GetView(i);
      texts[i] = {text.data(), text.size()};
    }
    return tensor;
  }
  const int64_t width = ElementSize(dtype);
  if (dtype == DType::kBool) {
    const auto flags = tensor.mutable_values<bool>();
    for (int64_t i = 0; i < size; ++i)
      flags[i] = static_cast<const arrow::BooleanArray&>(array).Value(i);
  } else if (size > 0) {
    std::memcpy(tensor.mutable_data(), array.data()->GetValues<char>(1, array.offset() * width),
                size * width);
  }
  for (int64_t i = array.null_count() > 0 ? 0 : size; i < size; ++i) {
    if (array.IsNull(i)) std::memset(tensor.mutable_data() + i * width, 0, width);
  }
  return tensor;
}

absl::StatusOr<ColumnPage> ToPage(Flattened flat, const ColumnRequest& request, int64_t first_row,
                                  const Allocator& allocator) {
  const arrow::Array& array = *flat.scalars;
  ColumnPage page = {.offsets = std::move(flat.offsets), .filled = array.null_count()};
  const auto place = [&](int64_t index) {
    for (auto level = page.offsets.rbegin(); level != page.offsets.rend(); ++level) {
      const auto starts = level->values<int64_t>();
      index = std::ranges::upper_bound(starts, index) - starts.begin() - 1;
    }
    return absl::StrCat("row ", first_row + index + 1, ", column ", Quote(request.name));
  };
  const bool is_all_null = array.type_id() == arrow::Type::NA;
  if (is_all_null && page.offsets.size() < request.rank) {  // They are null lists.
    for (int64_t lists = array.length(); page.offsets.size() < request.rank; lists = 0) {
      TY_ASSIGN_OR_RETURN(page.offsets.emplace_back(),
                          Tensor::Zeros(DType::kInt64, {lists + 1}, allocator));
    }
    TY_ASSIGN_OR_RETURN(page.scalars, Tensor::Zeros(request.dtype, {0}, allocator));
    page.filled = 0;
    return page;
  }
  const std::optional<DType> dtype = ScalarDType(*array.type());
  if (page.offsets.size() != request.rank || (!dtype && !is_all_null)) {
    return Invalid(
        "column %s from row %d on: expected %s within %d levels of lists, got %s within %d",
        Quote(request.name), first_row + 1, DTypeName(request.dtype), request.rank,
        array.type()->name(), page.offsets.size());
  }
  TY_ASSIGN_OR_RETURN(const Tensor stored,
                      dtype ? ToTensor(array, *dtype, allocator)
                            : Tensor::Zeros(request.dtype, {array.length()}, allocator));
  auto converted = ConvertExactly(stored, request.dtype, request.rounds_integers, place, allocator);
  if (absl::IsInvalidArgument(converted.status()))
    return Invalid("%s%s", converted.status().message(), request.advice);
  TY_ASSIGN_OR_RETURN(page.scalars, std::move(converted));
  const int64_t width = ElementSize(request.dtype);
  for (int64_t i = 0; page.filled > 0 && i < array.length(); ++i) {
    if (!array.IsNull(i)) continue;
    if (!request.fill) return Invalid("%s: it is null%s", place(i), request.advice);
    std::memcpy(page.scalars.mutable_data() + i * width, request.fill->data(), width);
  }
  if (request.dtype == DType::kString) {
    TY_ASSIGN_OR_RETURN(page.scalars, page.scalars.Clone(allocator));
  }
  return page;
}

}  // namespace

TypePtr ArrowTypeOf(DType dtype) {
  switch (dtype) {
    // clang-format off
    case DType::kBool: return arrow::boolean();
    case DType::kInt8: return arrow::int8();
    case DType::kInt16: return arrow::int16();
    case DType::kInt32: return arrow::int32();
    case DType::kInt64: return arrow::int64();
    case DType::kUint8: return arrow::uint8();
    case DType::kUint16: return arrow::uint16();
    case DType::kUint32: return arrow::uint32();
    case DType::kUint64: return arrow::uint64();
    case DType::kFloat16: return arrow::float16();
    case DType::kFloat32: return arrow::float32();
    case DType::kFloat64: return arrow::float64();
    case DType::kString: return arrow::utf8();
    default: return nullptr;
      // clang-format on
  }
}

absl::StatusOr<std::vector<Leaf>> LeavesOf(const arrow::Schema& schema) {
  std::vector<Leaf> leaves;
  size_t name_bytes = 0;
  for (int i = 0; i < schema.num_fields(); ++i)
    TY_RETURN_IF_ERROR(AddLeaves(schema.field(i)->type(), {{.path = {schema.field(i)->name()}}, i},
                                 leaves, name_bytes));
  absl::flat_hash_map<std::string, int> counts;
  for (const Leaf& leaf : leaves) {
    if (++counts[leaf.column.name()] > 1)
      return Invalid("it has two columns named %s", Quote(leaf.column.name()));
  }
  return leaves;
}

StringList WantedNames(const std::vector<Leaf>& leaves, const StringList& wanted) {
  const absl::flat_hash_set<absl::string_view> given(wanted.begin(), wanted.end());
  StringList names;
  for (const Leaf& leaf : leaves) {
    if (given.empty() || std::ranges::any_of(leaf.column.names(), [&](const std::string& name) {
          return given.contains(name);
        }))
      names.push_back(leaf.column.name());
  }
  return names;
}

absl::StatusOr<std::vector<int>> ArrowColumnFile::FindLeaves(const std::vector<Leaf>& leaves,
                                                             const StringList& names) {
  absl::flat_hash_map<std::string, int> places;
  for (const Leaf& leaf : leaves) places.emplace(leaf.column.name(), places.size());
  std::vector<int> found;
  for (const std::string& name : names) {
    if (!places.contains(name)) return Invalid("it has no column %s", Quote(name));
    found.push_back(places[name]);
  }
  return found;
}

absl::StatusOr<std::vector<FileColumn>> ArrowColumnFile::Sample(const StringList& names,
                                                                int64_t bytes) {
  TY_RETURN_IF_ERROR(Rewind(names, 0).status());
  std::vector<FileColumn> columns;
  absl::flat_hash_map<std::string, int64_t> rows_of_column;
  int64_t rows = 0;
  int64_t counted = bytes_read();
  while (bytes > 0) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    TY_ASSIGN_OR_RETURN(const RecordBatchPtr batch, NextRecordBatch());
    if (batch == nullptr) break;
    // Both count: a file may be compressed, and a batch may leave most of the file out.
    bytes -= 1024 + std::max(arrow::util::TotalBufferSize(*batch),
                             bytes_read() - std::exchange(counted, bytes_read()));
    rows += batch->num_rows();
    TY_ASSIGN_OR_RETURN(std::vector<Leaf> leaves, LeavesOf(*batch->schema()));
    std::vector<FileColumn> seen;
    const StringList chosen = WantedNames(leaves, names);
    auto next = chosen.begin();
    for (Leaf& leaf : leaves) {
      if (next == chosen.end() || *next != leaf.column.name()) continue;
      TY_ASSIGN_OR_RETURN(const Flattened flat,
                          Flatten(io_, *batch, 0, batch->num_rows(), *next++));
      leaf.column.has_nulls = flat.scalars->null_count() > 0;
      if (flat.has_null_lists) std::ranges::fill(leaf.column.shape, -1);
      rows_of_column[leaf.column.name()] += batch->num_rows();
      seen.push_back(std::move(leaf.column));
    }
    TY_RETURN_IF_ERROR(MergeColumns(seen, columns));
  }
  for (FileColumn& column : columns)
    column.has_nulls |= column.shape.empty() && rows_of_column[column.name()] < rows;
  return columns;
}

absl::StatusOr<std::vector<FileColumn>> ArrowColumnFile::Describe(int64_t sample_bytes,
                                                                  const StringList& wanted) {
  TY_ASSIGN_OR_RETURN(std::vector<FileColumn> columns, DescribeStored(sample_bytes, wanted));
  implied_.AppendTo(columns);
  return columns;
}

absl::StatusOr<int64_t> ArrowColumnFile::Start(std::vector<ColumnRequest> requests, int64_t skip) {
  requests_ = std::move(requests);
  batch_ = nullptr;
  StringList names;
  for (const ColumnRequest& request : requests_) names.push_back(request.name);
  std::erase_if(names, [&](const std::string& name) { return implied_.Has(name); });
  TY_ASSIGN_OR_RETURN(next_row_, Rewind(names, skip));
  while (next_row_ < skip) {
    TY_ASSIGN_OR_RETURN(const bool has_rows, Refill());
    if (!has_rows) break;
    const int64_t passed = std::min(skip - next_row_, batch_->num_rows() - used_rows_);
    used_rows_ += passed;
    next_row_ += passed;
  }
  return next_row_;
}

absl::StatusOr<bool> ArrowColumnFile::Refill() {
  while (batch_ == nullptr || used_rows_ == batch_->num_rows()) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    batch_ = nullptr;
    used_rows_ = 0;
    TY_ASSIGN_OR_RETURN(batch_, NextRecordBatch());
    if (batch_ == nullptr) return false;
  }
  return true;
}

absl::StatusOr<ColumnBatch> ArrowColumnFile::Next() {
  TY_ASSIGN_OR_RETURN(const bool has_rows, Refill());
  if (!has_rows) return ColumnBatch();
  const int64_t row_bytes = 1 + arrow::util::TotalBufferSize(*batch_) / batch_->num_rows();
  const int64_t most_rows = std::clamp<int64_t>(4 * kBatchBytes / row_bytes, 1, kBatchRows);
  ColumnBatch batch = {std::min(batch_->num_rows() - used_rows_, most_rows)};
  for (const ColumnRequest& request : requests_) {
    TY_ASSIGN_OR_RETURN(Flattened flat,
                        Flatten(io_, *batch_, used_rows_, batch.rows, request.name));
    if (implied_.Has(request.name)) {
      TY_ASSIGN_OR_RETURN(flat.scalars, io_.Call([&] {
        return implied_.Read(request.name, next_row_, batch.rows, io_.pool());
      }));
    }
    TY_ASSIGN_OR_RETURN(batch.pages.emplace_back(),
                        ToPage(std::move(flat), request, next_row_, io_.allocator()));
  }
  used_rows_ += batch.rows;
  next_row_ += batch.rows;
  return batch;
}

}  // namespace tensoryard
