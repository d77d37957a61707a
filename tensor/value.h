// The values that ops take and return besides tensors, such as handles and attributes, and the
// descriptions of resources, containers and backups.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "absl/strings/string_view.h"
#include "tensor/dtype.h"
#include "tensor/shape.h"
#include "tensor/tensor.h"

namespace tensoryard {

inline constexpr absl::string_view kDefaultContainer = "default";

inline absl::string_view ContainerOrDefault(absl::string_view container) {
  return container.empty() ? kDefaultContainer : container;
}

// Names a resource, as tensoryard.v1.ResourceRef does. It does not keep the resource alive.
struct Handle {
  std::string container;
  std::string name;
  std::string kind;          // Empty: whichever kind fits.
  uint64_t incarnation = 0;  // 0: whichever resource has the name.
  uint64_t scope = 0;        // 0: shared by all clients.

  // For example `table "ads/users"`.
  std::string ToString() const;

  bool operator==(const Handle&) const = default;
};

using TensorList = std::vector<Tensor>;
using Value = std::variant<Tensor, Handle, TensorList>;

// The alternatives of Value, in its order.
enum class ValueType { kTensor, kResource, kTensorList };

inline ValueType TypeOf(const Value& value) { return static_cast<ValueType>(value.index()); }
absl::string_view ValueTypeName(ValueType type);

// A shape attribute, whose sizes (-1) or rank may be unknown.
struct PartialShape {
  Shape dims;
  bool unknown_rank = false;

  bool Allows(Dims shape) const;
  bool operator==(const PartialShape&) const = default;
};

// A bytes attribute. Unlike a string attribute, it need not be UTF-8.
struct Bytes {
  std::string data;

  bool operator==(const Bytes&) const = default;
};

using DTypeList = std::vector<DType>;
using StringList = std::vector<std::string>;
using IntList = std::vector<int64_t>;
using ShapeList = std::vector<PartialShape>;
using AttrValue = std::variant<std::string, int64_t, double, bool, DType, PartialShape, DTypeList,
                               StringList, IntList, ShapeList, Bytes>;
using Attrs = std::map<std::string, AttrValue, std::less<>>;

// The alternatives of AttrValue, in its order.
enum class AttrType {
  kString,
  kInt,
  kFloat,
  kBool,
  kDType,
  kShape,
  kDTypeList,
  kStringList,
  kIntList,
  kShapeList,
  kBytes
};

inline AttrType TypeOf(const AttrValue& value) { return static_cast<AttrType>(value.index()); }
absl::string_view AttrTypeName(AttrType type);

// Formats an attribute for messages and listings. Long values are shortened.
std::string AttrString(const AttrValue& value);

// Describes a resource. The fields are those of tensoryard.v1.ResourceInfo.
struct ResourceInfo {
  Handle handle;
  Attrs spec;
  int64_t size = 0;
  int64_t bytes = 0;
  Attrs state = {};
};

// How far a write has got when it is acknowledged: into memory, the journal or the disk. The values
// match those of tensoryard.v1.Durability.
enum class Durability { kMemory = 1, kJournal = 2, kSync = 3 };

// "memory", "journal" or "sync".
absl::string_view DurabilityName(Durability durability);
absl::StatusOr<Durability> DurabilityFromName(absl::string_view name);

struct ContainerInfo {
  std::string name;
  int64_t resource_count = 0;
  int64_t bytes = 0;
  Durability durability = Durability::kMemory;
  bool has_own_durability = false;  // If false, it follows the daemon's default.
};

struct BackupInfo {
  std::string container;  // The container that was backed up, or restored into.
  int64_t resource_count = 0;
  int64_t file_bytes = 0;
};

// The bytes that still fit in the reply, and how to measure an output against them. An op that
// removes its outputs from a resource must check first that they fit, or they would be lost.
struct ReplyRoom {
  int64_t bytes = INT64_MAX;
  std::function<int64_t(const Value&)> bytes_of = [](const Value&) { return 0; };
};

}  // namespace tensoryard
