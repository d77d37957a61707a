#include "wire/hash_slots.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "tensor/dispatch.h"
#include "tensor/finite.h"
#include "tensor/status.h"
#include "zlib.h"

namespace tensoryard {
namespace {

static_assert(sizeof(HashSlotSet) * 8 == kHashSlotCount);

constexpr absl::string_view kBesideMark = " in slot ";

uint64_t Crc(absl::string_view text) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size());
}

template <typename T>
T Load(const std::byte* elements, int64_t i) {
  return reinterpret_cast<const T*>(elements)[i];
}

std::optional<int> HashSlotBeside(const Handle& handle) {
  const size_t mark = handle.scope == 0 ? handle.name.npos : handle.name.rfind(kBesideMark.data());
  uint32_t hash_slot = 0;
  if (mark == handle.name.npos ||
      !absl::SimpleAtoi(handle.name.substr(mark + kBesideMark.size()), &hash_slot) ||
      hash_slot >= kHashSlotCount)
    return std::nullopt;
  return hash_slot;
}

absl::Status Disagreement(const Tensor& first, const Tensor& other) {
  return Error(absl::StatusCode::kAborted, "its shards gave %s and %s, which do not agree",
               first.spec(), other.spec());
}

template <typename T>
Tensor Sum(absl::Span<const Tensor> parts, Tensor total) {
  T* const out = reinterpret_cast<T*>(total.mutable_data());
  for (int64_t i = 0; i < total.size(); ++i) {
    float sum = 0;
    for (const Tensor& part : parts) sum += Load<float>(part.data(), i);
    out[i] = static_cast<T>(sum);
  }
  return total;
}

}  // namespace

std::string HashSlotsToBytes(const HashSlotSet& hash_slots) {
  return {reinterpret_cast<const char*>(&hash_slots), sizeof(hash_slots)};
}

absl::StatusOr<HashSlotSet> HashSlotsFromBytes(absl::string_view bytes) {
  HashSlotSet hash_slots;
  if (bytes.size() != sizeof(hash_slots))
    return Invalid("a set of slots must be %d bytes, got %d", sizeof(hash_slots), bytes.size());
  std::memcpy(static_cast<void*>(&hash_slots), bytes.data(), sizeof(hash_slots));
  return hash_slots;
}

int HashSlotOfKey(DType dtype, const std::byte* key, int64_t width) {
  uint64_t hash = 0;
  for (int64_t i = 0; i < width; ++i) {
    hash = MixBits(hash ^ (dtype == DType::kInt64   ? Load<uint64_t>(key, i)
                           : dtype == DType::kInt32 ? static_cast<uint64_t>(Load<int32_t>(key, i))
                                                    : Crc(Load<absl::string_view>(key, i))));
  }
  return HashSlotOfHash(hash);
}

int HashSlotOfName(const Handle& handle) {
  if (const std::optional<int> hash_slot = HashSlotBeside(handle)) return *hash_slot;
  const absl::string_view container = ContainerOrDefault(handle.container);
  const absl::string_view stem = absl::string_view(handle.name).substr(0, handle.name.find('/'));
  return HashSlotOfHash(MixBits(MixBits(Crc(container)) ^ Crc(stem)));
}

std::string SuffixBeside(const Handle& shared) {
  if (shared.scope != 0 && !IsBeside(shared)) return "";
  return absl::StrCat(kBesideMark, HashSlotOfName(shared));
}

bool IsBeside(const Handle& handle) { return HashSlotBeside(handle).has_value(); }

std::optional<KeySplit> KeySplit::Of(const Tensor& keys, size_t key_rank) {
  const DType dtype = keys.dtype();
  if ((dtype != DType::kInt64 && dtype != DType::kInt32 && dtype != DType::kString) ||
      keys.rank() < key_rank) {
    return std::nullopt;
  }
  const Dims shape = keys.shape();
  const int64_t width = NumElements(shape.last(key_rank));
  if (width == 0) return std::nullopt;
  KeySplit split;
  split.batch_ = ToShape(shape.first(shape.size() - key_rank));
  split.hash_slots_.resize(keys.size() / width);
  const bool is_plain = dtype == DType::kInt64 && width == 1;
  const int64_t key_bytes = width * ElementSize(dtype);
  for (size_t i = 0; i < split.hash_slots_.size(); ++i) {
    split.hash_slots_[i] = is_plain ? HashSlotOfHash(MixBits(Load<uint64_t>(keys.data(), i)))
                                    : HashSlotOfKey(dtype, keys.data() + i * key_bytes, width);
    split.used_[split.hash_slots_[i]] = true;
  }
  return split;
}

