#include "server/cluster/membership/state.h"

#include <random>

#include "tensor/testing.h"

namespace tensoryard::cluster {
namespace {

// Gives its session.
uint64_t Join(State& state, const std::string& shard) {
  const uint64_t id = state.members.empty() ? 1 : state.members.rbegin()->first + 1;
  state::Member& member = state.members[id];
  member.set_id(id);
  member.set_run(id);
  member.set_session(id);
  member.set_shard(shard);
  member.set_address(shard + ":" + std::to_string(id));
  if (state.PrimaryOf(shard) == nullptr) {
    state.shards[shard].set_primary(id);
    state.shards[shard].set_term(state.TermOf(shard) + 1);
    *state.shards[shard].add_in_sync() = CopyOf(member);
  }
  return id;
}

// Gives how many slots have moved.
size_t CarryOutPlan(State& state) {
  size_t moved = 0;
  for (auto& [name, shard] : state.shards) {
    for (state::Move move; !(move = NextMove(state, name, 64)).from().empty();) {
      moved += HashSlotsFromBytes(move.slots())->count();
      *state.hash_slots.mutable_move() = move;
      CompleteMove(state);
      state.shards.at(move.from()).set_has_leftovers(false);
    }
  }
  return moved;
}

TEST(StateTest, AnyChangeOfShardsEndsEvenAndNoShardBothGivesAndTakes) {
  std::mt19937 random(1);
  State state;
  Join(state, "0");
  ASSERT_OK(Assign(state));
  for (int round = 0; round < 60; ++round) {
    v1::RebalanceRequest request;
    const std::string name = std::to_string(1 + random() % 9);
    if (!state.shards.contains(name)) {
      Join(state, name);
    } else {
      *(state.shards[name].drained() ? request.add_include() : request.add_drain()) = name;
    }
    const State before = state;
    ASSERT_OK(Rebalance(request, state));
    const size_t moved = CarryOutPlan(state);

    const auto takers = std::ranges::count(state.shards, false,
                                           [](const auto& each) { return each.second.drained(); });
    size_t gained = 0;
    for (const auto& [each, shard] : state.shards) {
      const size_t count = state.HashSlotsOf(each).count();
      const double share =
          shard.drained() ? 0 : double{kHashSlotCount} / static_cast<double>(takers);
      ASSERT_LT(std::abs(static_cast<double>(count) - share), 1) << each;
      gained += count - std::min(count, before.HashSlotsOf(each).count());
    }
    ASSERT_EQ(moved, gained);
    ASSERT_EQ(Describe(View(state, 1, 1)).activity(), "");
  }
}

TEST(StateTest, AMoveAndAnOpenHoldEndWithATermAndACommittedHoldDoesNot) {
  State state;
  const uint64_t first = Join(state, "a");
  ASSERT_OK(Assign(state));
  const uint64_t second = Join(state, "b");
  ASSERT_OK(Rebalance({}, state));
  *state.hash_slots.mutable_move() = NextMove(state, "b", 1);
  for (const auto stage : {state::Hold::OPEN, state::Hold::COMMITTED}) {
    state::Hold& hold = *state.generation.add_holds();
    hold.set_stage(stage);
    hold.set_session(second);
    (*hold.mutable_shards())["a"] = 1;
  }
  EXPECT_FALSE(Tidy(state));

  state.members.erase(first);
  Join(state, "a");
  EXPECT_TRUE(Tidy(state));
  EXPECT_FALSE(state.hash_slots.has_move());
  EXPECT_TRUE(state.shards["b"].has_leftovers());
  EXPECT_TRUE(state.HashSlotsOf("a").all());
  ASSERT_EQ(state.generation.holds_size(), 1);
  EXPECT_EQ(state.generation.holds(0).stage(), state::Hold::COMMITTED);
}

}  // namespace
}  // namespace tensoryard::cluster
