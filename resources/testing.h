// Blocking wrappers around the manager, for tests.
#pragma once

#include <memory>
#include <utility>

#include "resources/await.h"
#include "resources/resource_manager.h"
#include "tensor/testing.h"

namespace tensoryard {

class ResourceTest : public testing::Test {
 protected:
  static constexpr int64_t kMemoryLimit = 256 << 20;

  // Whatever a test did, all of its memory must be back in the end.
  void TearDown() override {
    manager_.reset();
    EXPECT_EQ(budget_.used(), 0);
  }

  absl::Status Commit(absl::StatusOr<Write> write) {
    if (!write.ok()) return write.status();
    return Await<absl::Status>(
        [&](auto done) { manager_->committer().Submit(*std::move(write), {}, done); });
  }

  MemoryBudget budget_{kMemoryLimit};
  const Allocator allocator_{.budget = &budget_};
  std::unique_ptr<ResourceManager> manager_ = std::make_unique<ResourceManager>(budget_, 2);
};

}  // namespace tensoryard
