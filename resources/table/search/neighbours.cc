#include "resources/table/search/neighbours.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

constexpr uint64_t kSignBit = uint64_t{1} << 63;
constexpr size_t kBytesWithinString = 15;

// A number is 8 big-endian bytes with the sign bit flipped. A string ends in two zeros, and each
// zero within it is followed by a one.
std::string SortableKey(DType dtype, const std::byte* key, int64_t width) {
  std::string encoded;
  for (int64_t i = 0; i < width; ++i) {
    if (dtype == DType::kString) {
      for (const char byte : reinterpret_cast<const absl::string_view*>(key)[i]) {
        encoded += byte;
        if (byte == 0) encoded += '\1';
      }
      encoded.append(2, 0);
      continue;
    }
    const int64_t number = dtype == DType::kInt64 ? reinterpret_cast<const int64_t*>(key)[i]
                                                  : reinterpret_cast<const int32_t*>(key)[i];
    const uint64_t bits = htobe64(number ^ kSignBit);
    encoded.append(reinterpret_cast<const char*>(&bits), sizeof(bits));
  }
  return encoded;
}

// The reverse. Strings are decoded in place, so they point into `encoded`.
void RestoreKey(std::string& encoded, DType dtype, std::byte* key, int64_t width) {
  char* next = encoded.data();
  for (int64_t i = 0; i < width; ++i) {
    if (dtype == DType::kString) {
      char* const start = next;
      char* end = start;
      for (; next[0] != 0 || next[1] != 0; next += end[-1] == 0 ? 2 : 1) *end++ = *next;
      reinterpret_cast<absl::string_view*>(key)[i] = {start, static_cast<size_t>(end - start)};
      next += 2;
      continue;
    }
    uint64_t bits = 0;
    std::memcpy(&bits, std::exchange(next, next + sizeof(bits)), sizeof(bits));
    const auto number = static_cast<int64_t>(be64toh(bits) ^ kSignBit);
    if (dtype == DType::kInt64) reinterpret_cast<int64_t*>(key)[i] = number;
    if (dtype == DType::kInt32) reinterpret_cast<int32_t*>(key)[i] = static_cast<int32_t>(number);
  }
}

}  // namespace

absl::StatusOr<Metric> ParseMetric(absl::string_view name) {
  if (name == "dot") return Metric::kDot;
  if (name == "cosine") return Metric::kCosine;
  if (name == "l2") return Metric::kL2;
  return Invalid("metric must be \"dot\", \"cosine\" or \"l2\", got %s", Quote(name));
}

absl::StatusOr<Neighbours> Neighbours::Create(Layout layout, const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(Reservation memory,
                      allocator.Reserve(SaturatingProduct(NumElements(layout.batch),
                                                          (layout.k + 9) * sizeof(Neighbour))));
  Neighbours neighbours(std::move(layout), allocator);
  neighbours.memory_.push_back(std::move(memory));
  for (auto& heap : neighbours.heaps_) heap.reserve(neighbours.capacity());
  return neighbours;
}

bool Neighbours::IsBetter(const Neighbour& a, const Neighbour& b) const {
  if (std::isnan(a.score) != std::isnan(b.score)) return std::isnan(b.score);
  if (a.score == b.score || std::isnan(a.score)) return a.key < b.key;
  return (a.score < b.score) == (layout_.metric == Metric::kL2);
}

void Neighbours::Keep(std::vector<Neighbour>& heap, Neighbour neighbour) const {
  const auto is_better = std::bind_front(&Neighbours::IsBetter, this);
  if (heap.size() == capacity()) {
    if (!IsBetter(neighbour, heap.front())) return;
    std::ranges::pop_heap(heap, is_better);
    heap.pop_back();
  }
  heap.push_back(std::move(neighbour));
  std::ranges::push_heap(heap, is_better);
}

