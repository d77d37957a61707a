// How a table is stored.
#include "resources/table/table.h"
#include "resources/table/table_effect.h"

namespace tensoryard {
namespace {

// By stored number, from 1.
constexpr std::array kTypes = {TableSpec::Type::kMutable, TableSpec::Type::kDense,
                               TableSpec::Type::kStatic};

[[maybe_unused]] const bool kRegistered = Resource::RegisterKind(Table::kKind, Table::Decode);

}  // namespace

Encoded Table::EncodeSpec() const {
  const auto type = std::find(kTypes.begin(), kTypes.end(), spec_.type) - kTypes.begin() + 1;
  Encoded spec = {
      static_cast<uint32_t>(type),
      {Tensor::Vector<int64_t>({static_cast<int64_t>(spec_.key_dtype),
                                static_cast<int64_t>(spec_.value_dtype), began_filled_}),
       Tensor::Vector<int64_t>(spec_.key_shape), Tensor::Vector<int64_t>(spec_.value_shape)}};
  spec.tensors.insert(spec.tensors.end(), spec_.reserved_keys.begin(), spec_.reserved_keys.end());
  return spec;
}

absl::StatusOr<std::shared_ptr<Resource>> Table::Decode(const Handle& handle,
                                                        const Encoded& encoded,
                                                        const Allocator& allocator) {
  if (encoded.type < 1 || encoded.type > kTypes.size()) return encoded.UnknownType();
  TY_ASSIGN_OR_RETURN(const Dims numbers, encoded.Numbers(0));
  TY_ASSIGN_OR_RETURN(const Dims key_shape, encoded.Numbers(1));
  TY_ASSIGN_OR_RETURN(const Dims value_shape, encoded.Numbers(2));
  if (numbers.size() != 3 || encoded.tensors.size() > 5) return Invalid("its spec is malformed");
  TableSpec spec = {.type = kTypes.at(encoded.type - 1),
                    .key_shape = ToShape(key_shape),
                    .value_shape = ToShape(value_shape),
                    .reserved_keys = {encoded.tensors.begin() + 3, encoded.tensors.end()}};
  TY_ASSIGN_OR_RETURN(spec.key_dtype, DTypeFromNumber(static_cast<int>(numbers[0])));
  TY_ASSIGN_OR_RETURN(spec.value_dtype, DTypeFromNumber(static_cast<int>(numbers[1])));
  TY_RETURN_IF_ERROR(CheckShape(spec.key_shape));
  TY_RETURN_IF_ERROR(spec.Check());
  TY_RETURN_IF_ERROR(allocator.Reserve(sizeof(RowStore)).status());
  const bool filled = numbers[2] != 0 || spec.type != TableSpec::Type::kStatic;
  return std::shared_ptr<Resource>(new Table(handle, std::move(spec), *allocator.budget, filled));
}

Encoded Table::EncodeEffect(const Effect& any) const {
  const auto& effect = static_cast<const TableEffect&>(any);
  if (effect.type == TableEffect::kErase) return {effect.type, {effect.rows.keys}};
  return {effect.type, {effect.rows.keys, effect.rows.values}};
}

absl::Status Table::PlanEncoded(const Encoded& effect, WritePlan& plan) {
  if (effect.type == TableEffect::kErase) {
    TY_RETURN_IF_ERROR(Named(effect.CheckCount(1)));
    TY_RETURN_IF_ERROR(CheckArguments(effect.tensors[0], nullptr).status());
    plan.Add(shared_from_this(),
             std::make_unique<TableEffect>(TableEffect::kErase, Rows{effect.tensors[0]}));
    return absl::OkStatus();
  }
  if (effect.type != TableEffect::kUpsert && effect.type != TableEffect::kReplace) {
    return Named(effect.UnknownType());
  }
  TY_RETURN_IF_ERROR(Named(effect.CheckCount(2)));
  const Rows rows = {effect.tensors[0], effect.tensors[1]};
  TY_RETURN_IF_ERROR(CheckArguments(rows.keys, &rows.values).status());
  if (effect.type == TableEffect::kUpsert) return PlanUpsert(rows, plan);
  TY_ASSIGN_OR_RETURN(std::unique_ptr<RowStore> store, BuildStore(rows, plan));
  plan.Add(shared_from_this(),
           std::make_unique<TableEffect>(TableEffect::kReplace, rows, std::move(store)));
  return absl::OkStatus();
}

int64_t Table::SnapshotBytes() const {
  const ReaderLock lock(mu_);
  return store_->content_bytes();
}

Resource::PageReader Table::ReadPages() const {
  // Rows past `end`, and all rows once they have been replaced, come from effects after this.
  return [this, contents = store_->id(), end = store_->end_of_rows(), row = int64_t{0},
          is_first = true, filled = filled_](
             int64_t max_bytes,
             const Allocator& allocator) mutable -> absl::StatusOr<std::optional<Encoded>> {
    const ReaderLock lock(mu_);
    if (!filled || store_->id() != contents || (!is_first && row >= end)) return std::nullopt;
    TY_ASSIGN_OR_RETURN(const Page page, ReadPage(row, max_bytes, allocator));
    row = page.next.row;
    // The first page replaces, which is what fills a static table.
    return Encoded{std::exchange(is_first, false) ? TableEffect::kReplace : TableEffect::kUpsert,
                   {page.rows.keys, page.rows.values}};
  };
}

}  // namespace tensoryard
