#include "resources/table/rows/row_codec.h"

#include <algorithm>
#include <cstring>

namespace tensoryard {
namespace {

constexpr int kPositionBytes = 6;
using TextLength = uint32_t;

static_assert(sizeof(StoredUsage) == 32, "it is stored as it lies in memory");

void AppendBytes(const void* bytes, size_t count, std::string& out) {
  if (count > 0) out.append(static_cast<const char*>(bytes), count);
}

void AppendElements(DType dtype, const std::byte* elements, int64_t count, std::string& out) {
  if (dtype != DType::kString) return AppendBytes(elements, count * ElementSize(dtype), out);
  for (const absl::string_view text :
       absl::MakeSpan(reinterpret_cast<const absl::string_view*>(elements), count)) {
    const auto length = static_cast<TextLength>(text.size());
    AppendBytes(&length, sizeof(length), out);
    AppendBytes(text.data(), text.size(), out);
  }
}

// TakeBytes and TakeElements consume the start of `rest`, or return false if it is too short. With
// a null `to`, TakeBytes only skips.
bool TakeBytes(absl::string_view& rest, size_t count, void* to) {
  if (rest.size() < count) return false;
  if (to != nullptr) std::memcpy(to, rest.data(), count);
  rest.remove_prefix(count);
  return true;
}

bool TakeElements(absl::string_view& rest, DType dtype, int64_t count, std::byte* elements) {
  if (dtype != DType::kString) return TakeBytes(rest, count * ElementSize(dtype), elements);
  for (absl::string_view& text :
       absl::MakeSpan(reinterpret_cast<absl::string_view*>(elements), count)) {
    TextLength length = 0;
    if (!TakeBytes(rest, sizeof(length), &length)) return false;
    text = rest.substr(0, length);
    if (!TakeBytes(rest, length, nullptr)) return false;
  }
  return true;
}

int64_t EncodedElementBytes(DType dtype) {
  return dtype == DType::kString ? sizeof(TextLength) : ElementSize(dtype);
}

absl::Status CheckDecoded(bool is_whole) {
  return is_whole ? absl::OkStatus() : absl::DataLossError("a row on disk does not fit its spec");
}

}  // namespace

void EncodedRows::Add(absl::string_view key, absl::string_view row) {
  entries_.push_back({RowCodec::PositionOf(key), buffer_.size(), static_cast<uint32_t>(key.size()),
                      static_cast<uint32_t>(row.size())});
  AppendBytes(key.data(), key.size(), buffer_);
  AppendBytes(row.data(), row.size(), buffer_);
}

void EncodedRows::Sort() {
  std::ranges::sort(entries_, [this](const Entry& a, const Entry& b) {
    return a.position != b.position ? a.position < b.position : KeyOf(a) < KeyOf(b);
  });
}

RowCodec::RowCodec(const TableSpec& spec)
    : key_dtype_(spec.key_dtype),
      key_width_(spec.key_width()),
      value_dtype_(spec.value_dtype),
      value_width_(spec.value_width()),
      optimizer_slot_bytes_(spec.optimizer_slot_bytes()) {}

std::string RowCodec::Prefix(int64_t position) {
  std::string prefix(kPositionBytes, 0);
  for (int i = kPositionBytes - 1; i >= 0; --i, position >>= 8)
    prefix[i] = static_cast<char>(position);
  return prefix;
}

int64_t RowCodec::PositionOf(absl::string_view key) {
  int64_t position = 0;
  for (const char byte : key.substr(0, kPositionBytes))
    position = position << 8 | static_cast<uint8_t>(byte);
  return position;
}

void RowCodec::EncodeKey(int64_t position, const std::byte* key, std::string& out) const {
  out.assign(Prefix(position));
  AppendElements(key_dtype_, key, key_width_, out);
}

void RowCodec::EncodeRow(const std::byte* values, const std::byte* optimizer_slots,
                         const std::optional<StoredUsage>& usage, std::string& out) const {
  out.assign(1, static_cast<char>(usage.has_value()));
  if (usage) AppendBytes(&*usage, sizeof(StoredUsage), out);
  AppendElements(value_dtype_, values, value_width_, out);
  AppendBytes(optimizer_slots, optimizer_slot_bytes_, out);
}

absl::Status RowCodec::DecodeKey(absl::string_view encoded, std::byte* key) const {
  return CheckDecoded(TakeBytes(encoded, kPositionBytes, nullptr) &&
                      TakeElements(encoded, key_dtype_, key_width_, key) && encoded.empty());
}

absl::Status RowCodec::DecodeRow(absl::string_view encoded, std::byte* values,
                                 std::byte* optimizer_slots, StoredUsage& usage) const {
  char has_usage = 0;
  usage = {};
  return CheckDecoded(TakeBytes(encoded, 1, &has_usage) &&
                      (has_usage == 0 || TakeBytes(encoded, sizeof(usage), &usage)) &&
                      TakeElements(encoded, value_dtype_, value_width_, values) &&
                      TakeBytes(encoded, optimizer_slot_bytes_, optimizer_slots) &&
                      encoded.empty());
}

int64_t RowCodec::TextBytes(absl::string_view key, absl::string_view row) const {
  return std::ssize(key) + std::ssize(row) - FixedBytes(!row.empty() && row.front() != 0);
}

int64_t RowCodec::FixedBytes(bool has_usage) const {
  return kPositionBytes + key_width_ * EncodedElementBytes(key_dtype_) + 1 +
         (has_usage ? sizeof(StoredUsage) : 0) + value_width_ * EncodedElementBytes(value_dtype_) +
         optimizer_slot_bytes_;
}

}  // namespace tensoryard
