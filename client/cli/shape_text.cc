#include "client/cli/shape_text.h"

#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

std::vector<absl::string_view> SplitList(absl::string_view text, absl::string_view separators) {
  text = absl::StripSuffix(absl::StripPrefix(absl::StripAsciiWhitespace(text), "["), "]");
  return absl::StrSplit(text, absl::ByAnyChar(separators), absl::SkipWhitespace());
}

}  // namespace

absl::StatusOr<Shape> ParseShape(absl::string_view text) {
  Shape shape;
  for (const absl::string_view size : SplitList(text, ",x")) {
    if (!absl::SimpleAtoi(size, &shape.emplace_back())) {
      return Invalid("expected a shape such as 64 or 4,8, got %s", Quote(text));
    }
  }
  return shape;
}

absl::StatusOr<client::Slice> ParseSlice(absl::string_view text) {
  const absl::Status malformed = Invalid("expected an index such as 1:3,::2, got %s", Quote(text));
  client::Slice slice;
  for (absl::string_view entry : SplitList(text, ",")) {
    entry = absl::StripAsciiWhitespace(entry);
    if (entry == "...") {
      slice.emplace_back(client::Ellipsis{});
      continue;
    }
    if (entry == "None") {
      slice.emplace_back(client::NewAxis{});
      continue;
    }
    const std::vector<absl::string_view> parts = absl::StrSplit(entry, ':');
    std::array<std::optional<int64_t>, 3> numbers;
    if (parts.size() > numbers.size()) return malformed;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (absl::StripAsciiWhitespace(parts[i]).empty()) continue;
      if (!absl::SimpleAtoi(parts[i], &numbers[i].emplace())) return malformed;
    }
    if (parts.size() == 1) {
      slice.emplace_back(*numbers[0]);
    } else {
      slice.emplace_back(client::Range{numbers[0], numbers[1], numbers[2].value_or(1)});
    }
  }
  return slice;
}

}  // namespace tensoryard::cli
