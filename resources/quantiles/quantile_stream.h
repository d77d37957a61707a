// The quantile stream resource, which finds quantiles of data that is spread over many workers.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "resources/quantiles/sketch.h"
#include "resources/resource.h"

namespace tensoryard {

// What a quantile stream is created with.
struct QuantileSpec {
  static constexpr int64_t kMaxFeatures = 1 << 16;
  static constexpr int64_t kDefaultMaxElements = int64_t{1} << 40;

  absl::Status Check() const;
  Attrs ToAttrs() const;

  double epsilon = 0;
  int64_t features = 0;
  StringList names;                            // One name for each feature, or empty.
  int64_t max_elements = kDefaultMaxElements;  // Sizes TensorFlow's summaries, and limits nothing.
};

absl::Status CheckEpsilon(double epsilon);

// Finds quantiles and bucket boundaries of numeric features whose values arrive in batches.
// docs/quantiles.md has the rules. A batch may carry a *part* id, so that it counts once however
// often it is sent. A *flush* turns the data so far into boundaries, and empties the stream. The
// part ids outlive a flush, each with a fingerprint of its rows, until a flush is told to forget
// them.
//
// Each feature has two stacks of summaries: one for TensorFlow's float32 summaries, which keeps
// TensorFlow's rounding (boosted_trees.h), and a float64 one for raw values (sketch.h). Reads merge
// both stacks. A named part lies on its stack unmerged, and a read merges the levels in an order of
// its own, so the order in which parts came does not show in the result.
//
// Thread-safe, and no write waits for data. A method that returns a Write changes nothing until the
// caller commits the Write, and a failed commit changes no feature.
class QuantileStream final : public Resource {
 public:
  static constexpr absl::string_view kKind = "quantile_stream";
  static constexpr size_t kMaxPartBytes = 1024;
  // The most parts that are kept unmerged, and the most bytes that they take in all features.
  static constexpr size_t kMaxUnmergedParts = 1024;
  static constexpr int64_t kMaxUnmergedBytes = int64_t{1} << 30;

  struct Feature {
    // Merges both stacks into one summary: float32 if the feature has only TensorFlow's summaries,
    // and otherwise float64. WideSummary is always float64.
    absl::StatusOr<Tensor> Summary(const Allocator& allocator) const;
    absl::StatusOr<Tensor> WideSummary(const Allocator& allocator) const;
    // The number of raw values, not counting NaNs and values of weight 0.
    int64_t count() const;

    double epsilon = 0;
    Levels summaries;
    Levels sketch;
    int64_t nan_count = 0;
    Tensor boundaries = Tensor::Vector<double>({});
  };

  // The input of Add.
  struct Rows {
    std::vector<sketch::Batch> batches;  // One for each feature.
    uint64_t fingerprint = 0;            // See FingerprintOf.
  };

  // A hash of the rows of `values`, a float32 or float64 matrix, with their weights. It is a sum
  // over the rows, so it depends neither on their order nor on how they are cut into pages.
  static uint64_t FingerprintOf(const Tensor& values, absl::Span<const double> weights);

  // Both callbacks run in the planner of a flush. A BoundaryFinder returns one feature's new
  // boundaries as a float64 vector. A FlushHook then sees all features and their new boundaries,
  // and can fail the flush.
  using BoundaryFinder = std::function<absl::StatusOr<Tensor>(const Feature&, const Allocator&)>;
  using FlushHook =
      std::function<absl::Status(absl::Span<const Feature>, const TensorList&, WritePlan&)>;

  static absl::StatusOr<std::shared_ptr<QuantileStream>> Create(const Handle& handle,
                                                                QuantileSpec spec,
                                                                const Allocator& allocator);

  const QuantileSpec& spec() const { return spec_; }
  // Copies of all features, taken at one instant. The copies share the stream's tensors.
  std::vector<Feature> features() const;
  TensorList boundaries() const;
  // Roughly the bytes that reading all features touches.
  int64_t Cost() const;

  // Adds one of TensorFlow's summaries to each feature.
  absl::StatusOr<Write> AddSummaries(TensorList summaries);
  // Adds the rows, unless `part` has already been added. `on_planned` runs in the planner, and gets
  // false for such a repeat. ALREADY_EXISTS if the part was added with other rows.
  absl::StatusOr<Write> Add(Rows rows, std::optional<std::string> part,
                            std::function<void(bool, WritePlan&)> on_planned);
  // Converts the contents of `source` into rows for Add. Fails if `source` has a larger epsilon,
  // or holds TensorFlow's summaries.
  absl::StatusOr<Rows> RowsFrom(const QuantileStream& source, const Allocator& allocator) const;

  // Sets the boundaries that `find` computes, and empties the stream. If
  // `find` is null, the boundaries stay. `hook` may be null too.
  Write Flush(BoundaryFinder find, FlushHook hook, int64_t extra_cost, bool forgets_parts = false);
  // Sets the boundaries of the first boundaries.size() features. Each is a float64 vector.
  absl::StatusOr<Write> SetBoundaries(TensorList boundaries);

  ResourceInfo Describe() const override;
  absl::Status CheckReplacement(const Resource& draft) const override;

  static absl::StatusOr<std::shared_ptr<Resource>> Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator);
  Encoded EncodeSpec() const override;
  Encoded EncodeEffect(const Effect& effect) const override;
  absl::Status PlanEncoded(const Encoded& effect, WritePlan& plan) override;
  int64_t DumpBytes() const override { return Cost(); }

 private:
  struct StreamEffect;
  using Fill = std::function<absl::Status(const QuantileStream& latest, StreamEffect&, WritePlan&)>;

  QuantileStream(const Handle& handle, QuantileSpec spec, Reservation memory);

  void Apply(Effect& effect) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  PageReader ReadPages() const override ABSL_SHARED_LOCKS_REQUIRED(mu_);

  // Makes a write whose effect `fill` computes from the members of `latest`. That is the stream
  // itself, since the write is postponed while an effect is pending, or in a transaction a preview.
  Write MakeChange(int64_t cost_bytes, Fill fill);
  absl::Status PlanChange(const Fill& fill, WritePlan& plan);
  // The changes to `sketch` that add `level`.
  absl::StatusOr<std::vector<Restack>> PlanRestacks(const Levels& sketch, const Level& level,
                                                    bool is_part, const Allocator& allocator) const;
  absl::Status DecodeEffect(const Encoded& encoded, StreamEffect& effect) const;
  absl::Status CheckFeatureCount(absl::string_view what, size_t count) const;

  const QuantileSpec spec_;
  // These three are written under mu_. Planners read them without the lock, as no
  // effect is applied while they run.
  std::vector<Feature> features_;
  absl::btree_map<std::string, uint64_t> parts_;  // The fingerprint of each, or 0 if unknown.
  uint64_t fingerprint_ = 0;                      // Of all rows since the last flush.
  int64_t part_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t tensor_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t summary_rows_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t level_count_ ABSL_GUARDED_BY(mu_) = 0;
  Reservation overhead_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard
