#include "files/number_text.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "tensor/dispatch.h"

namespace tensoryard {
namespace {

template <typename T>
using Wide = std::conditional_t<HalfElement<T>, float, T>;

template <typename T, typename... Base>
std::errc FromChars(absl::string_view text, T& value, Base... base) {
  if (text.size() > 1 && text[0] == '+' && text[1] != '-') text.remove_prefix(1);
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, base...);
  return end == text.end() ? error : std::errc::invalid_argument;
}

template <FloatElement T>
bool Parse(absl::string_view text, T& value) {
  if (absl::string_view digits = text;
      absl::ConsumePrefix(&digits, "nan(0x") && absl::ConsumeSuffix(&digits, ")")) {
    uint64_t bits = 0;
    if (FromChars(digits, bits, 16) != std::errc()) return false;
    std::memcpy(static_cast<void*>(&value), &bits, sizeof(T));
    return std::isnan(static_cast<Wide<T>>(value));
  }
  Wide<T> wide = 0;
  const std::errc error = FromChars(text, wide);
  if (error == std::errc::result_out_of_range) {  // Underflow rounds to zero; overflow fails.
    double exact = 0;
    if (!absl::SimpleAtod(text, &exact) || std::abs(exact) > 1) return false;
    wide = static_cast<Wide<T>>(exact);
  } else if (error != std::errc()) {
    return false;
  }
  value = static_cast<T>(wide);
  return std::isinf(static_cast<Wide<T>>(value)) == std::isinf(wide);
}

template <IntegerElement T>
bool Parse(absl::string_view text, T& value) {
  // Spreadsheets and pandas write whole numbers as "3.0".
  if (const size_t point = text.find('.');
      point != text.npos && text.find_first_not_of('0', point + 1) == text.npos) {
    text = text.substr(0, point);
  }
  if (FromChars(text, value) == std::errc()) return true;
  // np.savetxt writes "3.000000000000000000e+00", which is exact below 2^53.
  double real = 0;
  if (FromChars(text, real) != std::errc() || !(std::abs(real) < 0x1p53) ||
      real != std::trunc(real)) {
    return false;
  }
  value = static_cast<T>(static_cast<int64_t>(real));
  return std::in_range<T>(static_cast<int64_t>(real));
}

bool Parse(absl::string_view text, bool& value) {
  value = text == "1" || absl::EqualsIgnoreCase(text, "true");
  return value || text == "0" || absl::EqualsIgnoreCase(text, "false");
}

template <FloatElement T>
void Append(T value, std::string& out) {
  const auto bits_of = [](T number) {
    uint64_t bits = 0;
    std::memcpy(&bits, &number, sizeof(T));
    return bits;
  };
  const auto wide = static_cast<Wide<T>>(value);
  const auto usual_nan = static_cast<T>(std::numeric_limits<Wide<T>>::quiet_NaN());
  if (std::isnan(wide) && bits_of(value) != bits_of(usual_nan)) {
    return absl::StrAppend(&out, "nan(0x", absl::Hex(bits_of(value)), ")");
  }
  char text[32];
  out.append(text, std::to_chars(text, std::end(text), wide).ptr);
}

}  // namespace

bool LooksLikeNumber(absl::string_view text) {
  if (absl::EndsWith(text, ",")) return false;
  std::string with_point(text);
  std::replace(with_point.begin(), with_point.end(), ',', '.');
  double number = 0;
  bool flag = false;
  return FromChars(with_point, number) != std::errc::invalid_argument || Parse(text, flag);
}

bool ParseElement(absl::string_view text, DType dtype, std::byte* element) {
  return Dispatch(dtype, [&]<typename T>() {
    if constexpr (std::is_integral_v<T> || FloatElement<T>) {
      return Parse(text, *reinterpret_cast<T*>(element));
    } else {
      return false;
    }
  });
}

bool IsRoundedInteger(absl::string_view text, DType dtype, const std::byte* element) {
  return Dispatch(dtype, [&]<typename T>() {
    if constexpr (FloatElement<T>) {
      const auto stored =
          static_cast<double>(static_cast<Wide<T>>(*reinterpret_cast<const T*>(element)));
      if (int64_t exact = 0; Parse(text, exact)) return static_cast<__int128>(stored) != exact;
      if (uint64_t exact = 0; Parse(text, exact)) return static_cast<__int128>(stored) != exact;
    }
    return false;
  });
}

void AppendElement(const Tensor& tensor, int64_t index, std::string& out) {
  Dispatch(tensor.dtype(), [&]<typename T>() {
    const T value = tensor.values<T>()[index];
    if constexpr (FloatElement<T>) {
      Append(value, out);
    } else if constexpr (std::is_integral_v<T>) {
      absl::StrAppend(&out, +value);
    } else if constexpr (!ComplexElement<T>) {
      absl::StrAppend(&out, value);
    }
  });
}

}  // namespace tensoryard
