// A test fixture with a ResourceManager, and blocking helpers that write to and copy resources.
#pragma once

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "base/await.h"
#include "resources/resource_manager.h"
#include "tensor/testing.h"

namespace tensoryard {

class ResourceTest : public testing::Test {
 protected:
  static constexpr int64_t kMemoryLimit = 256 << 20;

  // Checks that the test has returned all of its memory to the budget.
  void TearDown() override {
    manager_.reset();
    EXPECT_EQ(budget_.used(), 0);
  }

  absl::Status Commit(absl::StatusOr<Write> write) {
    if (!write.ok()) return write.status();
    return Await<absl::Status>(
        [&](const auto& done) { manager_->committer().Submit(*std::move(write), {}, done); });
  }

  std::vector<Encoded> Pages(const Resource& resource, int64_t page_bytes) {
    std::vector<Encoded> pages;
    const Resource::PageReader next = resource.StartDump().next_page;
    while (auto page = next(page_bytes, allocator_).value()) pages.push_back(*std::move(page));
    return pages;
  }

  // Makes a resource with the spec of `like` and fills it from `pages`, as a restore would.
  absl::StatusOr<std::shared_ptr<Resource>> Rebuild(const Resource& like,
                                                    const std::vector<Encoded>& pages) {
    TY_ASSIGN_OR_RETURN(auto copy,
                        Resource::FromSpec(like.handle(), NewId(), like.EncodeSpec(), allocator_));
    for (const Encoded& page : pages) {
      TY_RETURN_IF_ERROR(
          Commit(Write{{copy}, 0, [&](WritePlan& plan) { return copy->PlanEncoded(page, plan); }}));
    }
    return copy;
  }

  // Returns damaged copies of `pages`. In each copy, the first tensor of one page has one number
  // changed or is truncated.
  static std::vector<std::vector<Encoded>> AlterEachNumber(const std::vector<Encoded>& pages) {
    std::vector<std::vector<Encoded>> copies;
    for (size_t page = 0; page < pages.size(); ++page) {
      const auto numbers = pages[page].tensors.at(0).values<int64_t>();
      for (size_t i = 0; i < numbers.size(); ++i) {
        copies.emplace_back(pages)[page].tensors[0] = Ints(numbers.first(i));
        for (const int64_t other :
             std::array<int64_t, 8>{INT64_MIN, -1, 0, 1, 2, 3, 4, INT64_MAX}) {
          std::vector<int64_t> changed(numbers.begin(), numbers.end());
          changed[i] = other;
          copies.emplace_back(pages)[page].tensors[0] = Ints(changed);
        }
      }
    }
    return copies;
  }

  MemoryBudget budget_{kMemoryLimit};
  const Allocator allocator_{.budget = &budget_};
  std::unique_ptr<ResourceManager> manager_ = std::make_unique<ResourceManager>(budget_, 2);
};

}  // namespace tensoryard
