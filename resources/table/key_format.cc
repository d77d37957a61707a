#include "resources/table/key_format.h"

#include <algorithm>

#include "resources/resource.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace tensoryard {

uint64_t KeyFormat::Hash(const std::byte* key, uint64_t seed) const {
  if (bytes_ == sizeof(int64_t)) return XXH3_64bits_withSeed(key, sizeof(int64_t), seed);
  if (dtype_ != DType::kString) return XXH3_64bits_withSeed(key, bytes_, seed);
  for (const auto text : absl::MakeSpan(reinterpret_cast<const absl::string_view*>(key), width_)) {
    seed = XXH3_64bits_withSeed(text.data(), text.size(), seed);
  }
  return seed;
}

absl::StatusOr<Tensor> Collect(DType dtype, Dims part_shape,
                               absl::Span<const std::byte* const> parts,
                               const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(Tensor copies,
                      Tensor::Allocate(dtype, Concat({std::ssize(parts)}, part_shape), allocator));
  const int64_t bytes = NumElements(part_shape) * ElementSize(dtype);
  std::byte* next = copies.mutable_data();
  for (const std::byte* part : parts) next = std::copy_n(part, bytes, next);
  return std::move(copies).OwnText(allocator);
}

KeyTraits::KeyTraits(KeyFormat format) : format(format), seed(NewId()) {}

absl::StatusOr<DistinctKeys> DistinctKeys::Of(const KeyFormat& format, const Tensor& batch,
                                              const Allocator& allocator) {
  constexpr int64_t kMapBytesPerKey = 40;
  const int64_t count = format.Count(batch);
  if (count > UINT32_MAX) return Invalid("a call takes at most %d keys, got %d", UINT32_MAX, count);
  DistinctKeys distinct;
  TY_ASSIGN_OR_RETURN(distinct.memory,
                      allocator.Reserve(count * (sizeof(void*) + sizeof(uint32_t))));
  TY_ASSIGN_OR_RETURN(const Reservation map_memory, allocator.Reserve(count * kMapBytesPerKey));
  KeyMap<uint32_t> places((KeyTraits(format)));
  places.reserve(count);
  distinct.keys.reserve(count);
  distinct.places.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    const auto [entry, is_new] = places.try_emplace(format.At(batch, i), distinct.keys.size());
    if (is_new) distinct.keys.push_back(entry->first);
    distinct.places.push_back(entry->second);
  }
  return distinct;
}

}  // namespace tensoryard
