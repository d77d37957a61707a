// Hashing, comparing, copying and deduplicating table keys, which are passed as pointers into
// tensors or columns.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "tensor/tensor.h"

namespace tensoryard {

// The length of the strings among the `count` elements at `elements`, plus `overhead` for each that
// is not empty. 0 for other dtypes.
inline int64_t TextBytes(DType dtype, const std::byte* elements, int64_t count,
                         int64_t overhead = 0) {
  int64_t bytes = 0;
  for (int64_t i = 0; dtype == DType::kString && i < count; ++i) {
    const absl::string_view text = reinterpret_cast<const absl::string_view*>(elements)[i];
    if (!text.empty()) bytes += text.size() + overhead;
  }
  return bytes;
}

// How a table's keys lie in a tensor: each is `width` elements.
class KeyFormat {
 public:
  KeyFormat(DType dtype, int64_t width)
      : dtype_(dtype), width_(width), bytes_(width * ElementSize(dtype)) {}

  int64_t Count(const Tensor& keys) const { return keys.size() / width_; }
  const std::byte* At(const Tensor& keys, int64_t i) const { return keys.data() + i * bytes_; }

  // The size of a key, including the text of strings.
  int64_t BytesOf(const std::byte* key) const { return bytes_ + TextBytes(dtype_, key, width_); }

  // Uses XXH3, so a key and a seed give the same hash in every process and version.
  uint64_t Hash(const std::byte* key, uint64_t seed) const;
  bool Equal(const std::byte* a, const std::byte* b) const {
    if (bytes_ == sizeof(int64_t)) return std::memcmp(a, b, sizeof(int64_t)) == 0;
    return ElementsEqual(dtype_, a, b, width_);
  }

 private:
  DType dtype_;
  int64_t width_;
  int64_t bytes_;
};

// Copies the keys or rows that `parts` point to into one tensor, shaped [n] + `part_shape`.
absl::StatusOr<Tensor> Collect(DType dtype, Dims part_shape,
                               absl::Span<const std::byte* const> parts,
                               const Allocator& allocator);

// Both the hash and the equality of a KeyMap.
struct KeyTraits {
  explicit KeyTraits(KeyFormat format);

  size_t operator()(const std::byte* key) const { return format.Hash(key, seed); }
  bool operator()(const std::byte* a, const std::byte* b) const { return format.Equal(a, b); }

  KeyFormat format;
  uint64_t seed;  // Random, because keys come from the network.
};

// A hash map keyed by pointers to table keys. It does not copy the keys, which must outlive it.
template <typename Mapped>
class KeyMap : public absl::flat_hash_map<const std::byte*, Mapped, KeyTraits, KeyTraits> {
 public:
  explicit KeyMap(const KeyTraits& traits) : KeyMap::flat_hash_map(0, traits, traits) {}
};

// The different keys of a batch, in the order in which they first come.
struct DistinctKeys {
  static absl::StatusOr<DistinctKeys> Of(const KeyFormat& format, const Tensor& batch,
                                         const Allocator& allocator);

  std::vector<const std::byte*> keys;  // Pointers into the batch.
  std::vector<uint32_t> places;        // For each key of the batch, which of `keys` it is.
  Reservation memory;
};

}  // namespace tensoryard
