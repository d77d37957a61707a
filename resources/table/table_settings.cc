#include "resources/table/table_settings.h"

#include <algorithm>
#include <string>
#include <type_traits>
#include <variant>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

using Settings = TableSettings;
using Names = absl::Span<const absl::string_view>;

// In the order of their enums.
constexpr absl::string_view kInitializers[] = {"", "constant", "uniform", "normal"};
constexpr absl::string_view kOptimizers[] = {"",     "sgd", "adagrad", "rowwise_adagrad",
                                             "adam", "ftrl"};
constexpr absl::string_view kEvictions[] = {"lru", "lfu"};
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
// For a setting whose default turns it off.
template <auto kMember>
constexpr Condition kIfSet = {[](const Settings& s) { return s.*kMember != Settings().*kMember; }};

struct Field {
  absl::string_view name;
  std::variant<double Settings::*, int64_t Settings::*, Initializer Settings::*,
               RowOptimizer Settings::*, Eviction Settings::*>
      member;
  Condition condition;
  double lowest = -1e30;
  double highest = 1e30;
};

constexpr double kHighestDecay = 0.999999;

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
    {"time_to_live", &Settings::time_to_live, kIfSet<&Settings::time_to_live>, 0, 1e9},
};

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

absl::Status CheckTogether(const Settings& settings) {
  for (const Field& field : kFields) {
    if (!field.condition.holds(settings) && Get(settings, field) != Get({}, field)) {
      return Invalid("%s has no effect without %s", field.name, field.condition.text);
    }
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
  return settings.CheckLearningRate(settings.learning_rate);
}

}  // namespace

const Attrs& TableSettings::Defaults() {
  static const Attrs* defaults = [] {
    auto* attrs = new Attrs();
    for (const Field& field : kFields) attrs->emplace(field.name, Get({}, field));
    return attrs;
  }();
  return *defaults;
}

absl::StatusOr<TableSettings> TableSettings::FromAttrs(const Attrs& attrs) {
  TableSettings settings;
  for (const auto& [name, value] : attrs) {
    const auto* field = std::ranges::find(kFields, absl::string_view(name), &Field::name);
    if (field == std::end(kFields)) return Invalid("a table has no setting %s", Quote(name));
    TY_RETURN_IF_ERROR(Set(settings, *field, value));
  }
  TY_RETURN_IF_ERROR(CheckTogether(settings));
  return settings;
}

Attrs TableSettings::ToAttrs() const {
  Attrs attrs;
  for (const Field& field : kFields) {
    if (field.condition.holds(*this)) attrs.emplace(field.name, Get(*this, field));
  }
  return attrs;
}

absl::Status TableSettings::CheckLearningRate(double rate) const {
  const double lowest = optimizer == RowOptimizer::kFtrl ? 1e-30 : 0;  // FTRL divides by the rate.
  if (rate >= lowest && rate <= 1e30) return absl::OkStatus();
  return Invalid("learning_rate must be from %g to 1e+30, got %g", lowest, rate);
}

}  // namespace tensoryard
