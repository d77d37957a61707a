#include "resources/replay/sum_tree.h"

#include <numeric>

namespace tensoryard {

void SumTree::Grow(int64_t size) {
  if (size <= this->size()) return;
  levels_.resize(1);
  for (int64_t nodes = size; nodes > 1;) {
    nodes = (nodes + kFanOut - 1) / kFanOut;
    levels_.back().reserve(nodes * kFanOut);  // Otherwise `resize` may take more.
    levels_.back().resize(nodes * kFanOut);
    levels_.emplace_back(nodes);
    for (int64_t node = 0; node < nodes; ++node) AddUp(levels_.size() - 1, node);
  }
}

void SumTree::AddUp(size_t level, int64_t node) {
  const auto children = levels_[level - 1].begin() + node * kFanOut;
  levels_[level][node] = std::accumulate(children, children + kFanOut, 0.0);
}

void SumTree::Set(int64_t position, double weight) {
  levels_.front()[position] = weight;
  for (size_t level = 1; level < levels_.size(); ++level) AddUp(level, position /= kFanOut);
}

int64_t SumTree::Find(double point) const {
  int64_t node = 0;
  for (size_t level = levels_.size() - 1; level-- > 0;) {
    // If rounding leaves `point` beyond all children, the last one that has weight is taken.
    for (int64_t child = node * kFanOut, end = child + kFanOut; child < end; ++child) {
      const double weight = levels_[level][child];
      if (weight == 0) continue;
      node = child;
      if (point < weight) break;
      point -= weight;
    }
  }
  return node;
}

}  // namespace tensoryard
