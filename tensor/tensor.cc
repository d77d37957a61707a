#include "tensor/tensor.h"

#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

using Length = uint32_t;  // The length of one string in the packed form.

}  // namespace

struct Tensor::Buffer {
  ~Buffer() { std::free(memory); }

  void* memory = nullptr;
  int64_t bytes = 0;
  Reservation reservation;
};

absl::StatusOr<Tensor> Tensor::Create(DType dtype, Dims shape, bool zeroed,
                                      const Allocator& allocator) {
  TY_RETURN_IF_ERROR(CheckShape(shape));
  Tensor tensor = Tensor().View(dtype, shape);
  const int64_t bytes = tensor.data_bytes();
  const int64_t packed_bytes = dtype == DType::kString ? tensor.size_ * sizeof(Length) : bytes;
  if (packed_bytes > allocator.max_reply_bytes) {
    return MessageTooLarge("reply", packed_bytes, allocator.max_reply_bytes);
  }
  tensor.buffer_ = std::make_shared<Buffer>();
  TY_ASSIGN_OR_RETURN(tensor.buffer_->reservation, allocator.Reserve(bytes));
  tensor.buffer_->bytes = bytes;
  const size_t at_least_one = std::max<int64_t>(bytes, 1);
  tensor.buffer_->memory = zeroed ? std::calloc(at_least_one, 1) : std::malloc(at_least_one);
  if (tensor.buffer_->memory == nullptr) {
    return Error(absl::StatusCode::kResourceExhausted, "the system has no room for %s (%s)",
                 tensor.spec(), FormatBytes(bytes));
  }
  tensor.data_ = static_cast<std::byte*>(tensor.buffer_->memory);
  return tensor;
}

absl::StatusOr<Tensor> Tensor::Allocate(DType dtype, Dims shape, const Allocator& allocator) {
  return Create(dtype, shape, /*zeroed=*/dtype == DType::kString, allocator);
}

absl::StatusOr<Tensor> Tensor::AllocateOutput(DType dtype, Dims shape, const Allocator& allocator) {
  if (allocator.reply_memory != nullptr && dtype != DType::kString && CheckShape(shape).ok()) {
    Tensor tensor = Tensor().View(dtype, shape);
    if (tensor.data_bytes() <= allocator.max_reply_bytes)
      tensor.data_ = allocator.reply_memory->TryAllocate(tensor.data_bytes());
    if (tensor.data_ != nullptr) return tensor;
  }
  return Allocate(dtype, shape, allocator);
}

absl::StatusOr<Tensor> Tensor::Zeros(DType dtype, Dims shape, const Allocator& allocator) {
  return Create(dtype, shape, /*zeroed=*/true, allocator);
}

absl::StatusOr<Tensor> Tensor::Concatenate(absl::Span<const Tensor> parts,
                                           const Allocator& allocator) {
  Shape shape = parts.front().shape_;
  shape[0] = 0;
  for (const Tensor& part : parts) shape[0] += part.shape_[0];
  TY_ASSIGN_OR_RETURN(Tensor whole, Allocate(parts.front().dtype_, shape, allocator));
  std::byte* next = whole.data_;
  for (const Tensor& part : parts) next = std::copy_n(part.data_, part.data_bytes(), next);
  return std::move(whole).OwnText(allocator);
}

std::optional<Tensor> Tensor::Rejoin(absl::Span<const Tensor> parts) {
  const Tensor& first = parts.front();
  if (first.dtype_ == DType::kString) return std::nullopt;
  int64_t size = 0;
  for (const Tensor& part : parts) {
    if (part.buffer_ != first.buffer_ || part.dtype_ != first.dtype_ ||
        part.data_ != first.data_ + size * ElementSize(first.dtype_)) {
      return std::nullopt;
    }
    size += part.size_;
  }
  return first.View(first.dtype_, {size});
}

void Tensor::CheckElementType(DType asked) const {
  if (asked == dtype_) return;
  throw std::invalid_argument(absl::StrCat("cannot read ", spec(), " as ", DTypeName(asked)));
}

Tensor Tensor::View(DType dtype, Dims shape) const {
  Tensor view = *this;
  view.dtype_ = dtype;
  view.shape_.assign(shape.begin(), shape.end());
  view.size_ = NumElements(shape);
  return view;
}

int64_t Tensor::TextBytes() const {
  if (dtype_ != DType::kString) return 0;
  int64_t total = 0;
  for (const absl::string_view text : values<absl::string_view>()) total += text.size();
  return total;
}

int64_t Tensor::HeldBytes() const { return data_bytes() + (text_ != nullptr ? text_->bytes : 0); }

absl::StatusOr<Tensor> Tensor::Reshape(Dims shape) const {
  TY_RETURN_IF_ERROR(CheckShape(shape));
  if (NumElements(shape) != size_) {
    return Invalid("cannot reshape %s to %s", spec(), ShapeString(shape));
  }
  return View(dtype_, shape);
}

Tensor Tensor::Flatten() const { return View(dtype_, {size_}); }

Tensor Tensor::Rows(int64_t begin, int64_t end) const {
  const Dims row_shape = Dims(shape_).subspan(1);
  Tensor rows = View(dtype_, Concat({end - begin}, row_shape));
  rows.data_ += begin * NumElements(row_shape) * ElementSize(dtype_);
  return rows;
}

