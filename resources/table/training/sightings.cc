#include "resources/table/training/sightings.h"

#include <utility>

namespace tensoryard {

int64_t Sightings::Add(uint64_t key, int64_t times) {
  constexpr int64_t kBucketBytes = sizeof(Counts::value_type) + 1;
  if (const auto found = young_.find(key); found != young_.end()) return found->second += times;
  if (const auto earlier = old_.extract(key)) times += earlier.mapped();
  const size_t buckets = young_.capacity();
  const bool may_grow = young_.size() >= buckets * 3 / 4 && buckets > 64;
  if (young_.size() == kGenerationKeys ||
      (may_grow && !budget_.Reserve(2 * buckets * kBucketBytes).ok())) {
    old_ = std::exchange(young_, {});
  }
  young_.emplace(key, times);
  if (young_.capacity() != buckets) {
    bytes_ = (young_.capacity() + old_.capacity()) * kBucketBytes;
    memory_.Resize(bytes_);
  }
  return times;
}

void Sightings::Forget(uint64_t key) {
  young_.erase(key);
  old_.erase(key);
}

}  // namespace tensoryard
