#include "wire/framing.h"

#include <random>

#include "grpcpp/support/byte_buffer.h"
#include "tensor/testing.h"

namespace tensoryard {
namespace {

std::string Flatten(const grpc::ByteBuffer& buffer) {
  grpc::Slice slice;
  EXPECT_TRUE(buffer.DumpToSingleSlice(&slice).ok());
  return {slice.begin(), slice.end()};
}

absl::Status Decode(const std::string& bytes, v1::ExecuteRequest& request,
                    absl::StatusOr<Attachments>& attachments, const Allocator& allocator = {}) {
  const grpc::Slice slice(bytes);
  grpc::ByteBuffer buffer(&slice, 1);
  return DecodeFrame(buffer, allocator, request, attachments);
}

Tensor Bytes(size_t count) { return Tensor::Vector<uint8_t>(std::vector<uint8_t>(count, 7)); }

std::string SampleFrame() {
  v1::ExecuteRequest request;
  request.add_ops()->set_op("Op");
  request.set_tag(5);
  grpc::ByteBuffer buffer;
  EncodeFrame(request, {Bytes(3), Bytes(5000), Bytes(0)}, buffer);
  return Flatten(buffer);
}

TEST(FramingTest, AFrameIsOrdinaryProtobuf) {
  v1::ExecuteRequest request;
  ASSERT_TRUE(request.ParseFromString(SampleFrame()));
  EXPECT_THAT(request.attachments(), testing::ElementsAre("\7\7\7", std::string(5000, 7), ""));

  absl::StatusOr<Attachments> attachments;
  ASSERT_OK(Decode(request.SerializeAsString(), request, attachments));
  EXPECT_EQ(request.ops(0).op(), "Op");
  EXPECT_THAT(*attachments, testing::ElementsAre(Bytes(3), Bytes(5000), Bytes(0)));
}

TEST(FramingTest, TheTagSurvivesARefusedAttachment) {
  MemoryBudget budget(100);
  v1::ExecuteRequest request;
  absl::StatusOr<Attachments> attachments;
  ASSERT_OK(Decode(SampleFrame(), request, attachments, {&budget}));
  EXPECT_FAILS(attachments, kResourceExhausted, "memory limit");
  EXPECT_EQ(request.tag(), 5);
}

TEST(FramingTest, DamagedFramesAreAcceptedOnlyIfProtobufAcceptsThem) {
  std::mt19937 random(1);
  const google::protobuf::LogSilencer quiet;
  for (int round = 0; round < 2000; ++round) {
    std::string bytes = SampleFrame();
    bytes[random() % 20] = static_cast<char>(random());
    if (round % 2 == 0) bytes.resize(random() % bytes.size());
    v1::ExecuteRequest request;
    absl::StatusOr<Attachments> attachments;
    if (Decode(bytes, request, attachments).ok()) {
      EXPECT_TRUE(request.ParseFromString(bytes)) << "round " << round;
    }
  }
}

TEST(FramingTest, CountsFieldsBeforeBuildingObjects) {
  std::string empty_ops;
  for (int64_t i = 0; i <= kMaxMessageFields; ++i) empty_ops.append("\x0a\x00", 2);
  v1::ExecuteRequest request;
  absl::StatusOr<Attachments> attachments;
  EXPECT_FAILS(Decode(empty_ops, request, attachments), kResourceExhausted, "fields");
  EXPECT_EQ(request.ops_size(), 0);
}

TEST(FramingTest, CountsEachAxisOfAShape) {
  v1::ExecuteRequest request;
  (*request.add_ops()->mutable_attrs())["a"].mutable_shape()->mutable_dims()->Resize(2 << 20, 1);
  absl::StatusOr<Attachments> attachments;
  EXPECT_FAILS(Decode(request.SerializeAsString(), request, attachments), kResourceExhausted,
               "fields");
}

TEST(WireTest, EveryDTypeSurvivesEveryEncodingWithinItsBound) {
  for (const DType dtype : AllDTypes()) {
    Tensor tensor = Shaped<absl::string_view>({2, 1}, {"text", "\xff"});
    if (dtype != DType::kString) {
      // Every byte 0xc1 makes negative numbers, which are the longest varints.
      const std::vector<uint8_t> bytes(200 * ElementSize(dtype), dtype == DType::kBool ? 1 : 0xc1);
      tensor = Tensor::Unpack(dtype, {2, 100}, Tensor::Vector<uint8_t>(bytes)).value();
    }
    for (const auto encoding : {v1::PACKED, v1::TYPED, v1::ATTACHED}) {
      v1::Tensor proto;
      Attachments attachments;
      ASSERT_OK(ToProto(tensor, encoding, {}, proto, attachments));
      EXPECT_EQ(FromProto(proto, attachments, {}).value(), tensor) << encoding;
      EXPECT_LE(proto.ByteSizeLong(), EncodedBytesBound(tensor, encoding));
    }
  }
}

}  // namespace
}  // namespace tensoryard
