#include "resources/table/rows/key_format.h"

#include <algorithm>
#include <bit>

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
  constexpr uint32_t kFree = UINT32_MAX;
  const int64_t count = format.Count(batch);
  if (count >= kFree) return Invalid("a call takes fewer than %d keys, got %d", kFree, count);
  DistinctKeys distinct;
  TY_ASSIGN_OR_RETURN(distinct.memory,
                      allocator.Reserve(count * (sizeof(void*) + sizeof(uint32_t))));
  // A linear-probing table of indices into `distinct.keys` takes a third of a KeyMap's time.
  const size_t bucket_count = std::bit_ceil<size_t>(3 * count);
  TY_ASSIGN_OR_RETURN(const Reservation slot_memory,
                      allocator.Reserve(bucket_count * sizeof(uint32_t)));
  std::vector<uint32_t> buckets(bucket_count, kFree);
  const uint64_t seed = NewId();
  distinct.keys.reserve(count);
  distinct.places.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    const std::byte* key = format.At(batch, i);
    size_t at = format.Hash(key, seed) & (bucket_count - 1);
    while (buckets[at] != kFree && !format.Equal(distinct.keys[buckets[at]], key))
      at = (at + 1) & (bucket_count - 1);
    if (buckets[at] == kFree) {
      buckets[at] = distinct.keys.size();
      distinct.keys.push_back(key);
    }
    distinct.places.push_back(buckets[at]);
  }
  return distinct;
}

}  // namespace tensoryard
