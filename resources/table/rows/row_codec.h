// How a tiered table's rows are stored on disk. docs/formats.md has the bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "resources/table/rows/service_clock.h"
#include "resources/table/table_spec.h"

namespace tensoryard {

// How a row has been used. A *period* is a stretch of time during which the table has tracked uses,
// or writes, without a break. Periods are numbered from 1, and figures from earlier ones are void.
struct StoredUsage {
  uint32_t use_period = 0;
  uint32_t write_period = 0;
  ServiceTime used_at{0};
  ServiceTime written_at{0};
  int64_t rank = 0;
};

// Encoded keys with their rows, in one buffer. A key without a row stands for its removal.
class EncodedRows {
 public:
  struct Entry {
    int64_t position;
    size_t offset;
    uint32_t key_bytes;
    uint32_t row_bytes;  // An encoded row is never empty.
  };

  size_t size() const { return entries_.size(); }
  int64_t bytes() const { return buffer_.size() + size() * sizeof(Entry); }
  int64_t PositionOf(size_t i) const { return entries_[i].position; }
  absl::string_view KeyOf(size_t i) const { return KeyOf(entries_[i]); }
  absl::string_view RowOf(size_t i) const {
    const Entry& entry = entries_[i];
    return {buffer_.data() + entry.offset + entry.key_bytes, entry.row_bytes};
  }

  void Reserve(int64_t bytes) { buffer_.reserve(bytes); }
  void Add(absl::string_view key, absl::string_view row);
  // Sorts by key, which sorts by position too.
  void Sort();

 private:
  absl::string_view KeyOf(const Entry& entry) const {
    return {buffer_.data() + entry.offset, entry.key_bytes};
  }

  std::string buffer_;
  std::vector<Entry> entries_;
};

// Turns keys and rows into byte strings and back. An encoded key starts with its *position*, which
// has the key's KeyHash::sub_map in the high 32 bits and its tag in the rest. So the disk has the
// rows in the order of RowStore::ScanHashSlots.
class RowCodec {
 public:
  explicit RowCodec(const TableSpec& spec);

  // The bytes with which all keys at `position` start.
  static std::string Prefix(int64_t position);
  static int64_t PositionOf(absl::string_view key);

  // Both replace the contents of `out`.
  void EncodeKey(int64_t position, const std::byte* key, std::string& out) const;
  void EncodeRow(const std::byte* values, const std::byte* optimizer_slots,
                 const std::optional<StoredUsage>& usage, std::string& out) const;

  // Both write elements as a tensor holds them, so strings point into `encoded`. DATA_LOSS if it
  // does not fit the table's spec. `optimizer_slots` may be null.
  absl::Status DecodeKey(absl::string_view encoded, std::byte* key) const;
  absl::Status DecodeRow(absl::string_view encoded, std::byte* values, std::byte* optimizer_slots,
                         StoredUsage& usage) const;

  // The length of the strings in an encoded key and its row.
  int64_t TextBytes(absl::string_view key, absl::string_view row) const;
  // The length of an encoded key and its row, without the text of strings.
  int64_t FixedBytes(bool has_usage) const;

 private:
  const DType key_dtype_;
  const int64_t key_width_;
  const DType value_dtype_;
  const int64_t value_width_;
  const int64_t optimizer_slot_bytes_;
};

}  // namespace tensoryard
