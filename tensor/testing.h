// Matchers and builders for tests.
#pragma once

#include <ostream>
#include <string>

#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tensor/tensor.h"

namespace tensoryard {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Passes if `result`, a Status or StatusOr, has `code` and `text` in its message.
template <typename Result>
testing::AssertionResult Fails(const Result& result, absl::StatusCode code,
                               const std::string& text) {
  const absl::Status status = StatusOf(result);
  if (status.code() == code && status.message().find(text) != absl::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got " << status;
}

#define EXPECT_FAILS(result, code, text) EXPECT_TRUE(Fails(result, absl::StatusCode::code, text))
#define EXPECT_OK(result) EXPECT_EQ(StatusOf(result), absl::OkStatus())
#define ASSERT_OK(result) ASSERT_EQ(StatusOf(result), absl::OkStatus())

template <typename T>
Tensor Shaped(Dims shape, absl::Span<const T> values) {
  return Tensor::Vector<T>(values).Reshape(shape).value();
}
inline Tensor Ints(absl::Span<const int64_t> values) { return Tensor::Vector(values); }
inline Tensor Floats(absl::Span<const float> values) { return Tensor::Vector(values); }
inline Tensor Strings(absl::Span<const absl::string_view> values) { return Tensor::Vector(values); }

inline void PrintTo(const Tensor& tensor, std::ostream* out) {
  const Tensor packed = tensor.Pack().value();
  *out << tensor.spec() << " packed as ";
  for (const int byte : packed.values<uint8_t>().subspan(0, 64)) *out << byte << ' ';
}

}  // namespace tensoryard
