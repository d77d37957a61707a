#include "resources/model/model.h"

#include "resources/testing.h"

namespace tensoryard {
namespace {

class ModelTest : public ResourceTest {
 protected:
  void TearDown() override {
    model_.reset();
    ResourceTest::TearDown();
  }

  absl::Status Publish(const TensorList& values) {
    const ModelLayout layout = ModelLayout::Of(EncodeTexts({"a", "b"}), values);
    return Commit(model_->Publish(layout, 0, values, [](const ModelVersion&, WritePlan&) {}));
  }

  // The latest version's bytes, read `page_bytes` at a time.
  static std::vector<uint8_t> BytesOf(Resource& resource, int64_t page_bytes) {
    auto& model = static_cast<Model&>(resource);
    std::vector<uint8_t> bytes;
    for (auto page = model.Get(std::nullopt, 1, page_bytes); page.ok();
         page = model.Read(page->version->stamp, 1, std::ssize(bytes), page_bytes)) {
      for (const Tensor& view : page->data)
        std::ranges::copy(view.values<uint8_t>(), std::back_inserter(bytes));
      if (page->is_last) break;
    }
    return bytes;
  }

  std::shared_ptr<Model> model_ =
      Model::Create({"c", "m", "model"}, /*keep=*/2, allocator_).value();
};

TEST_F(ModelTest, PagesAndDumpsOfAnySizeGiveTheSameBytes) {
  for (const int64_t n : {1, 2, 3}) ASSERT_OK(Publish({Ints({n, 5}), Floats({1, 2, 3})}));
  ASSERT_OK(Commit(model_->Upload(9, 0, {Ints({7})})));
  const std::vector<uint8_t> whole = BytesOf(*model_, 1000);
  ASSERT_EQ(whole.size(), 28);
  for (int64_t page_bytes = 1; page_bytes < 30; ++page_bytes) {
    const auto copy = Rebuild(*model_, Pages(*model_, page_bytes)).value();
    EXPECT_EQ(BytesOf(*copy, page_bytes), whole);
    EXPECT_EQ(copy->Describe().state, model_->Describe().state);
  }
}

TEST_F(ModelTest, ADamagedDumpIsRefusedOrReadable) {
  for (const int64_t n : {1, 2}) ASSERT_OK(Publish({Ints({n}), Ints({4})}));
  int refused = 0;
  for (const auto& pages : AlterEachNumber(Pages(*model_, 10))) {
    const auto copy = Rebuild(*model_, pages);
    refused += copy.ok() ? 0 : 1;
    if (copy.ok()) EXPECT_THAT(BytesOf(**copy, 5).size(), testing::AnyOf(0, 16));
  }
  EXPECT_GT(refused, 20);
}

TEST_F(ModelTest, ReadersHoldOnlySoManyVersions) {
  std::vector<int64_t> stamps;
  for (size_t i = 0; i <= VersionHolds::kMaxVersions; ++i) {
    ASSERT_OK(Publish({Ints({1}), Ints({2})}));
    stamps.push_back(model_->Get(std::nullopt, /*reader=*/1, /*max_bytes=*/1)->version->stamp);
  }
  EXPECT_FAILS(model_->Read(stamps[0], 1, 1, 1), kAborted, "is gone");
  EXPECT_OK(model_->Read(stamps[1], 1, 1, 1));
}

TEST_F(ModelTest, AnUploadMustHaveExactlyTheBytesOfItsLayout) {
  ASSERT_OK(Commit(model_->Upload(9, 0, {Ints({7})})));
  EXPECT_FAILS(Commit(model_->Upload(9, 4, {Ints({7})})), kInvalidArgument, "has 8 bytes");
  const ModelLayout layout = ModelLayout::Of(EncodeTexts({"a"}), {Ints({1, 2})});
  const auto ignore = [](const ModelVersion&, WritePlan&) {};
  EXPECT_FAILS(Commit(model_->Publish(layout, 9, {}, ignore)), kInvalidArgument,
               "16 were expected");
  EXPECT_FAILS(Commit(model_->Publish(layout, 8, {}, ignore)), kAborted, "is gone");
  EXPECT_OK(Commit(model_->Publish(layout, 9, {Ints({8})}, ignore)));
}

}  // namespace
}  // namespace tensoryard