absl::Status Neighbours::Add(int64_t query, double score, const std::byte* key) {
  constexpr int64_t kRoomPerReservation = 64 << 10;
  if (layout_.score_dtype == DType::kFloat32) score = static_cast<float>(score);
  std::vector<Neighbour>& heap = heaps_[query];
  Neighbour neighbour = {score,
                         SortableKey(layout_.key_dtype, key, NumElements(layout_.key_shape))};
  const auto bytes_outside = [](const Neighbour& each) -> int64_t {
    return each.key.size() > kBytesWithinString ? 2 * each.key.size() : 0;
  };
  if (heap.size() == capacity()) {
    if (!IsBetter(neighbour, heap.front())) return absl::OkStatus();
    room_for_keys_ += bytes_outside(heap.front());
  }
  room_for_keys_ -= bytes_outside(neighbour);
  if (room_for_keys_ < 0) {
    TY_ASSIGN_OR_RETURN(memory_.emplace_back(),
                        allocator_.Reserve(kRoomPerReservation - room_for_keys_));
    room_for_keys_ = kRoomPerReservation;
  }
  Keep(heap, std::move(neighbour));
  return absl::OkStatus();
}

double Neighbours::Cutoff(int64_t query) const {
  return heaps_[query].size() == capacity() ? heaps_[query].front().score : NAN;
}

void Neighbours::Absorb(Neighbours&& other) {
  for (size_t query = 0; query < heaps_.size(); ++query) {
    for (Neighbour& neighbour : other.heaps_[query]) Keep(heaps_[query], std::move(neighbour));
  }
  std::ranges::move(other.memory_, std::back_inserter(memory_));
}

absl::StatusOr<TopRows> Neighbours::Finish(const Allocator& for_reply) && {
  int64_t count = layout_.k;
  for (std::vector<Neighbour>& heap : heaps_) {
    std::ranges::sort(heap, {}, &Neighbour::key);
    heap.erase(std::ranges::unique(heap, {}, &Neighbour::key).begin(), heap.end());
    std::ranges::sort(heap, std::bind_front(&Neighbours::IsBetter, this));
    count = std::min(count, std::ssize(heap));
  }
  const Shape shape = Concat(layout_.batch, {count});
  TopRows top;
  TY_ASSIGN_OR_RETURN(
      top.keys, Tensor::Allocate(layout_.key_dtype, Concat(shape, layout_.key_shape), for_reply));
  TY_ASSIGN_OR_RETURN(top.scores, Tensor::Allocate(layout_.score_dtype, shape, for_reply));
  const int64_t width = NumElements(layout_.key_shape);
  for (int64_t i = 0; i < top.scores.size(); ++i) {
    Neighbour& neighbour = heaps_[i / count][i % count];
    RestoreKey(neighbour.key, layout_.key_dtype,
               top.keys.mutable_data() + i * width * ElementSize(layout_.key_dtype), width);
    if (layout_.score_dtype == DType::kFloat32) {
      top.scores.mutable_values<float>()[i] = static_cast<float>(neighbour.score);
    } else {
      top.scores.mutable_values<double>()[i] = neighbour.score;
    }
  }
  TY_ASSIGN_OR_RETURN(top.keys, std::move(top.keys).OwnText(for_reply));
  return top;
}

absl::StatusOr<TopRows> MergeTopRows(absl::Span<const TopRows> parts, int64_t k, Metric metric,
                                     const Allocator& allocator) {
  const auto& [first_keys, first_scores] = parts.front();
  int64_t found = 0;
  for (const TopRows& part : parts) found += part.scores.shape().back();
  const Neighbours::Layout layout = {
      .batch = ToShape(Dims(first_scores.shape()).first(first_scores.rank() - 1)),
      .k = std::min(k, found),
      .metric = metric,
      .key_dtype = first_keys.dtype(),
      .key_shape = ToShape(Dims(first_keys.shape()).subspan(first_scores.rank())),
      .score_dtype = first_scores.dtype()};
  TY_ASSIGN_OR_RETURN(Neighbours best, Neighbours::Create(layout, allocator));
  for (const auto& [keys, scores] : parts) {
    for (int64_t i = 0; i < scores.size(); ++i) {
      const double score = scores.dtype() == DType::kFloat32 ? scores.values<float>()[i]
                                                             : scores.values<double>()[i];
      TY_RETURN_IF_ERROR(best.Add(i / scores.shape().back(), score,
                                  keys.data() + i * (keys.data_bytes() / scores.size())));
    }
  }
  return std::move(best).Finish(allocator);
}

}  // namespace tensoryard
