// A table's optional settings: its initializer, optimizer, cap, time to live and storage.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/value.h"

namespace tensoryard {

enum class Initializer { kNone, kConstant, kUniform, kNormal };
enum class RowOptimizer { kNone, kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kFtrl };
enum class Eviction { kLru, kLfu };
// What a row's time to live counts from.
enum class Expiry { kUse, kWrite };
// What the cap of a sharded table applies to.
enum class CapScope { kTable, kShard };
enum class Quantization { kNone, kUint8 };

// How a table makes, trains and bounds its rows. Each field is the attribute of its name, which
// docs/training.md describes. The names are stored, and a stored table has the value below for any
// setting that it lacks, so neither can ever change. ForNewTable has the defaults that users get.
struct TableSettings {
  struct Declaration {
    std::string name;
    AttrType type;
    bool is_alterable;
  };
  static std::vector<Declaration> Declarations();

  // Both fail if an attribute differs from its default but would have no effect, such as `momentum`
  // without the sgd optimizer. FromAttrs is for stored settings. ForNewTable fills in PyTorch's
  // defaults, and a seed that comes from the table's name.
  static absl::StatusOr<TableSettings> FromAttrs(const Attrs& attrs);
  static absl::StatusOr<TableSettings> ForNewTable(const Attrs& given, absl::string_view name);
  // Returns only the attributes that have an effect under these settings.
  Attrs ToAttrs() const;

  // These settings with `changes`, which must all be alterable.
  absl::StatusOr<TableSettings> Altered(const Attrs& changes) const;
  // These settings with every alterable one reset.
  TableSettings Fixed() const;
  // Describes each of the attributes `given` that has neither its present nor its original value
  // here. `wanted` are the settings that `given` makes.
  std::vector<std::string> Differences(const TableSettings& wanted, const Attrs& given) const;

  bool is_capped() const { return max_rows > 0 || max_bytes > 0; }
  bool tracks_use() const { return is_capped() || time_to_live > 0; }

  bool operator==(const TableSettings&) const = default;

  Initializer initializer = Initializer::kNone;
  double value = 0;
  double low = -0.05;
  double high = 0.05;
  double mean = 0;
  double stddev = 1;
  int64_t seed = 0;
  int64_t admit_after = 1;

  RowOptimizer optimizer = RowOptimizer::kNone;
  double learning_rate = 0.01;
  double momentum = 0;
  double initial_accumulator = 0.1;
  double epsilon = 1e-7;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double l1 = 0;
  double l2 = 0;
  double beta = 0;

  int64_t max_rows = 0;
  int64_t max_bytes = 0;
  Eviction eviction = Eviction::kLru;
  CapScope cap_scope = CapScope::kTable;
  double time_to_live = 0;  // Seconds.
  Expiry expiry = Expiry::kUse;

  int64_t memory_bytes = 0;
  Quantization quantization = Quantization::kNone;

  // The names of the columns that lie side by side in a row, by which clients order a data frame or
  // a file. Empty until one with several columns has been stored.
  StringList columns = {};

  // The value at the table's creation of each setting, but `columns`, that has been altered since.
  Attrs original = {};
};

}  // namespace tensoryard
