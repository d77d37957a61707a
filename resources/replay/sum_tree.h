// Draws from weighted positions in logarithmic time.
#pragma once

#include <cstdint>
#include <vector>

namespace tensoryard {

// A weight for each position, under a tree of partial sums. Each sum is added up afresh from its
// children, so rounding errors never accumulate. Not thread-safe.
class SumTree {
 public:
  int64_t size() const { return std::ssize(levels_.front()); }
  double total() const { return levels_.back().front(); }
  double Get(int64_t position) const { return levels_.front()[position]; }

  // Makes room for at least `size` positions. New ones have the weight 0.
  void Grow(int64_t size);
  void Set(int64_t position, double weight);
  // The position at which the running sum of the weights passes `point`. Never one of weight 0.
  // total() must be positive.
  int64_t Find(double point) const;

 private:
  static constexpr int64_t kFanOut = 8;  // One cache line of children.

  void AddUp(size_t level, int64_t node);

  // From the weights up to the total. Each level but the last is a multiple of kFanOut long.
  std::vector<std::vector<double>> levels_ = {std::vector<double>(kFanOut), {0.0}};
};

}  // namespace tensoryard
