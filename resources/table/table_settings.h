// A table's optional settings: its initializer, optimizer, cap and time to live.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "tensor/value.h"

namespace tensoryard {

enum class Initializer { kNone, kConstant, kUniform, kNormal };
enum class RowOptimizer { kNone, kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kFtrl };
enum class Eviction { kLru, kLfu };

// How a table makes, trains and bounds its rows. Each field is the attribute of its name, which
// docs/training.md describes. The names and defaults are stored, and so can never change.
struct TableSettings {
  // Every attribute, with its default.
  static const Attrs& Defaults();
  // An attribute that is left out gets its default. Fails if an attribute differs from its default
  // but would have no effect, such as `momentum` without the sgd optimizer.
  static absl::StatusOr<TableSettings> FromAttrs(const Attrs& attrs);
  // Returns only the attributes that have an effect under these settings.
  Attrs ToAttrs() const;

  absl::Status CheckLearningRate(double rate) const;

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
  double time_to_live = 0;  // Seconds.
};

}  // namespace tensoryard
