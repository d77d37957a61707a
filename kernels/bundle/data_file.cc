#include "kernels/bundle/data_file.h"

#include "base/cancellation.h"
#include "files/crc32c.h"
#include "google/protobuf/io/coded_stream.h"
#include "tensor/strided.h"
#include "wire/message_weight.h"

namespace tensoryard::bundle {
namespace {

constexpr int64_t kBlockBytes = 1 << 20;
constexpr size_t kMaxVarintBytes = 10;

absl::Status Damaged() { return absl::DataLossError("its size or checksum is wrong"); }

absl::string_view BytesOf(const uint32_t& number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

absl::string_view BytesOf(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.data_bytes())};
}

// Reads the bytes of `numbers` from `offset` on, and advances `offset`.
absl::Status ReadInto(Tensor& numbers, InputFile& file, int64_t& offset, Crc32c* checksum) {
  for (int64_t done = 0; done < numbers.data_bytes(); done += kBlockBytes) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    const absl::string_view block = BytesOf(numbers).substr(done, kBlockBytes);
    TY_RETURN_IF_ERROR(file.ReadAllAt(offset, std::ssize(block), numbers.mutable_data() + done));
    if (checksum != nullptr) checksum->Add(block);
    offset += std::ssize(block);
  }
  return absl::OkStatus();
}

// Copies the elements that two parts of a tensor have in common.
void CopyOverlap(const Tensor& source, const Box& from, Tensor& target, const Box& to) {
  const std::optional<Box> both = from.Overlap(to);
  if (!both) return;
  const auto view_in = [&](const Box& box) {
    StridedView view = WholeView(box.shape);
    for (size_t axis = 0; axis < box.shape.size(); ++axis)
      view.offset += (both->start[axis] - box.start[axis]) * view.strides[axis];
    view.shape = both->shape;
    return view;
  };
  CopyStrided(ElementSize(source.dtype()), source.data(), view_in(from), target.mutable_data(),
              view_in(to));
}

absl::Status ReadNumbers(InputFile& file, const Entry& entry, const Box& stored, const Box& wanted,
                         Tensor& result, const Allocator& allocator) {
  if (entry.size() != NumElements(stored.shape) * ElementSize(result.dtype())) return Damaged();
  Crc32c checksum;
  int64_t offset = entry.offset();
  if (stored == wanted) {
    TY_RETURN_IF_ERROR(ReadInto(result, file, offset, &checksum));
  } else {
    // The checksum covers the whole entry, so all its rows are read, a few at a time.
    const int64_t rows = stored.shape[0];
    const int64_t step = std::max<int64_t>(kBlockBytes / (entry.size() / rows), 1);
    for (int64_t row = 0; row < rows; row += step) {
      Box box = stored;
      box.start[0] += row;
      box.shape[0] = std::min(step, rows - row);
      TY_ASSIGN_OR_RETURN(Tensor block, Tensor::Allocate(result.dtype(), box.shape, allocator));
      TY_RETURN_IF_ERROR(ReadInto(block, file, offset, &checksum));
      CopyOverlap(block, box, result, wanted);
    }
  }
  return checksum.Masked() == entry.checksum() ? absl::OkStatus() : Damaged();
}

// Points the elements of `strings` into `bytes`, which are those of an entry.
absl::Status SplitStrings(absl::string_view bytes, uint32_t expected_checksum, Tensor& strings) {
  Crc32c checksum;
  const absl::Span<absl::string_view> texts = strings.mutable_values<absl::string_view>();
  for (absl::string_view& text : texts) {
    auto input = Reading(bytes.substr(0, kMaxVarintBytes));
    uint32_t length = 0;
    if (!input.ReadVarint32(&length) || length > std::min<size_t>(bytes.size(), INT32_MAX))
      return Damaged();
    text = bytes.substr(0, length);  // For now, only its size counts.
    checksum.Add(BytesOf(length));
    bytes.remove_prefix(input.CurrentPosition());
  }
  if (bytes.size() < sizeof(uint32_t)) return Damaged();
  checksum.Add(bytes.substr(0, sizeof(uint32_t)));
  bytes.remove_prefix(sizeof(uint32_t));
  for (absl::string_view& text : texts) {
    if (text.size() > bytes.size()) return Damaged();
    checksum.Add(text = bytes.substr(0, text.size()));
    bytes.remove_prefix(text.size());
  }
  return checksum.Masked() == expected_checksum ? absl::OkStatus() : Damaged();
}

}  // namespace

absl::Status WriteElements(const Tensor& tensor, FileRoot::NewFile& file, Entry& entry) {
  Crc32c checksum;
  const auto append = [&](absl::string_view bytes, bool is_summed = true) {
    entry.set_size(entry.size() + std::ssize(bytes));
    for (; !bytes.empty(); bytes = absl::ClippedSubstr(bytes, kBlockBytes)) {
      TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
      if (is_summed) checksum.Add(bytes.substr(0, kBlockBytes));
      TY_RETURN_IF_ERROR(file.Append(bytes.substr(0, kBlockBytes)));
    }
    return absl::OkStatus();
  };
  if (tensor.dtype() != DType::kString) {
    TY_RETURN_IF_ERROR(append(BytesOf(tensor)));
  } else {
    for (const absl::string_view text : tensor.values<absl::string_view>()) {
      if (text.size() > INT32_MAX) return Invalid("a string to be saved must be under 2 GiB");
      const auto length = static_cast<uint32_t>(text.size());
      uint8_t varint[kMaxVarintBytes];
      const size_t size =
          google::protobuf::io::CodedOutputStream::WriteVarint32ToArray(length, varint) - varint;
      // The checksum covers each length as four bytes, and not as it is written.
      checksum.Add(BytesOf(length));
      TY_RETURN_IF_ERROR(append({reinterpret_cast<char*>(varint), size}, /*is_summed=*/false));
    }
    const uint32_t of_lengths = checksum.Masked();
    TY_RETURN_IF_ERROR(append(BytesOf(of_lengths)));
    for (const absl::string_view text : tensor.values<absl::string_view>())
      TY_RETURN_IF_ERROR(append(text));
  }
  entry.set_checksum(checksum.Masked());
  return absl::OkStatus();
}

absl::StatusOr<Tensor> ReadElements(InputFile& file, const Entry& entry, const Box& stored,
                                    const Box& wanted, Tensor& result, const Allocator& allocator) {
  int64_t offset = entry.offset();
  if (offset < 0 || entry.size() < 0 || entry.size() > file.size() - offset)
    return absl::DataLossError("the file ends before it does");
  if (result.dtype() != DType::kString) {
    TY_RETURN_IF_ERROR(ReadNumbers(file, entry, stored, wanted, result, allocator));
    return Tensor();
  }
  TY_ASSIGN_OR_RETURN(Tensor bytes, Tensor::Allocate(DType::kUint8, {entry.size()}, allocator));
  TY_RETURN_IF_ERROR(ReadInto(bytes, file, offset, nullptr));
  TY_ASSIGN_OR_RETURN(Tensor strings, Tensor::Zeros(DType::kString, stored.shape, allocator));
  TY_RETURN_IF_ERROR(SplitStrings(BytesOf(bytes), entry.checksum(), strings));
  CopyOverlap(strings, stored, result, wanted);
  return bytes;
}

}  // namespace tensoryard::bundle
