// How a model is stored.
#include <utility>

#include "resources/model/model.h"

namespace tensoryard {
namespace {

constexpr uint32_t kSpecType = 1;
constexpr uint32_t kEventType = 1;
constexpr int64_t kMaxVersion = INT64_MAX / 2;

[[maybe_unused]] const bool kRegistered = Resource::RegisterKind(Model::kKind, Model::Decode);

}  // namespace

Encoded Model::EncodeSpec() const { return {kSpecType, {Tensor::Vector<int64_t>({keep_})}}; }

absl::StatusOr<std::shared_ptr<Resource>> Model::Decode(const Handle& handle, const Encoded& spec,
                                                        const Allocator& allocator) {
  if (spec.type != kSpecType) return spec.UnknownType();
  TY_ASSIGN_OR_RETURN(const Dims numbers, spec.Numbers(0));
  if (numbers.size() != 1) return Invalid("its spec is malformed");
  return Create(handle, numbers[0], allocator);
}

Encoded Model::Encode(const Event& event) {
  const ModelVersion& version = event.published;
  std::vector<int64_t> numbers = {event.upload, version.number, version.stamp};
  numbers.insert(numbers.end(), event.dropped.begin(), event.dropped.end());
  Encoded encoded = {kEventType, {Tensor::Vector<int64_t>(numbers)}};
  if (version.number != 0)
    encoded.tensors.insert(encoded.tensors.end(), {version.layout.names, version.layout.numbers});
  encoded.tensors.insert(encoded.tensors.end(), event.chunks.begin(), event.chunks.end());
  return encoded;
}

Encoded Model::EncodeEffect(const Effect& effect) const {
  return Encode(static_cast<const Event&>(effect));
}

absl::Status Model::PlanEncoded(const Encoded& encoded, WritePlan& plan) {
  if (encoded.type != kEventType) return Named(encoded.UnknownType());
  if (!plan.pending(*this).empty()) return plan.Postpone();
  TY_ASSIGN_OR_RETURN(const Dims numbers, Named(encoded.Numbers(0, INT64_MAX)));
  NumberReader reader(numbers);
  auto event = std::make_unique<Event>();
  event->upload = reader.Next(INT64_MIN, INT64_MAX);
  ModelVersion& version = event->published;
  version.number = reader.Next(0, kMaxVersion);
  version.stamp = reader.Next(0, INT64_MAX);
  while (reader.HasMore()) event->dropped.push_back(reader.Next(INT64_MIN, INT64_MAX));
  TY_RETURN_IF_ERROR(Named(reader.status()));
  const std::ptrdiff_t first_chunk = version.number != 0 ? 3 : 1;
  if (std::ssize(encoded.tensors) < first_chunk) return Named(encoded.CheckCount(first_chunk));
  TY_ASSIGN_OR_RETURN(event->chunks,
                      ChunksOf({encoded.tensors.begin() + first_chunk, encoded.tensors.end()}));
  if (version.number == 0) return Add(std::move(event), plan);

  version.layout = {encoded.tensors[1], encoded.tensors[2]};
  TY_ASSIGN_OR_RETURN(int64_t missing, Named(version.layout.Check()));
  for (const Tensor& chunk : event->chunks) missing -= chunk.size();
  const bool is_next = state_.versions.empty() || version.number == state_.latest() + 1;
  if (!is_next || !event->dropped.empty() || !CheckUpload(state_, event->upload, missing).ok())
    return Reject("a record of version %d does not fit its state", version.number);
  return Add(std::move(event), plan);
}

Resource::PageReader Model::ReadPages() const {
  // A model's effects cannot be applied twice, so the dump must be of one instant. It shares the
  // bytes as they are now. An upload is dumped like a version with the number 0.
  std::deque<VersionPtr> left = state_.versions;
  for (const auto& [upload, data] : state_.uploads)
    left.push_back(
        std::make_shared<const ModelVersion>(ModelVersion{.stamp = upload, .data = data}));
  return
      [left = std::move(left), start = int64_t{0}](
          int64_t max_bytes, const Allocator&) mutable -> absl::StatusOr<std::optional<Encoded>> {
        if (left.empty()) return std::nullopt;
        const ModelVersion& version = *left.front();
        Event event;
        event.upload = version.stamp;
        event.chunks = version.data.Read(start, max_bytes);
        for (const Tensor& chunk : event.chunks) start += chunk.size();
        if (start == version.data.size()) {
          if (version.number != 0)
            event.published = {version.number, version.stamp, version.layout};
          start = 0;
          left.pop_front();
        }
        return Encode(event);
      };
}

}  // namespace tensoryard
