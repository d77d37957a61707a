#include "files/conversion.h"

#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "base/text.h"
#include "files/number_text.h"
#include "tensor/arithmetic.h"
#include "tensor/dispatch.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

template <typename From, typename To>
bool ConvertElement(From from, To& to, bool rounds_integers) {
  if constexpr (FloatElement<To>) {
    to = static_cast<To>(static_cast<double>(from));
    const auto back = static_cast<double>(to);
    if (std::isinf(back)) return std::isinf(static_cast<double>(from));
    return std::is_floating_point_v<From> || rounds_integers ||
           static_cast<__int128>(back) == static_cast<__int128>(from);
  } else {
    // From 2^53 on, a float may be an integer that has been rounded already.
    if constexpr (std::is_floating_point_v<From>) {
      if (!(std::abs(from) < 0x1p53) || from != std::trunc(from)) return false;
    }
    const auto whole = static_cast<__int128>(from);
    to = static_cast<To>(whole);
    return static_cast<__int128>(to) == whole;
  }
}

// Returns the index of the first element that does not convert, or the size.
template <typename From>
int64_t ConvertNumbers(const Tensor& from, Tensor& to, bool rounds_integers) {
  return Dispatch(to.dtype(), [&]<typename To>() {
    int64_t i = 0;
    if constexpr (FloatElement<To> || std::is_integral_v<To>) {
      const From* const in = from.values<From>().data();
      To* const out = to.mutable_values<To>().data();
      while (i < from.size() && ConvertElement(in[i], out[i], rounds_integers)) ++i;
    }
    return i;
  });
}

absl::StatusOr<Tensor> Spell(const Tensor& integers, const Allocator& allocator) {
  constexpr int64_t kMaxDigits = 20;
  TY_ASSIGN_OR_RETURN(const Reservation room, allocator.Reserve(integers.size() * kMaxDigits));
  TY_ASSIGN_OR_RETURN(Tensor texts, Tensor::Allocate(DType::kString, integers.shape(), allocator));
  std::string digits;
  digits.reserve(integers.size() * kMaxDigits);
  for (int64_t i = 0; i < integers.size(); ++i) {
    const size_t start = digits.size();
    AppendElement(integers, i, digits);
    texts.mutable_values<absl::string_view>()[i] = absl::string_view(digits).substr(start);
  }
  return std::move(texts).OwnText(allocator);
}

}  // namespace

absl::StatusOr<Tensor> ConvertExactly(const Tensor& tensor, DType dtype, bool rounds_integers,
                                      const std::function<std::string(int64_t)>& place,
                                      const Allocator& allocator) {
  const DType given = tensor.dtype();
  if (given == dtype) return tensor;
  if (IsComplex(given) || IsComplex(dtype))
    return Invalid("%s does not convert to %s", DTypeName(given), DTypeName(dtype));
  if (dtype == DType::kString) {
    if (!IsFloating(given)) return Spell(tensor, allocator);
    TY_ASSIGN_OR_RETURN(const Tensor whole,
                        ConvertExactly(tensor, DType::kInt64, false, place, allocator));
    return Spell(whole, allocator);
  }
  TY_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(dtype, tensor.shape(), allocator));
  int64_t done = 0;
  if (given == DType::kString) {
    const auto texts = tensor.values<absl::string_view>();
    while (done < tensor.size() &&
           ParseElement(texts[done], dtype, result.mutable_data() + done * ElementSize(dtype)))
      ++done;
  } else if (given == DType::kUint64) {
    done = ConvertNumbers<uint64_t>(tensor, result, rounds_integers);
  } else {
    const DType widest = IsFloating(given) ? DType::kFloat64 : DType::kInt64;
    TY_ASSIGN_OR_RETURN(const Tensor wide, Cast(tensor, widest, allocator));
    done = IsFloating(given) ? ConvertNumbers<double>(wide, result, rounds_integers)
                             : ConvertNumbers<int64_t>(wide, result, rounds_integers);
  }
  if (done == tensor.size()) return result;
  std::string value;
  AppendElement(tensor, done, value);
  return Invalid("%s: %s cannot hold %s", place(done), DTypeName(dtype),
                 given == DType::kString ? Quote(value) : value);
}

absl::StatusOr<DType> CommonDType(DType first, DType second) {
  if (first == second) return first;
  if (first == DType::kString || second == DType::kString)
    return Invalid("it has both %s and %s", DTypeName(first), DTypeName(second));
  if (IsFloating(first) || IsFloating(second)) return DType::kFloat64;
  return first == DType::kUint64 || second == DType::kUint64 ? DType::kUint64 : DType::kInt64;
}

}  // namespace tensoryard
