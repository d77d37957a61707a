#include "resources/dataset/job.h"

#include <array>
#include <bitset>
#include <random>

#include "gtest/gtest.h"

namespace tensoryard {
namespace {

constexpr int64_t kSize = 48;
using Model = std::bitset<kSize + 1>;  // The last is never set.

void ExpectEqual(const IndexSet& set, const Model& model) {
  EXPECT_EQ(set.count(), model.count());
  EXPECT_EQ(set.runs().size(), (model & ~(model << 1)).count());
  for (int64_t index = kSize, absent = kSize; index >= 0; --index) {
    if (!model[index]) absent = index;
    EXPECT_EQ(set.NextAbsent(index), absent);
  }
}

IndexSet ToSet(const Model& model) {
  IndexSet set;
  for (int64_t index = 0; index < kSize; ++index) {
    if (model[index]) set.Add(index, index + 1);
  }
  return set;
}

TEST(IndexSetTest, AgreesWithABitSet) {
  std::mt19937 random(1);
  IndexSet set;
  Model model;
  for (int step = 0; step < 3000 && !HasFailure(); ++step) {
    const auto first = static_cast<int64_t>(random() % kSize);
    const int64_t end = std::min<int64_t>(kSize, first + static_cast<int64_t>(random() % 12));
    const bool adds = random() % 2 == 0;
    adds ? set.Add(first, end) : set.Remove(first, end);
    for (int64_t index = first; index < end; ++index) model[index] = adds;
    ExpectEqual(set, model);
  }
}

TEST(JobTest, AnIndexIsFreeLeasedOrAcknowledged) {
  std::mt19937_64 random(1);
  const auto some = [&] { return Model(random() & random() & ((1ULL << kSize) - 1)); };
  Job job;
  Model done;
  std::array<Model, 3> held;
  for (int step = 0; step < 2000 && !HasFailure(); ++step) {
    const size_t reader = random() % held.size();
    Model& mine = held.at(reader);
    const Model acknowledged = mine & some();
    done |= acknowledged;
    mine.reset();
    mine = some() & ~(done | held[0] | held[1] | held[2]);
    ReaderLeases reader_leases;
    if (mine.any()) reader_leases.leases[step] = ToSet(mine);
    job.Apply({.length = kSize,
               .acknowledged = ToSet(acknowledged),
               .reader = static_cast<int64_t>(reader),
               .reader_leases = reader_leases});

    const Model leased = held[0] | held[1] | held[2];
    ExpectEqual(job.acknowledged, done);
    ExpectEqual(job.leased, leased);
    EXPECT_EQ(job.NextFree(0, ToSet(mine)), ToSet((done | leased) & ~mine).NextAbsent(0));
    EXPECT_EQ(job.is_finished(), done.count() == kSize);
    if (!job.is_finished()) continue;
    job.Apply({.starts = Pass{job.pass.epoch + 1}});
    done.reset();
  }
  EXPECT_GT(job.pass.epoch, 0);
}

}  // namespace
}  // namespace tensoryard
