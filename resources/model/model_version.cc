#include "resources/model/model_version.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/text.h"
#include "resources/encoded.h"

namespace tensoryard {

void ByteChunks::Append(const Tensor& chunk) {
  if (chunk.size() == 0) return;
  ends_.push_back(size() + chunk.size());
  chunks_.push_back(chunk);
}

TensorList ByteChunks::Read(int64_t start, int64_t max_bytes) const {
  constexpr size_t kMaxViews = 1024;
  TensorList views;
  const int64_t end = start + std::min(max_bytes, size() - start);
  for (size_t i = std::ranges::upper_bound(ends_, start) - ends_.begin();
       start < end && views.size() < kMaxViews; start = ends_[i++]) {
    const int64_t first = ends_[i] - chunks_[i].size();
    views.push_back(chunks_[i].Rows(start - first, std::min(end, ends_[i]) - first));
  }
  return views;
}

ModelLayout ModelLayout::Of(const Tensor& names, const TensorList& values) {
  std::vector<int64_t> numbers;
  for (const Tensor& value : values) {
    numbers.insert(numbers.end(), {static_cast<int64_t>(value.dtype()), std::ssize(value.shape())});
    numbers.insert(numbers.end(), value.shape().begin(), value.shape().end());
  }
  return {names, Tensor::Vector<int64_t>(numbers)};
}

absl::StatusOr<int64_t> ModelLayout::Check() const {
  if (names.dtype() != DType::kString || names.rank() != 1 || names.size() > kMaxTensors)
    return Invalid("names must be a vector of at most %d strings, got %s", kMaxTensors,
                   names.spec());
  if (numbers.dtype() != DType::kInt64 || numbers.rank() != 1)
    return Invalid("layout must be an int64 vector, got %s", numbers.spec());
  absl::flat_hash_set<absl::string_view> seen;
  NumberReader reader(numbers.values<int64_t>());
  int64_t bytes = 0;
  for (const absl::string_view name : names.values<absl::string_view>()) {
    if (!IsUtf8(name) || !seen.insert(name).second)
      return Invalid("the tensors' names must be UTF-8 and differ, got %s", Quote(name));
    if (!reader.HasMore()) return Invalid("there is no tensor for the name %s", Quote(name));
    const absl::StatusOr<DType> dtype = DTypeFromNumber(static_cast<int>(reader.Next(0, 255)));
    Shape shape(reader.Next(0, kMaxRank));
    for (int64_t& size : shape) size = reader.Next(0, INT64_MAX);
    absl::Status status = reader.status();
    status.Update(dtype.status());
    status.Update(CheckShape(shape));
    if (status.ok() && *dtype == DType::kString)
      status = Invalid("it must hold numbers, got strings");
    if (status.ok() &&
        __builtin_add_overflow(bytes, NumElements(shape) * ElementSize(*dtype), &bytes))
      status = Invalid("it is too large");
    TY_RETURN_IF_ERROR(Annotate(status, "tensor " + Quote(name)));
  }
  if (reader.HasMore()) return Invalid("there are more tensors than the %d names", names.size());
  return bytes;
}

}  // namespace tensoryard
