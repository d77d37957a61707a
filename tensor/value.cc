#include "tensor/value.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

struct AttrPrinter {
  std::string operator()(const std::string& text) const { return Quote(text); }
  std::string operator()(int64_t number) const { return absl::StrCat(number); }
  std::string operator()(double number) const { return absl::StrCat(number); }
  std::string operator()(bool flag) const { return flag ? "true" : "false"; }
  std::string operator()(DType dtype) const { return std::string(DTypeName(dtype)); }
  std::string operator()(const PartialShape& shape) const {
    return shape.unknown_rank ? "unknown" : ShapeString(shape.dims);
  }
  template <typename T>
  std::string operator()(const std::vector<T>& list) const {
    constexpr size_t kMaxShown = 32;
    std::string text;
    for (const T& item : absl::MakeConstSpan(list).subspan(0, kMaxShown)) {
      absl::StrAppend(&text, text.empty() ? "" : ",", (*this)(item));
    }
    return absl::StrCat("[", text, list.size() > kMaxShown ? ",..." : "", "]");
  }
  std::string operator()(const Bytes& bytes) const { return FormatBytes(std::ssize(bytes.data)); }
};

}  // namespace

std::string Handle::ToString() const {
  return absl::StrCat(scope != 0 ? "private " : "",
                      kind.empty() ? "resource" : Printable(Truncate(kind, 40)), " ",
                      Quote(absl::StrCat(ContainerOrDefault(container), "/", name)));
}

absl::string_view ValueTypeName(ValueType type) {
  static constexpr std::array kNames = {"tensor", "resource", "tensor_list"};
  return kNames[static_cast<size_t>(type)];
}

bool PartialShape::Allows(Dims shape) const {
  const auto fits = [](int64_t mine, int64_t size) { return mine == -1 || mine == size; };
  return unknown_rank || std::ranges::equal(dims, shape, fits);
}

absl::string_view AttrTypeName(AttrType type) {
  static constexpr std::array kNames = {"string",   "int",        "float",      "bool",
                                        "dtype",    "shape",      "dtype_list", "string_list",
                                        "int_list", "shape_list", "bytes"};
  return kNames[static_cast<size_t>(type)];
}

absl::string_view DurabilityName(Durability durability) {
  static constexpr std::array kNames = {"memory", "journal", "sync"};
  return kNames.at(static_cast<size_t>(durability) - 1);
}

absl::StatusOr<Durability> DurabilityFromName(absl::string_view name) {
  for (const auto level : {Durability::kMemory, Durability::kJournal, Durability::kSync}) {
    if (absl::EqualsIgnoreCase(name, DurabilityName(level))) return level;
  }
  return Invalid("a durability is memory, journal or sync, got %s", Quote(name));
}

std::string AttrString(const AttrValue& value) { return std::visit(AttrPrinter{}, value); }

}  // namespace tensoryard
