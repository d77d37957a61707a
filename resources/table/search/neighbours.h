// The best rows that a search has met so far.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/tensor.h"

namespace tensoryard {

// How a row is scored against a query. With kL2 the lowest score is the best.
enum class Metric { kDot, kCosine, kL2 };
absl::StatusOr<Metric> ParseMetric(absl::string_view name);

// For each query, its best rows' keys and their scores, from the best on.
struct TopRows {
  Tensor keys;    // Shaped Q + [k] + key_shape, for queries of batch shape Q.
  Tensor scores;  // Shaped Q + [k].
};

// Keeps the `k` best keys for each query. Of equal scores the lower key is better, and NaN is the
// worst score. Not thread-safe.
class Neighbours {
 public:
  struct Layout {
    Shape batch;  // Of the queries.
    int64_t k = 0;
    Metric metric = Metric::kDot;
    DType key_dtype = DType::kInt64;
    Shape key_shape;
    DType score_dtype = DType::kFloat32;  // Or float64.
  };

  static absl::StatusOr<Neighbours> Create(Layout layout, const Allocator& allocator);

  // Rounds `score` to the score dtype. Fails if there is no memory for a long key.
  absl::Status Add(int64_t query, double score, const std::byte* key);
  // The score below which, or with kL2 above which, Add keeps no key. NaN if there is none.
  double Cutoff(int64_t query) const;
  void Absorb(Neighbours&& other);

  // Gives fewer than `k` rows only if there were no more.
  absl::StatusOr<TopRows> Finish(const Allocator& for_reply) &&;

 private:
  struct Neighbour {
    double score;
    std::string key;  // Encoded so that its bytes sort as keys do.
  };

  Neighbours(Layout layout, const Allocator& allocator)
      : layout_(std::move(layout)), allocator_(allocator), heaps_(NumElements(layout_.batch)) {}

  // A key that is removed and stored again during a search can come twice, so a few more are kept.
  size_t capacity() const { return layout_.k + 8; }
  bool IsBetter(const Neighbour& a, const Neighbour& b) const;
  void Keep(std::vector<Neighbour>& heap, Neighbour neighbour) const;

  Layout layout_;
  Allocator allocator_;
  std::vector<std::vector<Neighbour>> heaps_;  // For each query, with the worst on top.
  std::vector<Reservation> memory_;
  int64_t room_for_keys_ = 0;
};

// Merges what the shards of a table have found for the same queries.
absl::StatusOr<TopRows> MergeTopRows(absl::Span<const TopRows> parts, int64_t k, Metric metric,
                                     const Allocator& allocator);

}  // namespace tensoryard
