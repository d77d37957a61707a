#include "resources/resource_manager.h"

#include <atomic>
#include <chrono>
#include <set>
#include <thread>

#include "resources/model/model.h"
#include "resources/quantiles/quantile_stream.h"
#include "resources/replay/replay_buffer.h"
#include "resources/staging/staging_map.h"
#include "resources/table/table.h"
#include "resources/testing.h"
#include "resources/variable/variable.h"

namespace tensoryard {
namespace {

using Opened = absl::StatusOr<ResourceManager::Opened>;

absl::StatusOr<std::shared_ptr<Resource>> Make(const Handle& handle, WritePlan& plan) {
  if (handle.kind == Variable::kKind) return Variable::Create(handle, Ints({1}), plan);
  if (handle.kind == Table::kKind) return Table::Create(handle, {}, *plan.allocator().budget);
  if (handle.kind == QuantileStream::kKind)
    return QuantileStream::Create(handle, {0.1, 1}, plan.allocator());
  if (handle.kind == Model::kKind) return Model::Create(handle, /*keep=*/1, plan.allocator());
  if (handle.kind == ReplayBuffer::kKind)
    return ReplayBuffer::Create(handle, {.dtypes = {DType::kInt64}, .capacity = 1},
                                plan.allocator());
  return StagingMap::Create(handle, {{DType::kInt64}}, plan.allocator());
}

// Leaves the resource with a size of 1, however often it is repeated.
absl::StatusOr<Write> Touch(Resource& resource) {
  if (auto* table = dynamic_cast<Table*>(&resource)) return table->Insert(Ints({1}), Floats({1}));
  if (auto* map = dynamic_cast<StagingMap*>(&resource)) {
    return map->Put({1, {0}, {Ints({1})}, StagingMap::OnRepeat::kKeepOld});
  }
  if (auto* stream = dynamic_cast<QuantileStream*>(&resource)) {
    return stream->Add({.batches = {{.nan_count = 1}}}, "part", [](bool, WritePlan&) {});
  }
  if (auto* model = dynamic_cast<Model*>(&resource))
    return model->Publish(ModelLayout::Of(EncodeTexts({}), {}), 0, {}, [](const auto&, auto&) {});
  if (auto* buffer = dynamic_cast<ReplayBuffer*>(&resource))
    return buffer->Add({Ints({1})}, std::nullopt, [](int64_t, WritePlan&) {});
  return static_cast<Variable&>(resource).Update(BinaryOp::kAdd, Ints({1}));
}

// What must hold for every kind. A new kind joins the list at the end of this file.
class ManagerTest : public ResourceTest, public testing::WithParamInterface<std::string> {
 protected:
  Handle Name(const std::string& name, const std::string& container = "c") {
    return {container, name, GetParam()};
  }
  Opened Open(const Handle& handle) {
    return Await<Opened>([&](const auto& done) { manager_->FindOrCreate(handle, Make, {}, done); });
  }
  Handle Draft(const Handle& destination, uint64_t scope) {
    return Await<Opened>(
               [&](const auto& done) { manager_->CreateDraft(destination, scope, Make, {}, done); })
        .value()
        .entry->handle;
  }
  Opened Publish(const Handle& draft, bool keep_existing = false) {
    return Await<Opened>(
        [&](const auto& done) { manager_->CommitDraft(draft, keep_existing, {}, done); });
  }
  absl::StatusOr<int64_t> Delete(const Handle& handle) {
    return Await<absl::StatusOr<int64_t>>(
        [&](const auto& done) { manager_->Delete(handle, {}, done); });
  }
};

TEST_P(ManagerTest, RacingCreatorsGetOneResource) {
  for (int round = 0; round < 20; ++round) {
    std::vector<std::future<Opened>> racers(8);
    for (auto& racer : racers) {
      racer = std::async(std::launch::async, [&] { return Open(Name(std::to_string(round))); });
    }
    std::set<std::shared_ptr<Resource>> resources;
    int created = 0;
    for (auto& racer : racers) {
      const auto opened = racer.get().value();
      resources.insert(opened.entry->resource);
      created += opened.created ? 1 : 0;
    }
    EXPECT_EQ(resources.size(), 1);
    EXPECT_EQ(created, 1);
  }
}

TEST_P(ManagerTest, APinnedHandleFollowsAnImportButNotARecreation) {
  const Handle pinned = Open(Name("a"))->entry->handle;
  const auto imported = Publish(Draft(pinned, manager_->OpenScope()))->entry->resource;
  EXPECT_EQ(manager_->FindEntry(pinned).value()->resource, imported);

  const Handle late_draft = Draft(pinned, manager_->OpenScope());
  ASSERT_OK(Delete(Name("a")));
  EXPECT_FAILS(Open(pinned), kNotFound, "\"c/a\" does not exist");
  ASSERT_OK(Open(Name("a")));
  EXPECT_FAILS(manager_->FindEntry(pinned), kNotFound, "was deleted");
  EXPECT_FAILS(Publish(late_draft), kNotFound, "was deleted");
}

TEST_P(ManagerTest, ADraftIsHiddenAndGoesWithItsScope) {
  const uint64_t scope = manager_->OpenScope();
  const Handle draft = Draft(Name("a"), scope);
  EXPECT_THAT(manager_->ListResources(*Access::Unrestricted(), "", {}, 10), testing::IsEmpty());
  EXPECT_THAT(manager_->ListContainers(*Access::Unrestricted(), "", 10), testing::IsEmpty());
  manager_->CloseScope(scope);
  EXPECT_FAILS(Publish(draft), kNotFound, "draft");
  // Closing does not wait, and frees on a thread that may run beside the next write.
  const Instant give_up = Now() + std::chrono::seconds(10);
  while (budget_.used() != 0 && Now() < give_up) std::this_thread::yield();
  EXPECT_EQ(budget_.used(), 0);
  EXPECT_FAILS(Open({"c", "x", GetParam(), 0, scope}), kFailedPrecondition, "not open");
}

TEST_P(ManagerTest, ADraftCanYieldToWhatIsThere) {
  const auto first = Open(Name("a"))->entry->resource;
  EXPECT_EQ(Publish(Draft(Name("a"), manager_->OpenScope()), true)->entry->resource, first);
  EXPECT_FAILS(Publish(Name("a")), kInvalidArgument, "expected a draft");
}

TEST_P(ManagerTest, ListingsResumeAfterANameAndResetTakesOneContainer) {
  for (const Handle& name : {Name("b"), Name("a"), Name("a", "c/d"), Name("z", "b")}) {
    ASSERT_OK(Open(name));
  }
  const std::vector<ResourceInfo> rest =
      manager_->ListResources(*Access::Unrestricted(), "c", Name("a"), 10);
  ASSERT_EQ(rest.size(), 1);
  EXPECT_EQ(rest[0].handle.name, "b");
  const std::vector<ContainerInfo> containers =
      manager_->ListContainers(*Access::Unrestricted(), "b", 1);
  ASSERT_EQ(containers.size(), 1);
  EXPECT_EQ(containers[0].resource_count, 2);

  EXPECT_EQ(*Await<absl::StatusOr<int64_t>>(
                [&](const auto& done) { manager_->ResetContainer("c", {}, done); }),
            2);
  EXPECT_EQ(manager_->ListResources(*Access::Unrestricted(), "", {}, 10).size(), 2);
}

TEST_P(ManagerTest, DeletingDuringOpsIsSafe) {
  std::atomic<int> writes = 0;
  std::vector<std::jthread> users;
  for (int i = 0; i < 3; ++i) {
    users.emplace_back([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const auto resource = Open(Name("a")).value().entry->resource;
        EXPECT_OK(Commit(Touch(*resource)));
        EXPECT_EQ(resource->Describe().size, 1);
        ++writes;
      }
    });
  }
  for (int deletions = 0; deletions < 50 || writes < 200;)
    deletions += Delete(Name("a")).value_or(0);
}

INSTANTIATE_TEST_SUITE_P(Kinds, ManagerTest,
                         testing::Values("table", "variable", "ordered_map", "unordered_map",
                                         "quantile_stream", "model", "replay_buffer"));

}  // namespace
}  // namespace tensoryard