std::vector<int64_t> KeySplit::PlacesIn(const HashSlotSet& hash_slots) const {
  // The loop avoids a branch, which would be mispredicted for every other key.
  std::vector<int64_t> places(hash_slots_.size() + 1);
  size_t count = 0;
  for (size_t i = 0; i < hash_slots_.size(); ++i) {
    places[count] = i;
    count += hash_slots[hash_slots_[i]];
  }
  places.resize(count);
  return places;
}

bool KeySplit::IsDivided(const Tensor& input, Split rule, Dims row_shape) {
  const bool is_one_row = input.rank() == 0 || Dims(input.shape()) == row_shape;
  return rule != Split::kWhole && !(rule == Split::kRowsOrOne && is_one_row);
}

bool KeySplit::Fits(const Tensor& input, Split rule, Dims row_shape) const {
  if (!IsDivided(input, rule, row_shape)) return true;
  if (rule == Split::kKeys || rule == Split::kEntries) return HasEntryForEachKey(input);
  return input.shape() == Concat(batch_, row_shape) &&
         !(rule == Split::kFiniteRows && HasNanOrInfinity(input));
}

bool KeySplit::HasEntryForEachKey(const Tensor& tensor) const {
  return Dims(tensor.shape()).subspan(0, batch_.size()) == Dims(batch_);
}

absl::StatusOr<Tensor> KeySplit::Take(const Tensor& tensor, absl::Span<const int64_t> places,
                                      const Allocator& allocator) const {
  const Dims entry = Dims(tensor.shape()).subspan(batch_.size());
  const Shape shape = Concat({std::ssize(places)}, entry);
  if (places.size() == hash_slots_.size()) return tensor.Reshape(shape);
  TY_ASSIGN_OR_RETURN(Tensor taken, Tensor::Allocate(tensor.dtype(), shape, allocator));
  const int64_t bytes = NumElements(entry) * ElementSize(tensor.dtype());
  std::byte* next = taken.mutable_data();
  for (const int64_t place : places) next = std::copy_n(tensor.data() + place * bytes, bytes, next);
  return std::move(taken).OwnText(allocator);
}

absl::StatusOr<Tensor> KeySplit::Join(absl::Span<const Part> parts,
                                      const Allocator& allocator) const {
  const Tensor& first = parts.front().entries;
  const Dims entry = Dims(first.shape()).subspan(std::min<size_t>(first.rank(), 1));
  for (const Part& part : parts) {
    if (part.entries.dtype() != first.dtype() ||
        part.entries.shape() != Concat({std::ssize(part.places)}, entry)) {
      return Disagreement(first, part.entries);
    }
  }
  if (parts.size() == 1) return first.Reshape(Concat(batch_, entry));
  TY_ASSIGN_OR_RETURN(Tensor whole,
                      Tensor::Allocate(first.dtype(), Concat(batch_, entry), allocator));
  const int64_t bytes = NumElements(entry) * ElementSize(first.dtype());
  for (const auto& [places, entries] : parts) {
    for (size_t i = 0; i < places.size(); ++i)
      std::copy_n(entries.data() + i * bytes, bytes, whole.mutable_data() + places[i] * bytes);
  }
  return std::move(whole).OwnText(allocator);
}

absl::StatusOr<Tensor> SumParts(absl::Span<const Tensor> parts, DType dtype,
                                const Allocator& allocator) {
  const Tensor& first = parts.front();
  if (parts.size() == 1 && first.dtype() == dtype) return first;
  for (const Tensor& part : parts) {
    if (part.dtype() != DType::kFloat32 || part.shape() != first.shape())
      return Disagreement(first, part);
  }
  TY_ASSIGN_OR_RETURN(Tensor total, Tensor::Allocate(dtype, first.shape(), allocator));
  switch (dtype) {
    case DType::kFloat32:
      return Sum<float>(parts, std::move(total));
    case DType::kFloat16:
      return Sum<Float16>(parts, std::move(total));
    case DType::kBfloat16:
      return Sum<Bfloat16>(parts, std::move(total));
    default:
      return Invalid("rows of %s cannot be pooled", DTypeName(dtype));
  }
}

}  // namespace tensoryard
