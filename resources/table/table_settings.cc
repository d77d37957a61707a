#include "resources/table/table_settings.h"

#include <algorithm>
#include <string>
#include <type_traits>
#include <variant>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "tensor/status.h"
#include "xxhash.h"

namespace tensoryard {
namespace {

using Settings = TableSettings;
using Names = absl::Span<const absl::string_view>;

// In the order of their enums.
constexpr absl::string_view kInitializers[] = {"", "constant", "uniform", "normal"};
constexpr absl::string_view kOptimizers[] = {"",     "sgd", "adagrad", "rowwise_adagrad",
                                             "adam", "ftrl"};
constexpr absl::string_view kEvictions[] = {"lru", "lfu"};
constexpr absl::string_view kCapScopes[] = {"table", "shard"};
constexpr absl::string_view kExpiries[] = {"use", "write"};
constexpr absl::string_view kQuantizations[] = {"", "uint8"};
Names NamesOf(Quantization) { return kQuantizations; }
Names NamesOf(CapScope) { return kCapScopes; }
Names NamesOf(Expiry) { return kExpiries; }
Names NamesOf(Initializer) { return kInitializers; }
Names NamesOf(RowOptimizer) { return kOptimizers; }
Names NamesOf(Eviction) { return kEvictions; }

// The condition under which a setting has an effect, and its wording for an error.
struct Condition {
  bool (*holds)(const Settings&);
  absl::string_view text;
};

template <auto kMember, auto... kChoices>
bool IsOneOf(const Settings& settings) {
  return ((settings.*kMember == kChoices) || ...);
}
template <Initializer... kChoices>
constexpr auto kInitializerIs = IsOneOf<&Settings::initializer, kChoices...>;
template <RowOptimizer... kChoices>
constexpr auto kOptimizerIs = IsOneOf<&Settings::optimizer, kChoices...>;

using enum Initializer;
constexpr Condition kWithConstant = {kInitializerIs<kConstant>, "the constant initializer"};
constexpr Condition kWithUniform = {kInitializerIs<kUniform>, "the uniform initializer"};
constexpr Condition kWithNormal = {kInitializerIs<kNormal>, "the normal initializer"};
constexpr Condition kWithRandom = {kInitializerIs<kUniform, kNormal>, "a random initializer"};
constexpr Condition kWithOptimizer = {
    [](const Settings& s) { return s.optimizer != RowOptimizer::kNone; }, "an optimizer"};
constexpr Condition kWithSgd = {kOptimizerIs<RowOptimizer::kSgd>, "the sgd optimizer"};
constexpr Condition kWithAdam = {kOptimizerIs<RowOptimizer::kAdam>, "the adam optimizer"};
constexpr Condition kWithFtrl = {kOptimizerIs<RowOptimizer::kFtrl>, "the ftrl optimizer"};
constexpr Condition kWithAccumulator = {
    kOptimizerIs<RowOptimizer::kAdagrad, RowOptimizer::kRowwiseAdagrad, RowOptimizer::kFtrl>,
    "adagrad, rowwise_adagrad or ftrl"};
constexpr Condition kWithEpsilon = {
    kOptimizerIs<RowOptimizer::kAdagrad, RowOptimizer::kRowwiseAdagrad, RowOptimizer::kAdam>,
    "adagrad, rowwise_adagrad or adam"};
constexpr Condition kWithCap = {[](const Settings& s) { return s.is_capped(); },
                                "max_rows or max_bytes"};
constexpr Condition kWithAdmission = {
    [](const Settings& s) { return s.initializer != kNone && s.admit_after > 1; },
    "an initializer"};
constexpr Condition kWithCapPerShard = {
    [](const Settings& s) { return s.is_capped() && s.cap_scope == CapScope::kShard; },
    "max_rows or max_bytes"};
constexpr Condition kWithExpiryByWrite = {
    [](const Settings& s) { return s.time_to_live > 0 && s.expiry == Expiry::kWrite; },
    "a time_to_live"};
// For a setting whose default turns it off.
template <auto kMember>
constexpr Condition kIfSet = {[](const Settings& s) { return s.*kMember != Settings().*kMember; }};

struct Field {
  absl::string_view name;
  std::variant<double Settings::*, int64_t Settings::*, Initializer Settings::*,
               RowOptimizer Settings::*, Eviction Settings::*, CapScope Settings::*,
               Expiry Settings::*, Quantization Settings::*, StringList Settings::*>
      member;
  Condition condition;
  double lowest = -1e30;
  double highest = 1e30;
};

constexpr double kHighestDecay = 0.999999;
constexpr size_t kMaxColumnNameBytes = 512 << 10;  // In a cluster, they pass through etcd.

constexpr Field kFields[] = {
    {"initializer", &Settings::initializer, kIfSet<&Settings::initializer>},
    {"value", &Settings::value, kWithConstant},
    {"low", &Settings::low, kWithUniform},
    {"high", &Settings::high, kWithUniform},
    {"mean", &Settings::mean, kWithNormal},
    {"stddev", &Settings::stddev, kWithNormal, 0},
    {"seed", &Settings::seed, kWithRandom},
    {"admit_after", &Settings::admit_after, kWithAdmission, 1, 1e9},
    {"optimizer", &Settings::optimizer, kIfSet<&Settings::optimizer>},
    {"learning_rate", &Settings::learning_rate, kWithOptimizer, 0},
    {"momentum", &Settings::momentum, kWithSgd, 0, kHighestDecay},
    {"initial_accumulator", &Settings::initial_accumulator, kWithAccumulator, 0},
    {"epsilon", &Settings::epsilon, kWithEpsilon, 0},
    {"beta1", &Settings::beta1, kWithAdam, 0, kHighestDecay},
    {"beta2", &Settings::beta2, kWithAdam, 0, kHighestDecay},
    {"l1", &Settings::l1, kWithFtrl, 0},
    {"l2", &Settings::l2, kWithFtrl, 0},
    {"beta", &Settings::beta, kWithFtrl, 0},
    {"max_rows", &Settings::max_rows, kIfSet<&Settings::max_rows>, 0, 4e9},
    {"max_bytes", &Settings::max_bytes, kIfSet<&Settings::max_bytes>, 0, 1e18},
    {"eviction", &Settings::eviction, kWithCap},
    {"cap_scope", &Settings::cap_scope, kWithCapPerShard},
    {"time_to_live", &Settings::time_to_live, kIfSet<&Settings::time_to_live>, 0, 1e9},
    {"expiry", &Settings::expiry, kWithExpiryByWrite},
    {"memory_bytes", &Settings::memory_bytes, kIfSet<&Settings::memory_bytes>, 0, 1e18},
    {"quantization", &Settings::quantization, kIfSet<&Settings::quantization>},
    {"columns", &Settings::columns, kIfSet<&Settings::columns>},
};

constexpr absl::string_view kAlterable[] = {
    "admit_after", "learning_rate", "max_rows", "max_bytes",    "eviction",
    "cap_scope",   "time_to_live",  "expiry",   "memory_bytes", "columns"};

bool IsAlterable(const Field& field) {
  return std::ranges::find(kAlterable, field.name) != std::end(kAlterable);
}

AttrValue Get(const Settings& settings, const Field& field) {
  const auto get = [&]<typename T>(T Settings::*member) -> AttrValue {
    if constexpr (std::is_enum_v<T>) {
      return std::string(NamesOf(T())[static_cast<size_t>(settings.*member)]);
    } else {
      return settings.*member;
    }
  };
  return std::visit(get, field.member);
}

absl::Status Set(Settings& settings, const Field& field, AttrValue value) {
  const AttrType type = TypeOf(Get(settings, field));
  if (TypeOf(value) != type) {
    return Invalid("%s must be of type %s, got %s", field.name, AttrTypeName(type),
                   AttrString(value));
  }
  const auto set = [&]<typename T>(T Settings::*member) {
    if constexpr (std::is_enum_v<T>) {
      const Names names = NamesOf(T());
      const auto found = std::ranges::find_if(names, [&](absl::string_view name) {
        return absl::EqualsIgnoreCase(name, std::get<std::string>(value));
      });
      if (found == names.end()) {
        return Invalid("%s must be one of %s, got %s", field.name,
                       absl::StrJoin(names.subspan(names.front().empty() ? 1 : 0), ", "),
                       AttrString(value));
      }
      settings.*member = static_cast<T>(found - names.begin());
    } else if constexpr (std::is_same_v<T, StringList>) {
      settings.*member = std::get<StringList>(std::move(value));
      if (const size_t bytes = absl::StrJoin(settings.*member, ",").size();
          bytes > kMaxColumnNameBytes) {
        return Invalid("the names of %s may take at most %s, got %s", field.name,
                       FormatBytes(kMaxColumnNameBytes), FormatBytes(bytes));
      }
    } else {
      const T number = std::get<T>(value);
      if (!(number >= field.lowest && number <= field.highest)) {
        return Invalid("%s must be from %g to %g, got %s", field.name, field.lowest, field.highest,
                       AttrString(value));
      }
      settings.*member = number;
    }
    return absl::OkStatus();
  };
  return std::visit(set, field.member);
}

absl::Status SetAll(Settings& settings, const Attrs& attrs) {
  for (const auto& [name, value] : attrs) {
    const auto* field = std::ranges::find(kFields, absl::string_view(name), &Field::name);
    if (field == std::end(kFields)) return Invalid("a table has no setting %s", Quote(name));
    TY_RETURN_IF_ERROR(Set(settings, *field, value));
  }
  return absl::OkStatus();
}

void Reset(Settings& settings, const Field& field) {
  std::visit([&](auto member) { settings.*member = Settings().*member; }, field.member);
}

// The defaults of a new table that differ from the stored ones.
Attrs DefaultsFor(const Settings& settings, absl::string_view name) {
  Attrs defaults;
  // 48 bits, so that a seed survives JSON.
  if (kWithRandom.holds(settings))
    defaults["seed"] = static_cast<int64_t>(XXH3_64bits(name.data(), name.size()) >> 16);
  if (settings.optimizer == RowOptimizer::kSgd) defaults["learning_rate"] = 1e-3;
  if (settings.optimizer == RowOptimizer::kAdagrad)
    defaults.insert({{"initial_accumulator", 0.0}, {"epsilon", 1e-10}});
  if (settings.optimizer == RowOptimizer::kAdam)
    defaults.insert({{"learning_rate", 1e-3}, {"epsilon", 1e-8}});
  return defaults;
}

absl::Status CheckTogether(const Settings& settings) {
  for (const Field& field : kFields) {
    if (!field.condition.holds(settings) && Get(settings, field) != Get({}, field)) {
      return Invalid("%s has no effect without %s", field.name, field.condition.text);
    }
  }
  if (settings.quantization != Quantization::kNone &&
      (settings.initializer != kNone || settings.optimizer != RowOptimizer::kNone)) {
    return Invalid(
        "8-bit rows are too coarse to train, so quantization takes no initializer or optimizer; "
        "train another table, and mirror it");
  }
  if (settings.low > settings.high) {
    return Invalid("low must not exceed high, got %g and %g", settings.low, settings.high);
  }
  const bool starts_at_zero = settings.optimizer == RowOptimizer::kAdam ||
                              static_cast<float>(settings.initial_accumulator) == 0;
  if (starts_at_zero && static_cast<float>(settings.epsilon) == 0) {
    return Invalid("epsilon must be above 0 as a float32, or a step could divide by zero; got %g",
                   settings.epsilon);
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<TableSettings::Declaration> TableSettings::Declarations() {
  std::vector<Declaration> declarations;
  for (const Field& field : kFields)
    declarations.push_back({std::string(field.name), TypeOf(Get({}, field)), IsAlterable(field)});
  return declarations;
}

absl::StatusOr<TableSettings> TableSettings::FromAttrs(const Attrs& attrs) {
  TableSettings settings;
  TY_RETURN_IF_ERROR(SetAll(settings, attrs));
  TY_RETURN_IF_ERROR(CheckTogether(settings));
  return settings;
}

absl::StatusOr<TableSettings> TableSettings::ForNewTable(const Attrs& given,
                                                         absl::string_view name) {
  TableSettings settings;
  TY_RETURN_IF_ERROR(SetAll(settings, given));
  Attrs all = given;
  all.merge(DefaultsFor(settings, name));
  return FromAttrs(all);
}

Attrs TableSettings::ToAttrs() const {
  Attrs attrs;
  for (const Field& field : kFields) {
    if (field.condition.holds(*this)) attrs.emplace(field.name, Get(*this, field));
  }
  return attrs;
}

absl::StatusOr<TableSettings> TableSettings::Altered(const Attrs& changes) const {
  TableSettings altered = *this;
  TY_RETURN_IF_ERROR(SetAll(altered, changes));
  altered.original.clear();
  for (const Field& field : kFields) {
    const std::string name(field.name);
    if (!IsAlterable(field) && changes.contains(name)) return Invalid("%s cannot be altered", name);
    // Removing a cap, for example, takes its `eviction` with it.
    if (!changes.contains(name) && !field.condition.holds(altered)) Reset(altered, field);
    const AttrValue first = original.contains(name) ? original.at(name) : Get(*this, field);
    if (name != "columns" && Get(altered, field) != first) altered.original[name] = first;
  }
  TY_RETURN_IF_ERROR(CheckTogether(altered));
  return altered;
}

TableSettings TableSettings::Fixed() const {
  TableSettings fixed = *this;
  fixed.original.clear();
  for (const Field& field : kFields) {
    if (IsAlterable(field)) Reset(fixed, field);
  }
  return fixed;
}

std::vector<std::string> TableSettings::Differences(const TableSettings& wanted,
                                                    const Attrs& given) const {
  std::vector<std::string> differences;
  for (const Field& field : kFields) {
    const std::string name(field.name);
    if (!given.contains(name) || !field.condition.holds(wanted)) continue;
    const AttrValue asked = Get(wanted, field);
    if (Get(*this, field) == asked || (original.contains(name) && original.at(name) == asked))
      continue;
    const bool has = field.condition.holds(*this);
    // A dependent setting, such as `momentum`, is missing only if the setting that it depends on
    // differs, and that difference is reported instead.
    const bool is_dependent = name == "learning_rate" || name == "eviction" ||
                              (!IsAlterable(field) && name != "initializer" &&
                               name != "optimizer" && name != "quantization");
    if (!has && is_dependent) continue;
    differences.push_back(absl::StrCat(name, " ", has ? AttrString(Get(*this, field)) : "none",
                                       ", not ", AttrString(asked)));
  }
  return differences;
}

}  // namespace tensoryard
