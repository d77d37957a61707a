// Reads the features of a serialized tf.train.Example in place, without parsing it into a message.
#pragma once

#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "tensor/status.h"
#include "tensor/tensor.h"

namespace tensoryard::example {

// Steps through a protobuf message without building it, so a record takes no memory of its own.
class Fields {
 public:
  explicit Fields(absl::string_view message) : rest_(message) {}

  // False at the end, and at a malformed field.
  bool Next() {
    uint64_t tag = 0;
    if (rest_.empty() || !Varint(tag)) return false;
    number = tag >> 3;
    is_delimited = (tag & 7) == 2;
    const absl::string_view start = rest_;
    uint64_t length = (tag & 7) == 1 ? 8 : 4;
    if ((tag & 7) == 0) {
      if (!Varint(length)) return false;
      bytes = start.substr(0, start.size() - rest_.size());
      return true;
    }
    is_sound_ = (is_delimited ? Varint(length) : (tag & 3) == 1) && length <= rest_.size();
    if (!is_sound_) return false;
    bytes = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return true;
  }

  bool Varint(uint64_t& value) {
    value = 0;
    for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(rest_.front());
      rest_.remove_prefix(1);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return true;
    }
    return is_sound_ = false;
  }

  bool is_done() const { return rest_.empty(); }
  bool is_sound() const { return is_sound_; }

  uint64_t number = 0;
  bool is_delimited = false;
  absl::string_view bytes;  // The value's encoded bytes, so packed and unpacked numbers read alike.

 private:
  absl::string_view rest_;
  bool is_sound_ = true;
};

inline absl::Status Malformed() { return Invalid("a record is no tf.train.Example"); }

// One feature of one Example.
struct Feature {
  static constexpr std::array kDTypeOfField = {DType::kString, DType::kFloat32, DType::kInt64};

  // Counts the values, and writes them to `out` unless that is null.
  absl::StatusOr<int64_t> Read(DType dtype, std::byte* out) const {
    if (kDTypeOfField.at(field - 1) != dtype) {
      return Invalid("expected %s, got %s", DTypeName(dtype),
                     DTypeName(kDTypeOfField.at(field - 1)));
    }
    int64_t count = 0;
    const auto put = [&](const void* values, int64_t added) {
      if (out != nullptr && added > 0)
        std::memcpy(out + count * ElementSize(dtype), values, added * ElementSize(dtype));
      count += added;
    };
    Fields values(list);
    while (values.Next()) {
      if (values.number != 1) continue;
      if (dtype == DType::kString) {
        put(&values.bytes, 1);
      } else if (dtype == DType::kFloat32) {
        if (values.bytes.size() % 4 != 0) return Malformed();
        put(values.bytes.data(), std::ssize(values.bytes) / 4);
      } else {
        Fields packed(values.bytes);
        for (uint64_t number = 0; !packed.is_done(); put(&number, 1)) {
          if (!packed.Varint(number)) return Malformed();
        }
      }
    }
    if (!values.is_sound()) return Malformed();
    return count;
  }

  uint64_t field = 0;  // The Feature's field number: 1 bytes, 2 floats, 3 int64s; 0 if absent.
  absl::string_view list;
};

using Columns = absl::flat_hash_map<absl::string_view, size_t>;

// Sets `features[columns[name]]` for each wanted feature that the record has. If a name is
// repeated, the last one counts. False if the record is malformed.
inline bool FindFeatures(absl::string_view record, const Columns& columns, Feature* features) {
  Fields example(record);
  while (example.Next()) {
    if (example.number != 1) continue;
    Fields entries(example.bytes);
    while (entries.Next()) {
      absl::string_view key;
      absl::string_view value;
      Fields entry(entries.bytes);
      while (entry.Next()) (entry.number == 1 ? key : value) = entry.bytes;
      if (!entries.is_delimited || !entry.is_sound()) return false;
      const auto column = columns.find(key);
      if (column == columns.end()) continue;
      Fields kinds(value);
      features[column->second] = {};
      while (kinds.Next()) {
        if (kinds.number >= 1 && kinds.number <= 3)
          features[column->second] = {kinds.number, kinds.bytes};
      }
      if (!kinds.is_sound()) return false;
    }
    if (!example.is_delimited || !entries.is_sound()) return false;
  }
  return example.is_sound();
}

}  // namespace tensoryard::example