int64_t Tensor::RowsWithin(int64_t max_bytes) const {
  if (size_ == 0) return shape_[0];
  const int64_t width = size_ / shape_[0];
  int64_t elements = std::clamp<int64_t>(max_bytes / ElementSize(dtype_), 0, size_);
  if (dtype_ == DType::kString) {
    const absl::Span<const absl::string_view> texts = values<absl::string_view>();
    for (int64_t i = 0; i < elements; ++i) {
      max_bytes -= sizeof(absl::string_view) + texts[i].size();
      if (max_bytes < 0) elements = i;
    }
  }
  return std::max<int64_t>(elements / width, 1);
}

absl::StatusOr<Tensor> Tensor::Clone(const Allocator& allocator) const {
  TY_ASSIGN_OR_RETURN(Tensor copy, Allocate(dtype_, shape_, allocator));
  std::copy_n(data_, data_bytes(), copy.data_);
  return std::move(copy).OwnText(allocator);
}

absl::StatusOr<Tensor> Tensor::OwnText(const Allocator& allocator) && {
  if (dtype_ != DType::kString) return std::move(*this);
  TY_ASSIGN_OR_RETURN(const Tensor text, Allocate(DType::kUint8, {TextBytes()}, allocator));
  auto* next = reinterpret_cast<char*>(text.data_);
  for (absl::string_view& element : mutable_values<absl::string_view>()) {
    std::copy(element.begin(), element.end(), next);
    element = {next, element.size()};
    next += element.size();
  }
  text_ = text.buffer_;
  return std::move(*this);
}

absl::Status Tensor::ChargeTo(const Allocator& allocator) {
  for (const std::shared_ptr<Buffer>* part : {&buffer_, &text_}) {
    if (*part == nullptr || (*part)->reservation.budget() == allocator.budget) continue;
    if (part->use_count() > 1) {
      TY_ASSIGN_OR_RETURN(*this, Clone(allocator));
      break;
    }
    (*part)->reservation = Reservation(allocator.budget);
    (*part)->reservation.Resize((*part)->bytes);
  }
  return absl::OkStatus();
}

bool Tensor::IsShared() const {
  // use_count() alone gives no memory ordering. Dropping a copy of the pointer is an acquire, which
  // orders the caller's writes after the reads of the thread that last released the buffer.
  std::shared_ptr<Buffer> probe = buffer_;
  const bool shared = probe.use_count() > 2;
  probe.reset();
  return shared;
}

int64_t Tensor::PackedBytes() const {
  return dtype_ == DType::kString ? size_ * sizeof(Length) + TextBytes() : data_bytes();
}

absl::StatusOr<Tensor> Tensor::Pack(const Allocator& allocator) const {
  if (dtype_ != DType::kString) return View(DType::kUint8, {data_bytes()});
  TY_ASSIGN_OR_RETURN(Tensor packed, Allocate(DType::kUint8, {PackedBytes()}, allocator));
  auto* length = reinterpret_cast<Length*>(packed.data_);
  auto* text = reinterpret_cast<char*>(length + size_);
  for (const absl::string_view element : values<absl::string_view>()) {
    *length++ = element.size();
    text = std::copy(element.begin(), element.end(), text);
  }
  return packed;
}

absl::StatusOr<Tensor> Tensor::Unpack(DType dtype, Dims shape, const Tensor& packed,
                                      const Allocator& allocator) {
  TY_RETURN_IF_ERROR(CheckShape(shape));
  const int64_t count = NumElements(shape);
  const bool is_string = dtype == DType::kString;
  int64_t expected = count * (is_string ? sizeof(Length) : ElementSize(dtype));
  const auto* lengths = reinterpret_cast<const Length*>(packed.data_);
  if (is_string && expected <= packed.size_) {
    for (int64_t i = 0; i < count; ++i) expected += lengths[i];
  }
  if (expected != packed.size_) {
    return Invalid("%s takes %d bytes, got %d", SpecString(dtype, shape), expected, packed.size_);
  }
  if (dtype == DType::kBool) {
    for (const uint8_t byte : packed.values<uint8_t>()) {
      if (byte > 1) return Invalid("a bool must be 0 or 1, got %d", byte);
    }
  }
  if (!is_string) return packed.View(dtype, shape);

  TY_ASSIGN_OR_RETURN(Tensor tensor, Allocate(dtype, shape, allocator));
  const auto* text = reinterpret_cast<const char*>(lengths + count);
  for (absl::string_view& element : tensor.mutable_values<absl::string_view>()) {
    element = {text, *lengths++};
    text += element.size();
  }
  tensor.text_ = packed.buffer_;
  return tensor;
}

bool Tensor::operator==(const Tensor& other) const {
  return dtype_ == other.dtype_ && shape_ == other.shape_ &&
         ElementsEqual(dtype_, data_, other.data_, size_);
}

absl::StatusOr<Tensor> TextScalar(absl::string_view text, const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(Tensor scalar, Tensor::Allocate(DType::kString, {}, allocator));
  scalar.mutable_values<absl::string_view>()[0] = text;
  return std::move(scalar).OwnText(allocator);
}

bool ElementsEqual(DType dtype, const std::byte* a, const std::byte* b, int64_t count) {
  if (count == 0) return true;
  if (dtype != DType::kString) return std::memcmp(a, b, count * ElementSize(dtype)) == 0;
  const auto* texts = reinterpret_cast<const absl::string_view*>(a);
  return std::equal(texts, texts + count, reinterpret_cast<const absl::string_view*>(b));
}

}  // namespace tensoryard
