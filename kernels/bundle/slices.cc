#include "kernels/bundle/slices.h"

#include <bit>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace tensoryard::bundle {
namespace {

// Appends a number in TensorFlow's order-preserving code: N bytes, big-endian, of which the first N
// bits are flipped to show N.
void AppendOrdered(int64_t number, std::string& key) {
  const auto magnitude = static_cast<uint64_t>(number < 0 ? ~number : number);
  const int bytes = static_cast<int>(std::bit_width(magnitude)) / 7 + 1;
  const __int128 code = __int128{number} ^ (((__int128{1} << bytes) - 1) << (7 * bytes));
  for (int i = bytes - 1; i >= 0; --i) key += static_cast<char>(code >> (8 * i));
}

}  // namespace

absl::StatusOr<Box> Box::Of(const Slice& slice, Dims shape) {
  if (slice.extents_size() != std::ssize(shape))
    return Invalid("a slice of %s has %d axes", ShapeString(shape), slice.extents_size());
  Box box = Whole(shape);
  for (int axis = 0; axis < slice.extents_size(); ++axis) {
    const Slice::Extent& extent = slice.extents(axis);
    box.start[axis] = extent.start();
    if (extent.has_length()) box.shape[axis] = extent.length();
    if (box.start[axis] < 0 || box.shape[axis] < 0 ||
        box.shape[axis] > shape[axis] - box.start[axis]) {
      return Invalid("a slice reaches outside axis %d of %s", axis, ShapeString(shape));
    }
  }
  return box;
}

std::optional<Box> Box::Overlap(const Box& other) const {
  Box both = *this;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    both.start[axis] = std::max(start[axis], other.start[axis]);
    both.shape[axis] = std::min(start[axis] + shape[axis], other.start[axis] + other.shape[axis]) -
                       both.start[axis];
    if (both.shape[axis] <= 0) return std::nullopt;
  }
  return both;
}

absl::StatusOr<ShapeAndSlice> ShapeAndSlice::Parse(absl::string_view text) {
  const absl::Status malformed =
      Invalid("expected a shape and a slice, such as \"10 4 5,2:-\", got %s", Quote(text));
  const size_t last_space = text.rfind(' ');
  if (last_space == text.npos || text.size() > 64 * kMaxRank) return malformed;
  ShapeAndSlice parsed;
  for (const absl::string_view size : absl::StrSplit(text.substr(0, last_space), ' ')) {
    if (!absl::SimpleAtoi(size, &parsed.shape.emplace_back())) return malformed;
  }
  TY_RETURN_IF_ERROR(CheckShape(parsed.shape));
  for (const absl::string_view range : absl::StrSplit(text.substr(last_space + 1), ':')) {
    Slice::Extent& extent = *parsed.slice.add_extents();
    if (range == "-") continue;
    const std::pair<absl::string_view, absl::string_view> numbers =
        absl::StrSplit(range, absl::MaxSplits(',', 1));
    int64_t start = 0;
    int64_t length = 0;
    if (!absl::SimpleAtoi(numbers.first, &start) || !absl::SimpleAtoi(numbers.second, &length))
      return malformed;
    extent.set_start(start);
    extent.set_length(length);
  }
  TY_ASSIGN_OR_RETURN(parsed.box, Box::Of(parsed.slice, parsed.shape));
  return parsed;
}

std::string SliceKey(absl::string_view name, const Slice& slice) {
  std::string key(1, '\0');
  // The bytes 0 and 255 are escaped by their complement, and 0 1 ends the name.
  for (const char byte : name) {
    key += byte;
    if (byte == '\0' || byte == '\xff') key += static_cast<char>(~byte);
  }
  key += {'\0', '\1'};
  // The rank follows the number of its bytes.
  key += slice.extents().empty() ? std::string(1, '\0')
                                 : std::string{'\1', static_cast<char>(slice.extents_size())};
  for (const Slice::Extent& extent : slice.extents()) {
    AppendOrdered(extent.start(), key);
    AppendOrdered(extent.has_length() ? extent.length() : -1, key);
  }
  return key;
}

}  // namespace tensoryard::bundle
