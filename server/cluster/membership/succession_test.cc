#include "server/cluster/membership/succession.h"

#include <random>

#include "server/cluster/membership/versions.h"
#include "tensor/testing.h"

namespace tensoryard::cluster {
namespace {

using ::testing::HasSubstr;

state::Position At(uint64_t term, uint64_t last_write) {
  state::Position position;
  position.set_term(term);
  position.set_last_write(last_write);
  return position;
}

// A shard "a" whose daemons 1 and 2 are in sync in term 1, with 1 as the primary.
class SuccessionTest : public ::testing::Test {
 protected:
  SuccessionTest() {
    *shard().add_in_sync() = CopyOf(Start(1, At(0, 0)));
    BeginTerm(state_, state_.members[1]);
    *shard().add_in_sync() = CopyOf(Start(2, At(1, 0)));
  }

  state::Shard& shard() { return state_.shards["a"]; }

  state::Member& Start(uint64_t id, const state::Position& position) {
    state::Member& member = state_.members[id];
    member.set_id(id);
    member.set_run(++runs_);
    member.set_session(runs_);
    member.set_shard("a");
    member.set_address(std::to_string(id));
    *member.mutable_position() = position;
    member.set_resource_count(position.last_write() > 0 ? 1 : 0);
    return member;
  }

  absl::Status PromoteDaemon(uint64_t id, const std::string& accept_loss = "") {
    v1::PromoteRequest request;
    request.set_address(std::to_string(id));
    request.set_accept_loss(accept_loss);
    return Promote(request, state_);
  }

  State state_;
  uint64_t runs_ = 0;
};

TEST_F(SuccessionTest, AfterARestartTheCopyThatHoldsMostLeadsOnceAllAreThere) {
  state_.members.clear();
  EXPECT_FALSE(MayLead(state_, Start(2, At(1, 1000))));
  EXPECT_THAT(ExplainVacancy(state_, "a"), HasSubstr("the daemon at 1 is down"));
  EXPECT_FALSE(MayLead(state_, Start(1, At(1, 10))));
  EXPECT_TRUE(MayLead(state_, state_.members[2]));
}

TEST_F(SuccessionTest, NoCopyBelowTheFloorLeads) {
  state_.floors["a"] = At(1, 500);
  Start(1, At(1, 10));
  Start(2, At(1, 20));
  EXPECT_FALSE(MayLead(state_, state_.members[1]) || MayLead(state_, state_.members[2]));
  EXPECT_THAT(ExplainVacancy(state_, "a"), HasSubstr("`cluster promote 2`"));
}

TEST_F(SuccessionTest, FoldersOfUnknownAgeGoOnByThemselvesOnlyIfTheyAgree) {
  shard().clear_terms();
  Start(1, At(0, 1)).set_contents(5);
  Start(2, At(0, 1)).set_contents(7);
  EXPECT_THAT(ExplainVacancy(state_, "a"), HasSubstr("at 1 and 2 differ"));
  EXPECT_FAILS(PromoteDaemon(1), kFailedPrecondition, "2 would drop its 1 resource of unknown age");
  state_.members[2].set_contents(5);
  ASSERT_TRUE(MayLead(state_, state_.members[1]));
  BeginTerm(state_, state_.members[1]);
  EXPECT_TRUE(MayDrop(shard(), 2, At(0, 1), /*contents=*/5));
  EXPECT_FALSE(MayDrop(shard(), 3, At(0, 1), /*contents=*/7));
}

TEST_F(SuccessionTest, OnlyATakeoverShowsThatLaterWritesWereNotAcknowledged) {
  state_.members.erase(1);
  *state_.members[2].mutable_position() = At(1, 100);
  BeginTerm(state_, state_.members[2]);
  EXPECT_TRUE(MayDrop(shard(), 1, At(1, 101)));

  BeginTerm(state_, Start(2, At(2, 150)));
  EXPECT_TRUE(MayDrop(shard(), 1, At(1, 101)));
  EXPECT_TRUE(MayDrop(shard(), 3, At(2, 150)));
  EXPECT_FALSE(MayDrop(shard(), 3, At(2, 151)));
}

TEST_F(SuccessionTest, PromotingTheLesserCopyTakesTheCodeOfWhatItLoses) {
  state_.members.clear();
  Start(2, At(1, 1000));
  Start(3, At(0, 0));
  const absl::Status refusal = PromoteDaemon(3);
  EXPECT_FAILS(refusal, kFailedPrecondition, "2 would drop its 1 resource up to write 1000");
  EXPECT_FALSE(PromoteDaemon(3, "yes").ok());
  ASSERT_OK(PromoteDaemon(3, std::string(refusal.message().substr(refusal.message().size() - 6))));
  BeginTerm(state_, state_.members[3]);
  EXPECT_TRUE(MayDrop(shard(), 2, At(1, 1000)));
  // Nobody was shown what the daemon that is down holds.
  EXPECT_FALSE(MayDrop(shard(), 1, At(1, 1000)));
}

// Promotes copies from anywhere in the shard's past, and compares with the writes that each holds.
TEST_F(SuccessionTest, ACopyMayBeDroppedExactlyIfThePrimaryHasAllItsWrites) {
  struct Copy {
    state::Position position;
    std::vector<int> writes;
  };
  std::mt19937 random(1);
  std::vector<Copy> copies = {{At(1, 0)}};
  for (int round = 0, next_write = 0; round < 30; ++round) {
    Copy primary = copies[random() % copies.size()];
    BeginTerm(state_, Start(1, primary.position));
    primary.position.set_term(shard().term());
    for (int writes = static_cast<int>(random() % 3); writes >= 0; --writes) {
      copies.push_back(primary);
      if (writes == 0) break;
      primary.writes.push_back(++next_write);
      primary.position.set_last_write(primary.writes.size());
    }
    for (const Copy& copy : copies) {
      ASSERT_EQ(MayDrop(shard(), 2, copy.position),
                std::ranges::includes(primary.writes, copy.writes))
          << copy.position.ShortDebugString() << " in " << shard().ShortDebugString();
    }
  }
}

TEST(VersionsTest, AStateThatForkedEarlierNeverIncludesALaterOne) {
  state::Identity snapshot;
  AddVersion(snapshot, 1, 0);
  state::Identity latest = snapshot;
  AddVersion(latest, 2, 0);
  const state::Version seen = VersionOf(latest, 0);

  state::Identity fork = snapshot;
  for (int i = 0; i < 1000; ++i) AddVersion(fork, 3 + i % 100, 0);
  EXPECT_FALSE(Includes(fork, INT32_MAX, seen));

  MergeHistory(latest, fork);
  AddVersion(latest, 2, 0);
  EXPECT_TRUE(Includes(latest, 0, VersionOf(fork, 0)));
  for (int run = 1000; run < 2000; ++run) AddVersion(latest, run, 0);
  EXPECT_TRUE(Includes(latest, 0, seen));
}

}  // namespace
}  // namespace tensoryard::cluster
