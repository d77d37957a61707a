// The n-dimensional array that the daemon and the C++ client share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tensor/dtype.h"
#include "tensor/memory.h"
#include "tensor/shape.h"

namespace tensoryard {

// A dtype, a shape, and elements in row-major order.
//
// Copies are cheap and share the elements. Write to a tensor only before handing it on.
//
// The elements of a string tensor are absl::string_views into text that the tensor keeps alive,
// so code that only moves elements treats every dtype alike. After moving views into a tensor,
// call OwnText() while what they point to still exists.
class Tensor {
 public:
  // An empty vector, float32[0].
  Tensor() = default;

  // Allocate leaves numbers unset; Zeros gives zeros or empty strings. Both fail for an invalid
  // shape, and with RESOURCE_EXHAUSTED if the allocator refuses.
  static absl::StatusOr<Tensor> Allocate(DType dtype, Dims shape, const Allocator& allocator = {});
  static absl::StatusOr<Tensor> Zeros(DType dtype, Dims shape, const Allocator& allocator = {});

  // Like Allocate, for an op's output. Numbers may lie in the allocator's `reply_memory`, where the
  // client can change them, so nothing may depend on what is read back from the result.
  static absl::StatusOr<Tensor> AllocateOutput(DType dtype, Dims shape, const Allocator& allocator);

  // Copies of C++ values. For strings, T is absl::string_view.
  template <typename T>
  static Tensor Vector(absl::Span<const T> values) {
    Tensor tensor = Allocate(DTypeOf<T>::kValue, {static_cast<int64_t>(values.size())}).value();
    std::copy(values.begin(), values.end(), tensor.mutable_values<T>().begin());
    return std::move(tensor).OwnText().value();
  }
  template <typename T>
  static Tensor Scalar(T value) {
    return Vector<T>({value}).Reshape({}).value();
  }

  // Joins tensors along their first axis. `parts` must not be empty, and its tensors must agree in
  // dtype and in all other axes.
  static absl::StatusOr<Tensor> Concatenate(absl::Span<const Tensor> parts,
                                            const Allocator& allocator = {});

  // Returns a flat vector of the elements of all `parts`, without copying. Returns nullopt unless
  // the parts are numeric, have one dtype, and lie back to back in one buffer.
  static std::optional<Tensor> Rejoin(absl::Span<const Tensor> parts);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  size_t rank() const { return shape_.size(); }
  int64_t size() const { return size_; }
  // For example "float32[3,64]".
  std::string spec() const { return SpecString(dtype_, shape_); }

  // The elements. Throws std::invalid_argument unless T is the dtype's element type.
  template <typename T>
  absl::Span<const T> values() const {
    CheckElementType(DTypeOf<T>::kValue);
    return absl::MakeConstSpan(reinterpret_cast<const T*>(data_), size_);
  }
  template <typename T>
  absl::Span<T> mutable_values() {
    CheckElementType(DTypeOf<T>::kValue);
    return absl::MakeSpan(reinterpret_cast<T*>(data_), size_);
  }

  const std::byte* data() const { return data_; }
  std::byte* mutable_data() { return data_; }
  int64_t data_bytes() const { return size_ * ElementSize(dtype_); }
  // The total length of a string tensor's elements, which takes linear time. 0 for numeric dtypes.
  int64_t TextBytes() const;

  // data_bytes() plus the size of the text buffer that the tensor keeps alive. Constant time.
  int64_t HeldBytes() const;

  // Views that share the elements. Reshape fails unless the sizes agree.
  absl::StatusOr<Tensor> Reshape(Dims shape) const;
  Tensor Flatten() const;
  // A view of entries [begin, end) of the first axis. The range must be in bounds.
  Tensor Rows(int64_t begin, int64_t end) const;

  // How many leading entries of the first axis fit in `max_bytes`, text included. At least one, if
  // there is any.
  int64_t RowsWithin(int64_t max_bytes) const;

  // A copy that shares nothing.
  absl::StatusOr<Tensor> Clone(const Allocator& allocator = {}) const;

  // Copies the text that the elements point to into the tensor. Does nothing to numbers.
  absl::StatusOr<Tensor> OwnText(const Allocator& allocator = {}) &&;

  // Moves the tensor's reservation to the allocator's budget, even if that overdraws the budget. If
  // the memory is shared with another tensor and charged to a different budget, it is copied
  // instead, which the allocator may refuse.
  absl::Status ChargeTo(const Allocator& allocator);

  // Whether another tensor can see these elements.
  bool IsShared() const;

  // To and from the packed form of tensoryard.v1.Tensor, held in a uint8 vector. Numbers are
  // not copied.
  int64_t PackedBytes() const;
  absl::StatusOr<Tensor> Pack(const Allocator& allocator = {}) const;
  static absl::StatusOr<Tensor> Unpack(DType dtype, Dims shape, const Tensor& packed,
                                       const Allocator& allocator = {});

  // Equal dtypes, shapes and bits.
  bool operator==(const Tensor& other) const;

 private:
  struct Buffer;

  static absl::StatusOr<Tensor> Create(DType dtype, Dims shape, bool zeroed,
                                       const Allocator& allocator);
  void CheckElementType(DType asked) const;
  // The same memory under another dtype and shape.
  Tensor View(DType dtype, Dims shape) const;

  DType dtype_ = DType::kFloat32;
  Shape shape_ = {0};
  int64_t size_ = 0;
  std::byte* data_ = nullptr;
  std::shared_ptr<Buffer> buffer_;  // Holds data_, unless that is in a ReplyMemory.
  std::shared_ptr<Buffer> text_;    // Holds what string elements point to.
};

// A string scalar that holds a copy of `text`.
absl::StatusOr<Tensor> TextScalar(absl::string_view text, const Allocator& allocator);

// Whether `count` elements of `dtype` at `a` and `b` have the same bits, or the same text.
bool ElementsEqual(DType dtype, const std::byte* a, const std::byte* b, int64_t count);

}  // namespace tensoryard
