#include "server/cluster/core/admission.h"

#include <future>

#include "server/cluster/core/testing.h"

namespace tensoryard::cluster {
namespace {

class AdmissionTest : public ClusterTest {
 protected:
  // The hash slot number `index` among those of `shard`.
  HashSlotSet OneOf(const std::string& shard, int index = 0) const {
    const HashSlotSet all = HashSlotsOf(shard);
    int hash_slot = 0;
    while (!all[hash_slot] || index-- > 0) ++hash_slot;
    return OneHashSlot(hash_slot);
  }

  absl::StatusOr<Admission::PermitPtr> Enter(const HashSlotSet& hash_slots,
                                             std::shared_ptr<Cancellation> wait = nullptr) {
    return a_.admission.Enter(
        {.hash_slots = hash_slots, .container = "c", .name = "t", .wait = std::move(wait)});
  }

  static bool IsBlocked(const std::future<void>& call) {
    return call.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout;
  }
};

TEST_F(AdmissionTest, OnlyAPrimaryAdmitsAndOnlyForItsOwnHashSlots) {
  EXPECT_OK(Enter(HashSlotsOf("a")));
  EXPECT_FAILS(Enter(OneOf("a") | OneOf("b")), kUnavailable, "does not own");
  EXPECT_FAILS(Join("a").admission.Enter({.hash_slots = OneOf("a")}), kUnavailable,
               "is not its primary");
}

TEST_F(AdmissionTest, AnOpThatOutlastsItsTermIsDiscardedEvenIfTheDaemonLeadsAgain) {
  const Admission::PermitPtr permit = Enter(OneOf("a")).value();
  EXPECT_OK(permit->Check(absl::OkStatus()));
  Join("a").Lead();
  ASSERT_OK(a_.directory.Refresh());
  EXPECT_FAILS(Enter(OneOf("a")), kUnavailable, "is not its primary");
  a_.Lead();
  EXPECT_OK(Enter(OneOf("a")));
  EXPECT_FAILS(permit->Check(absl::OkStatus()), kUnavailable, "lost its lease or its term");
}

TEST_F(AdmissionTest, AnOpThatOutlastsTheLeaseIsDiscarded) {
  const Admission::PermitPtr permit = Enter(OneOf("a")).value();
  a_.directory.Stop();
  EXPECT_FAILS(permit->Check(absl::OkStatus()), kUnavailable, "lost its lease or its term");
  EXPECT_FAILS(Enter(OneOf("a")), kUnavailable, "has no lease");
}

TEST_F(AdmissionTest, AFreezeRecallsAndAwaitsOnlyThePermitsOfTheMovingHashSlots) {
  const auto moving_wait = std::make_shared<Cancellation>();
  const auto other_wait = std::make_shared<Cancellation>();
  Admission::PermitPtr moving = Enter(OneOf("a"), moving_wait).value();
  const Admission::PermitPtr other = Enter(OneOf("a", 1), other_wait).value();
  const state::Move move = StartMove(OneOf("a"));
  std::future<void> freeze = std::async(std::launch::async, [&] { a_.admission.Freeze(move); });
  while (moving_wait->Check().ok()) std::this_thread::yield();
  EXPECT_TRUE(IsBlocked(freeze));
  EXPECT_FAILS(Enter(OneOf("a")), kUnavailable, "is handing");
  EXPECT_EQ(a_.admission.Enter({.takes_all_hash_slots = true}).value()->hash_slots,
            HashSlotsOf("a") & ~OneOf("a"));
  // A wait that the freeze cut short is retried at the new owner. One that had its result keeps it.
  EXPECT_FAILS(moving->Check(absl::CancelledError()), kUnavailable, "is being handed");
  EXPECT_OK(moving->Check(absl::OkStatus()));
  moving.reset();
  freeze.get();
  EXPECT_OK(other_wait->Check());
}

TEST_F(AdmissionTest, TheEndOfAMoveEndsItsFreeze) {
  const HashSlotSet moving = OneOf("a");
  const state::Move aborted = StartMove(moving);
  a_.admission.Freeze(aborted);
  a_.Change([](State& state) { AbortMove(state, "a test"); });
  EXPECT_OK(Enter(moving));
  a_.admission.Freeze(aborted);
  EXPECT_OK(Enter(moving));

  const uint64_t epoch = a_.admission.epoch();
  a_.admission.Freeze(StartMove(moving));
  a_.Change(CompleteMove);
  EXPECT_FAILS(Enter(moving), kUnavailable, "does not own");
  EXPECT_FAILS(a_.admission.Enter({.hash_slots = OneOf("a"), .epoch = epoch}), kUnavailable,
               "is committing");
}

TEST_F(AdmissionTest, ASwapClosesItsTableAndReadsOfTheWholeContainer) {
  a_.Change([](State& state) {
    state::Hold& hold = *state.generation.add_holds();
    hold.set_container("c");
    hold.set_table("t");
    hold.set_stage(state::Hold::CLOSING);
    (*hold.mutable_shards())["a"] = {};
  });
  EXPECT_FAILS(Enter(OneOf("a")), kUnavailable, "is committing");
  EXPECT_FAILS(a_.admission.Enter({.container = "c"}), kUnavailable, "is committing");
  EXPECT_OK(a_.admission.Enter({.container = "c", .name = "other"}));
  EXPECT_OK(a_.admission.Enter({.container = "other", .name = "t"}));
  a_.Change([](State& state) { state.generation.clear_holds(); });
  EXPECT_OK(Enter(OneOf("a")));
}

TEST_F(AdmissionTest, DrainAwaitsShortOpsAndCloseRecallsLongOnes) {
  const auto wait = std::make_shared<Cancellation>();
  Admission::PermitPtr long_op = Enter(OneOf("a"), wait).value();
  Admission::PermitPtr short_op = Enter(OneOf("a")).value();
  std::future<void> drain = std::async(std::launch::async, [&] { a_.admission.Drain(); });
  EXPECT_TRUE(IsBlocked(drain));
  short_op.reset();
  drain.get();
  EXPECT_OK(wait->Check());

  a_.admission.Close();
  EXPECT_TRUE(absl::IsCancelled(wait->Check()));
  std::future<void> all = std::async(std::launch::async, [&] { a_.admission.AwaitAllPermits(); });
  EXPECT_TRUE(IsBlocked(all));
  long_op.reset();
}

}  // namespace
}  // namespace tensoryard::cluster
