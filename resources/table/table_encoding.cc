// How a table is stored.
#include "absl/strings/strip.h"
#include "resources/table/table.h"
#include "resources/table/table_effect.h"

namespace tensoryard {
namespace {

// A spec's stored type is its position here plus 1, or one of the two constants below.
constexpr std::array kTypes = {TableSpec::Type::kMutable, TableSpec::Type::kDense,
                               TableSpec::Type::kStatic};
// A mutable table with settings. The layout is followed by their names and a tensor for each.
constexpr uint32_t kWithSettings = 4;
// A sharded table: stored like kWithSettings, with the edition as the first tensor's fourth number.
constexpr uint32_t kSharded = 5;
constexpr size_t kLayoutTensors = 3;

// Marks the name of a setting in TableSettings::original.
constexpr absl::string_view kOriginal = "original_";

// Appends the names of the settings, and a tensor for each.
void EncodeSettings(const TableSettings& settings, bool is_sharded, std::vector<Tensor>& tensors) {
  Attrs attrs = settings.ToAttrs();
  if (is_sharded && settings.is_capped()) attrs.emplace("cap_scope", std::string("table"));
  for (const auto& [name, value] : settings.original) attrs[absl::StrCat(kOriginal, name)] = value;
  std::vector<std::string> names;
  for (const auto& [name, value] : attrs) names.push_back(name);
  tensors.push_back(EncodeTexts(names));
  for (const auto& [name, value] : attrs) {
    const auto* text = std::get_if<std::string>(&value);
    const auto* integer = std::get_if<int64_t>(&value);
    const auto* texts = std::get_if<StringList>(&value);
    tensors.push_back(text != nullptr      ? Tensor::Scalar<absl::string_view>(*text)
                      : texts != nullptr   ? EncodeTexts(*texts)
                      : integer != nullptr ? Tensor::Scalar(*integer)
                                           : Tensor::Scalar(std::get<double>(value)));
  }
}

// The settings are the tensors from number `first` on.
absl::StatusOr<TableSettings> DecodeSettings(const Encoded& encoded, size_t first,
                                             bool is_sharded) {
  TY_ASSIGN_OR_RETURN(const auto names, encoded.Texts(first, /*max_size=*/256));
  TY_RETURN_IF_ERROR(encoded.CheckCount(first + 1 + names.size()));
  Attrs current;
  Attrs original;
  for (size_t i = 0; i < names.size(); ++i) {
    const Tensor& value = encoded.tensors[first + 1 + i];
    absl::string_view name = names[i];
    Attrs& attrs = absl::ConsumePrefix(&name, kOriginal) ? original : current;
    const auto is = [&](DType dtype) { return value.dtype() == dtype && value.rank() == 0; };
    if (is(DType::kString)) {
      attrs[std::string(name)] = std::string(value.values<absl::string_view>()[0]);
    } else if (is(DType::kInt64)) {
      attrs[std::string(name)] = value.values<int64_t>()[0];
    } else if (is(DType::kFloat64)) {
      attrs[std::string(name)] = value.values<double>()[0];
    } else {
      TY_ASSIGN_OR_RETURN(attrs[std::string(name)], encoded.Texts(first + 1 + i, 1 << 20));
    }
  }
  TY_ASSIGN_OR_RETURN(TableSettings settings, TableSettings::FromAttrs(current));
  // In format 1, every cap applies to each shard.
  if (is_sharded && settings.is_capped() && !current.contains("cap_scope"))
    settings.cap_scope = CapScope::kShard;
  TY_RETURN_IF_ERROR(settings.Altered(original).status());
  settings.original = std::move(original);
  return settings;
}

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
  if (spec_.is_sharded()) {
    spec.tensors[0] = Tensor::Vector<int64_t>(
        Concat(spec.tensors[0].values<int64_t>(), {static_cast<int64_t>(spec_.edition)}));
  }
  if (const TableSettings settings = CurrentSpec().settings;
      spec_.is_sharded() || settings != TableSettings()) {
    spec.type = spec_.is_sharded() ? kSharded : kWithSettings;
    EncodeSettings(settings, spec_.is_sharded(), spec.tensors);
  }
  return spec;
}

absl::StatusOr<std::shared_ptr<Resource>> Table::Decode(const Handle& handle,
                                                        const Encoded& encoded,
                                                        const Allocator& allocator) {
  if (encoded.type < 1 || encoded.type > kSharded) return encoded.UnknownType();
  TY_ASSIGN_OR_RETURN(const Dims numbers, encoded.Numbers(0));
  TY_ASSIGN_OR_RETURN(const Dims key_shape, encoded.Numbers(1));
  TY_ASSIGN_OR_RETURN(const Dims value_shape, encoded.Numbers(2));
  TableSpec spec = {.key_shape = ToShape(key_shape), .value_shape = ToShape(value_shape)};
  if (encoded.type >= kWithSettings) {
    TY_ASSIGN_OR_RETURN(spec.settings,
                        DecodeSettings(encoded, kLayoutTensors, encoded.type == kSharded));
  } else {
    spec.type = kTypes.at(encoded.type - 1);
    spec.reserved_keys = {encoded.tensors.begin() + kLayoutTensors, encoded.tensors.end()};
  }
  if (numbers.size() != (encoded.type == kSharded ? 4 : 3) || spec.reserved_keys.size() > 2)
    return Invalid("its spec is malformed");
  if (encoded.type == kSharded) spec.edition = numbers[3];
  TY_ASSIGN_OR_RETURN(spec.key_dtype, DTypeFromNumber(static_cast<int>(numbers[0])));
  TY_ASSIGN_OR_RETURN(spec.value_dtype, DTypeFromNumber(static_cast<int>(numbers[1])));
  TY_RETURN_IF_ERROR(CheckShape(spec.key_shape));
  return Make(handle, spec, allocator, /*is_draft=*/numbers[2] != 0);
}

Encoded Table::EncodeEffect(const Effect& any) const {
  const auto& effect = static_cast<const TableEffect&>(any);
  if (effect.type == TableEffect::kUsage) return TableEffect::Encode(*effect.usage);
  if (effect.type != TableEffect::kSettings) return TableEffect::Encode(effect.type, effect.rows);
  Encoded encoded = {effect.type};
  EncodeSettings(*effect.settings, spec_.is_sharded(), encoded.tensors);
  return encoded;
}

bool Table::IsUsage(const Encoded& effect) { return effect.type == TableEffect::kUsage; }

absl::Status Table::PlanStoredUsage(const Encoded& effect, WritePlan& plan) {
  constexpr int64_t kLatestTime = int64_t{1} << 61;  // 73 years, to which any age can be added.
  TY_RETURN_IF_ERROR(Named(effect.CheckCount(3)));
  TY_ASSIGN_OR_RETURN(const Shape batch, CheckArguments(effect.tensors[0]));
  TY_ASSIGN_OR_RETURN(const Dims numbers, Named(effect.Numbers(2)));
  const Tensor& rows = effect.tensors[1];
  if (rows.dtype() != DType::kInt64 || rows.shape() != Concat(batch, {TableUsage::kColumns}) ||
      numbers.size() != 2)
    return Reject("usage must be %s for keys %s, got %s",
                  SpecString(DType::kInt64, Concat(batch, {TableUsage::kColumns})),
                  effect.tensors[0].spec(), rows.spec());
  auto usage = std::make_unique<TableEffect>(TableEffect::kUsage, Rows());
  usage->usage = std::make_unique<TableUsage>(
      TableUsage{effect.tensors[0], rows,
                 ServiceTime(std::clamp<int64_t>(numbers[0], 0, kLatestTime)), numbers[1]});
  TY_RETURN_IF_ERROR(
      Named(store_->Pin(effect.tensors[0], /*adds=*/false, plan.allocator(), usage->hints)));
  PlanTick(plan);  // The ages of rows from another piece count back from this one's time.
  plan.Add(shared_from_this(), std::move(usage));
  return absl::OkStatus();
}

absl::Status Table::PlanEncoded(const Encoded& effect, WritePlan& plan) {
  if (effect.type == TableEffect::kUsage) {
    const ReaderLock lock(mu_);
    return PlanStoredUsage(effect, plan);
  }
  if (effect.type == TableEffect::kSettings) {
    TY_ASSIGN_OR_RETURN(const TableSettings settings,
                        Named(DecodeSettings(effect, 0, spec_.is_sharded())));
    if (spec_.type != TableSpec::Type::kMutable || settings.Fixed() != spec_.settings)
      return Reject("a record alters settings that are fixed");
    TY_RETURN_IF_ERROR(Named(CheckHasTier(settings, budget_)));
    const ReaderLock lock(mu_);
    return PlanSettings(settings, plan.allocator(), plan);
  }
  if (effect.type == TableEffect::kErase) {
    TY_RETURN_IF_ERROR(Named(effect.CheckCount(1)));
    TY_RETURN_IF_ERROR(CheckArguments(effect.tensors[0]).status());
    const ReaderLock lock(mu_);
    return PlanErase(effect.tensors[0], nullptr, plan);
  }
  if (effect.type < 1 || effect.type > TableEffect::kReplaceWithSlots)
    return Named(effect.UnknownType());
  const bool has_slots = effect.type >= TableEffect::kUpsertWithSlots;
  TY_RETURN_IF_ERROR(Named(effect.CheckCount(has_slots ? 3 : 2)));
  Rows rows = {effect.tensors[0], effect.tensors[1]};
  if (has_slots) rows.optimizer_slots = effect.tensors[2];
  TY_ASSIGN_OR_RETURN(rows, CheckRows(std::move(rows), plan.allocator()));
  if (effect.type == TableEffect::kUpsert || effect.type == TableEffect::kUpsertWithSlots) {
    const ReaderLock lock(mu_);
    return PlanUpsert(rows, /*evicted=*/{}, plan);
  }
  TY_ASSIGN_OR_RETURN(std::unique_ptr<RowStore> store, BuildStore(rows, plan));
  PlanReplace(rows, std::move(store), plan);
  return absl::OkStatus();
}

int64_t Table::DumpBytes() const {
  const ReaderLock lock(mu_);
  return store_->dump_bytes();
}

Resource::PageReader Table::ReadPages() const {
  if (!filled_) return [](int64_t, const Allocator&) { return std::nullopt; };
  // The first page is a kReplace, because only that effect marks a static table as filled.
  return EncodePages(store_->ReadAll(), /*replaces=*/true);
}

Resource::PageReader Table::EncodePages(RowStore::PageReader read, bool replaces) const {
  return [this, read = std::move(read), replaces, store_id = store_->id(),
          reads_disk = store_->is_tiered(), usage = std::optional<TableUsage>()](
             int64_t max_bytes,
             const Allocator& allocator) mutable -> absl::StatusOr<std::optional<Encoded>> {
    // Each page of rows is followed by one of their usage.
    if (usage) return TableEffect::Encode(*std::exchange(usage, std::nullopt));
    while (true) {
      std::optional<ReaderLock> lock(std::in_place, mu_);
      // If an import has replaced the store, its effect follows the dump and has all the rows.
      if (ABSL_TS_UNCHECKED_READ(store_)->id() != store_id) return std::nullopt;
      if (reads_disk) lock.reset();
      TY_ASSIGN_OR_RETURN(std::optional<RowStore::DumpPage> page,
                          Named(read(max_bytes, allocator)));
      if (!page) return std::nullopt;
      if (!replaces && page->rows.keys.size() == 0) continue;
      usage = std::move(page->usage);
      return TableEffect::Encode(
          std::exchange(replaces, false) ? TableEffect::kReplace : TableEffect::kUpsert,
          page->rows);
    }
  };
}

}  // namespace tensoryard
