#include "server/cluster/routing/placement.h"

#include <map>

#include "kernels/executor.h"
#include "resources/testing.h"

namespace tensoryard::cluster {
namespace {

using Kind = Placement::Kind;

class PlacementTest : public ResourceTest {
 protected:
  static OpCall CallOf(const std::string& op, const std::map<std::string, OpCall::Input>& inputs) {
    OpCall call(*FindOp(op).value(), op);
    for (const auto& [name, input] : inputs) EXPECT_OK(call.SetInput(name, input, {}));
    return call;
  }

  Handle OpenTable(const std::string& name, bool is_sharded) {
    OpCall call = CallOf("OpenTable", {});
    EXPECT_OK(call.SetAttr("container", std::string("c")));
    EXPECT_OK(call.SetAttr("shared_name", name));
    EXPECT_OK(call.SetAttr("key_dtype", DType::kInt64));
    EXPECT_OK(call.SetAttr("value_dtype", DType::kFloat32));
    EXPECT_OK(call.SetAttr("sharded", is_sharded));
    EXPECT_OK(Await<OpListResult>([&](const auto& done) {
                Execute(*manager_, {.access = Access::Unrestricted(), .calls = {call}}, done);
              }).status);
    return {"c", name, "table"};
  }

  Placement Place(const std::string& op, const std::map<std::string, OpCall::Input>& inputs) {
    return Placement::Of(CallOf(op, inputs), *manager_);
  }

  const Tensor keys_ = Ints({1, 2, 3});
};

TEST_F(PlacementTest, AnOpOnAWholeResourceRunsInTheHashSlotOfItsName) {
  const Handle table = OpenTable("t", /*is_sharded=*/false);
  const Placement placement = Place("TableContains", {{"table_handle", table}, {"keys", keys_}});
  EXPECT_EQ(placement.kind, Kind::kWhole);
  EXPECT_EQ(placement.hash_slots, OneHashSlot(HashSlotOfName(table)));
}

TEST_F(PlacementTest, AnOpOnAShardedTableRunsWhereItsKeysOrAllRowsAre) {
  const Handle table = OpenTable("t", /*is_sharded=*/true);
  const Placement keyed = Place("TableContains", {{"table_handle", table}, {"keys", keys_}});
  EXPECT_EQ(keyed.kind, Kind::kKeys);
  EXPECT_EQ(keyed.hash_slots, KeySplit::Of(keys_, 0)->hash_slots());
  EXPECT_EQ(Place("LookupTableSizeV2", {{"table_handle", table}}).hash_slots, AllHashSlots());
  EXPECT_EQ(Place("DestroyResourceOp", {{"resource", table}}).kind, Kind::kSwap);
}

TEST_F(PlacementTest, ArgumentsThatTheKernelWillRefuseAreNotDivided) {
  const Handle table = OpenTable("t", /*is_sharded=*/true);
  const auto insert = [&](const Tensor& values) {
    return Place("LookupTableInsertV2",
                 {{"table_handle", table}, {"keys", keys_}, {"values", values}});
  };
  EXPECT_TRUE(insert(Floats({1, 2, 3})).keys.has_value());
  EXPECT_FALSE(insert(Floats({1, 2})).keys.has_value());
}

TEST_F(PlacementTest, APrivateResourceTiesItsOpToThisDaemon) {
  const Handle own = {.container = "c", .name = "v", .scope = 7};
  EXPECT_TRUE(Place("DestroyResourceOp", {{"resource", own}}).is_bound_here);
}

}  // namespace
}  // namespace tensoryard::cluster
