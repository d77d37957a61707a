#include "resources/replay/replay_effect.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tensoryard {

void ReplayCounters::Apply(const ReplayEffect& effect, int64_t capacity) {
  if (effect.type == ReplayEffect::Type::kCounters) {
    std::vector<Shape> shapes = std::move(item_shapes);
    *this = effect.counters;
    item_shapes = std::move(shapes);
    return;
  }
  for (const double priority : effect.priorities.values<double>())
    max_priority = std::max(max_priority, priority);
  if (effect.type != ReplayEffect::Type::kAdd) return;
  if (item_shapes.empty()) {
    for (const Tensor& column : effect.batch)
      item_shapes.push_back(ToShape(Dims(column.shape()).subspan(1)));
  }
  end += effect.count();
  first = std::max(first, end - capacity);
  key_runs.erase(key_runs.begin(), std::prev(key_runs.upper_bound(first)));
}

int64_t ReplayCounters::KeyOf(int64_t serial) const {
  const auto& [start, key] = *std::prev(key_runs.upper_bound(serial));
  return key + (serial - start);
}

int64_t ReplayCounters::SerialFrom(int64_t key) const {
  int64_t next_run = end;
  for (auto run = key_runs.rbegin(); run != key_runs.rend(); next_run = run++->first) {
    if (run->second <= key)
      return std::max(first, run->first + std::min(key - run->second, next_run - run->first));
  }
  return first;
}

std::optional<int64_t> ReplayCounters::SerialOf(int64_t key) const {
  const int64_t serial = SerialFrom(key);
  return serial < end && KeyOf(serial) == key ? std::optional(serial) : std::nullopt;
}

}  // namespace tensoryard
