// How a quantile stream is stored.
#include <bit>
#include <utility>

#include "resources/quantiles/quantile_stream.h"
#include "resources/quantiles/stream_effect.h"

namespace tensoryard {
namespace {

constexpr uint32_t kSpecType = 1;
constexpr uint32_t kFormat1EffectType = 1;
constexpr uint32_t kEffectType = 2;
constexpr int64_t kMaxLevels = QuantileStream::kMaxUnmergedParts + 64;

[[maybe_unused]] const bool kRegistered =
    Resource::RegisterKind(QuantileStream::kKind, QuantileStream::Decode);

}  // namespace

Encoded QuantileStream::EncodeSpec() const {
  return {kSpecType,
          {Tensor::Vector<int64_t>(
               {std::bit_cast<int64_t>(spec_.epsilon), spec_.features, spec_.max_elements}),
           EncodeTexts(spec_.names)}};
}

absl::StatusOr<std::shared_ptr<Resource>> QuantileStream::Decode(const Handle& handle,
                                                                 const Encoded& spec,
                                                                 const Allocator& allocator) {
  if (spec.type != kSpecType) return spec.UnknownType();
  TY_ASSIGN_OR_RETURN(const Dims numbers, spec.Numbers(0));
  if (numbers.size() != 3) return Invalid("its spec is malformed");
  TY_ASSIGN_OR_RETURN(StringList names, spec.Texts(1, QuantileSpec::kMaxFeatures));
  return Create(handle,
                {std::bit_cast<double>(numbers[0]), numbers[1], std::move(names), numbers[2]},
                allocator);
}

Encoded QuantileStream::EncodeEffect(const Effect& any) const {
  const auto& effect = static_cast<const StreamEffect&>(any);
  std::vector<int64_t> numbers = {effect.empties ? 1 : 0, effect.forgets_parts ? 1 : 0,
                                  effect.fingerprint ? 1 : 0,
                                  std::bit_cast<int64_t>(effect.fingerprint.value_or(0))};
  StringList parts;
  for (const auto& [part, fingerprint] : effect.parts) {
    parts.push_back(part);
    numbers.push_back(std::bit_cast<int64_t>(fingerprint));
  }
  Encoded encoded = {kEffectType, {Tensor(), EncodeTexts(parts)}};
  numbers.push_back(std::ssize(effect.restacks));
  for (const auto& [index, restack] : effect.restacks) {
    numbers.insert(numbers.end(), {index, static_cast<int64_t>(restack.keep), restack.level.tag});
    encoded.tensors.push_back(restack.level.summary);
  }
  numbers.push_back(std::ssize(effect.nan_counts));
  for (const auto& [index, count] : effect.nan_counts)
    numbers.insert(numbers.end(), {index, count});
  for (const auto& [index, vector] : effect.boundaries) {
    numbers.push_back(index);
    encoded.tensors.push_back(vector);
  }
  encoded.tensors[0] = Tensor::Vector<int64_t>(numbers);
  return encoded;
}

absl::Status QuantileStream::PlanEncoded(const Encoded& encoded, WritePlan& plan) {
  return PlanChange([&](const QuantileStream&, StreamEffect& effect,
                        WritePlan&) { return DecodeEffect(encoded, effect); },
                    plan);
}

absl::Status QuantileStream::DecodeEffect(const Encoded& encoded, StreamEffect& effect) const {
  const bool is_format_1 = encoded.type == kFormat1EffectType;
  if (encoded.type != kEffectType && !is_format_1) return encoded.UnknownType();
  TY_ASSIGN_OR_RETURN(const Dims numbers, encoded.Numbers(0, INT64_MAX));
  TY_ASSIGN_OR_RETURN(const StringList parts, encoded.Texts(1, 1 << 20));
  auto tensors = absl::MakeConstSpan(encoded.tensors).subspan(2);
  NumberReader reader(numbers);
  const auto next_feature = [&] { return reader.Next(0, spec_.features - 1); };
  const auto next_fingerprint = [&] {
    return std::bit_cast<uint64_t>(reader.Next(INT64_MIN, INT64_MAX));
  };
  effect.forgets_parts = effect.empties = reader.Next(0, 1) == 1;
  if (!is_format_1) {
    effect.forgets_parts = reader.Next(0, 1) == 1;
    const bool has_fingerprint = reader.Next(0, 1) == 1;
    effect.fingerprint = next_fingerprint();
    if (!has_fingerprint) effect.fingerprint.reset();
  }
  for (const std::string& part : parts)
    effect.parts.emplace_back(part, is_format_1 ? 0 : next_fingerprint());
  for (int64_t left = reader.Next(0, std::ssize(tensors)); left > 0;
       --left, tensors.remove_prefix(1)) {
    const Tensor& summary = tensors.front();
    TY_RETURN_IF_ERROR(summary.dtype() == DType::kFloat32 ? CheckSummary<float>(summary)
                                                          : CheckSummary<double>(summary));
    const int64_t index = next_feature();
    const size_t keep = reader.Next(0, kMaxLevels);
    effect.restacks.push_back({index, {keep, {reader.Next(0, kMaxValueCount), summary}}});
  }
  for (int64_t left = reader.Next(0, spec_.features); left > 0; --left) {
    const int64_t index = next_feature();
    effect.nan_counts.emplace_back(index, reader.Next(0, kMaxValueCount));
  }
  for (const Tensor& vector : tensors) {
    if (vector.dtype() != DType::kFloat64 || vector.rank() != 1) {
      return Invalid("boundaries must be a float64 vector, got %s", vector.spec());
    }
    effect.boundaries.emplace_back(next_feature(), vector);
  }
  return reader.HasMore() ? Invalid("a record has numbers left over") : reader.status();
}

Resource::PageReader QuantileStream::ReadPages() const {
  // A stream's effects cannot be applied twice, so the dump must be of one instant. It shares
  // all the summaries as they are now.
  struct Rest {
    std::vector<Feature> features;
    std::vector<std::pair<std::string, uint64_t>> parts;
    uint64_t fingerprint;
    size_t next_level = 0;  // Of the last feature, counted through both of its stacks.
  };
  auto rest = std::make_shared<Rest>(Rest{features_, {parts_.begin(), parts_.end()}, fingerprint_});
  return [this, rest](int64_t max_bytes,
                      const Allocator&) -> absl::StatusOr<std::optional<Encoded>> {
    if (rest->features.empty() && rest->parts.empty()) return std::nullopt;
    StreamEffect page;
    page.fingerprint = rest->fingerprint;
    for (; !rest->features.empty() && max_bytes > 0; rest->features.pop_back()) {
      const Feature& feature = rest->features.back();
      const int64_t index = std::ssize(rest->features) - 1;
      const size_t narrow = feature.summaries.size();
      for (size_t& next = rest->next_level; next < narrow + feature.sketch.size(); ++next) {
        if (max_bytes <= 0) return EncodeEffect(page);
        const size_t keep = next < narrow ? next : next - narrow;
        const Level& level = (next < narrow ? feature.summaries : feature.sketch)[keep];
        page.restacks.push_back({index, {keep, level}});
        max_bytes -= level.summary.data_bytes();
      }
      rest->next_level = 0;
      page.nan_counts.emplace_back(index, feature.nan_count);
      page.boundaries.emplace_back(index, feature.boundaries);
      max_bytes -= feature.boundaries.data_bytes() + 256;
    }
    for (; !rest->parts.empty() && max_bytes > 0; rest->parts.pop_back()) {
      max_bytes -= std::ssize(page.parts.emplace_back(std::move(rest->parts.back())).first) + 24;
    }
    return EncodeEffect(page);
  };
}

}  // namespace tensoryard
