// Shuffling, in TensorFlow's order for the same seeds, and the seeds of random ops.
#include <algorithm>
#include <deque>
#include <numeric>

#include "kernels/dataset/stage_arguments.h"
#include "kernels/stateless/philox.h"

namespace tensoryard {
namespace {

struct Seeds {
  uint64_t first = 0;
  uint64_t second = 0;
};

uint32_t RandomWord(Seeds seeds, uint64_t index) {
  return Philox{seeds.first, index / 4, seeds.second}.Block().at(index % 4);
}

// The seed state that all iterations of one shuffle stage share.
struct Shuffler {
  Seeds NextSeeds(RunContext& run) {
    if (seeds.first == 0 && seeds.second == 0) seeds = {run.pass().seed, run.NextSerial()};
    if (!reshuffles) return seeds;
    const uint64_t pass = run.pass().epoch + passes++;
    return {RandomWord(seeds, 2 * pass), RandomWord(seeds, 2 * pass + 1)};
  }

  Seeds seeds;
  bool reshuffles = true;
  uint64_t passes = 0;
};

using Buffer = std::deque<std::pair<Element, Reservation>>;

// Fills `buffer` as it is after `draws` elements have been drawn, during which it stayed full.
// Replays the draws on the elements' indices, and reads `input` only from the oldest that is still
// there.
absl::StatusOr<Iterator> RestoreBuffer(RunContext& run, const Stage& input, Seeds seeds,
                                       int64_t size, int64_t draws, Buffer& buffer) {
  TY_ASSIGN_OR_RETURN(const Reservation scratch,
                      run.allocator().Reserve(SaturatingProduct(size, 128)));
  std::deque<int64_t> indices(size - 1);
  std::iota(indices.begin(), indices.end(), 0);
  for (int64_t draw = 0; draw < draws; ++draw) {
    if (draw % 1024 == 0 && !run.MayGoOn()) return run.status();
    indices.push_back(size - 1 + draw);
    std::swap(indices[RandomWord(seeds, draw) % size], indices.front());
    indices.pop_front();
  }
  std::vector<std::pair<int64_t, size_t>> places;
  for (const int64_t index : indices) places.emplace_back(index, places.size());
  std::ranges::sort(places);
  const int64_t end = size - 1 + draws;
  int64_t index = places.empty() ? end : places.front().first;
  Iterator source = input.StartAfter(run, index);
  buffer.resize(places.size());
  auto wanted = places.begin();
  for (Element element; index < end && source.Next(element); ++index) {
    if (wanted == places.end() || wanted->first != index) continue;
    TY_ASSIGN_OR_RETURN(Reservation room, run.allocator().Reserve(ElementOverhead(element)));
    buffer[wanted++->second] = {std::exchange(element, {}), std::move(room)};
  }
  if (index < end) buffer.clear();
  return source;
}

// Shuffles through a buffer of `size` elements. A negative `size` buffers the whole input.
Iterator Shuffle(RunContext& run, StagePtr input, int64_t size, std::shared_ptr<Shuffler> shuffler,
                 int64_t skip) {
  const Seeds seeds = shuffler->NextSeeds(run);
  // The input has at least `skip` elements, so the buffer is full for all but `size` of those
  // draws.
  int64_t draw = size > 0 && skip > size ? skip - size : 0;
  Buffer buffer;
  Iterator source;
  if (draw == 0) {
    source = input->start(run);
  } else {
    TY_ASSIGN_OR_FAIL(source,
                      Annotate(RestoreBuffer(run, *input, seeds, size, draw, buffer), "shuffle"));
  }
  for (Element element; run.status().ok(); ++draw) {
    while (std::ssize(buffer) != size && source.Next(element)) {
      TY_ASSIGN_OR_FAIL(Reservation room,
                        Annotate(run.allocator().Reserve(ElementOverhead(element)), "shuffle"));
      buffer.emplace_back(std::exchange(element, {}), std::move(room));
    }
    if (buffer.empty()) co_return;
    if (const size_t place = RandomWord(seeds, draw) % buffer.size(); place != 0)
      std::swap(buffer[place], buffer.front());
    element = std::move(buffer.front().first);
    buffer.pop_front();
    if (draw >= skip) co_yield element;
  }
}

StagePtr BuildShuffle(StageArguments& args) {
  constexpr int64_t kEverything = -2;
  const StagePtr input = args.Input();
  const int64_t size = args.Integer("buffer_size");
  if (size < 1 && size != kEverything)
    args.Refuse(Invalid("buffer_size must be positive, got %d", size));
  if (size == kEverything && input->cardinality == Stage::kInfinite)
    args.Refuse(Invalid("an endless input cannot be shuffled whole"));
  const Seeds seeds = {static_cast<uint64_t>(args.Integer("seed")),
                       static_cast<uint64_t>(args.Integer("seed2"))};
  const Shuffler shuffler = {seeds, args.FlagAttr("reshuffle_each_iteration", true)};
  return MakeResumableStage(input->resume != nullptr, input->cardinality, Shuffle, input, size,
                            std::make_shared<Shuffler>(shuffler));
}
TY_REGISTER_STAGE({"ShuffleDataset", "ShuffleDatasetV3"}, {BuildShuffle});

// Yields an int64[2] for each element without end, which seeds one of the stateless random ops.
// They differ with each epoch, and each time that such a stage starts, as in a repeat or a
// flat_map.
Iterator RandomSeeds(RunContext& run, std::optional<uint64_t> seed, int64_t index) {
  const Philox::Words words = Philox{seed.value_or(run.pass().seed),
                                     static_cast<uint64_t>(run.pass().epoch), run.NextSerial()}
                                  .Block();
  for (Element element;; ++index) {
    element = {Tensor::Vector<int64_t>(
        {static_cast<int64_t>(uint64_t{words[0]} << 32 | words[1]), index})};
    co_yield element;
  }
}
StagePtr BuildRandomSeeds(StageArguments& args) {
  const std::vector<int64_t> seed = args.Integers("seed", 1);
  return MakeResumableStage(true, Stage::kInfinite, RandomSeeds,
                            seed.empty() ? std::nullopt : std::optional<uint64_t>(seed[0]));
}
TY_REGISTER_STAGE({"RandomSeedsDataset"}, {BuildRandomSeeds});

}  // namespace
}  // namespace tensoryard
