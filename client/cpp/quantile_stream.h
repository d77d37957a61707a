// The client of a quantile stream.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "client/cpp/resource.h"

namespace tensoryard::client {

struct QuantileLayout {
  int64_t features = 1;
  StringList names = {};   // One for each feature, or none.
  double epsilon = 0.001;  // The most that a rank may be off, as a share of the weight.
};

struct AddOptions {
  // float32 or float64: one for each row, or a scalar for all. A row of weight 0 is left out.
  std::optional<Tensor> weights = {};
  // A name for this batch of rows. A part is counted once however often it is sent, even after a
  // flush. Sending it with other rows is ALREADY_EXISTS.
  std::optional<std::string> part = {};
  CallOptions call = {};  // The timeout applies to each message.
};

// One feature of a stream, since the last flush.
struct FeatureQuantiles {
  std::vector<double> quantiles;  // Each a value that was added, or NaN if there is no weight.
  double error = 0;               // The most that their ranks are off, as a share of the weight.
  double weight = 0;
  int64_t count = 0;  // The number of raw values that make up `weight`.
  int64_t nan_count = 0;
};

// For each feature, the upper ends of its buckets, in order.
using Boundaries = std::vector<std::vector<double>>;

// Computes approximate quantiles and bucket boundaries of data that arrives in batches.
// Container::OpenQuantileStream gives one. Values are a float32 or float64 matrix with a column for
// each feature, or a vector if there is only one feature.
class QuantileStream : public Resource {
 public:
  const QuantileLayout& layout() const { return layout_; }

  // Atomically adds any number of rows. Returns false, and adds nothing, if `options.part` has
  // already been added.
  absl::StatusOr<bool> Add(const Tensor& values, const AddOptions& options = {}) const;

  // Returns the quantiles of each feature, all read at one instant. It does not flush the stream.
  absl::StatusOr<std::vector<FeatureQuantiles>> Quantiles(absl::Span<const double> probabilities,
                                                          const CallOptions& options = {}) const;

  // Sets the boundaries to those of `num_buckets` buckets, as docs/quantiles.md describes, and
  // empties the stream.
  absl::StatusOr<Boundaries> Flush(int64_t num_buckets, const CallOptions& options = {}) const;
  // Like Flush, and frees the ids of the parts for a new round.
  absl::StatusOr<Boundaries> FlushAndForgetParts(int64_t num_buckets,
                                                 const CallOptions& options = {}) const;
  absl::StatusOr<Boundaries> GetBoundaries(const CallOptions& options = {}) const;
  absl::Status SetBoundaries(const Boundaries& boundaries, const CallOptions& options = {}) const;

  // Returns each value's bucket, as int32 in the shape of `values`. The bucket is the index of the
  // first boundary that is not below the value, or else of the last boundary. NaN gets -1. The
  // boundaries are fetched and `values` is not sent. FAILED_PRECONDITION if no feature has
  // boundaries.
  absl::StatusOr<Tensor> Bucketize(const Tensor& values, const CallOptions& options = {}) const;

 private:
  friend class Container;

  QuantileStream(std::shared_ptr<Connection> connection, Handle handle, QuantileLayout layout)
      : Resource(std::move(connection), std::move(handle)), layout_(std::move(layout)) {}

  absl::Status CheckValues(const Tensor& values) const;
  absl::StatusOr<bool> AddInPages(const Tensor& values, const AddOptions& options) const;
  absl::StatusOr<bool> Count(Op op, const AddOptions& options) const;

  QuantileLayout layout_;
};

}  // namespace tensoryard::client
