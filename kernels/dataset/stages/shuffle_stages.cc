// Shuffling, in TensorFlow's order for the same seeds.
#include <deque>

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

// Shuffles through a buffer of `size` elements. A negative `size` buffers the whole input.
Iterator Shuffle(RunContext& run, StagePtr input, int64_t size,
                 std::shared_ptr<Shuffler> shuffler) {
  const Seeds seeds = shuffler->NextSeeds(run);
  Iterator source = input->start(run);
  std::deque<std::pair<Element, Reservation>> buffer;
  Element element;
  for (uint64_t draw = 0;; ++draw) {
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
    co_yield element;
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
  return MakeStage(input->cardinality, Shuffle, input, size, std::make_shared<Shuffler>(shuffler));
}
TY_REGISTER_STAGE({"ShuffleDataset", "ShuffleDatasetV3"}, {BuildShuffle});

}  // namespace
}  // namespace tensoryard
