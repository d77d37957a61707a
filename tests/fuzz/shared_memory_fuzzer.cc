// Plays a client that has an area and writes anything into it, also while its requests run.
//
// An input is a series of fields. Field 1 is a request, as for the execute fuzzer. Field 2 is a
// word that the client writes from then on, over and over: its place in the upper half, and its
// value in the lower. Field 3 is bytes for the socket.
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "google/protobuf/unknown_field_set.h"
#include "server/native/socket_streams.h"
#include "tests/fuzz/yard.h"
#include "wire/unix_socket.h"

namespace tensoryard::fuzz {
namespace {

using google::protobuf::UnknownField;

constexpr size_t kLeastGrantBytes = 16 << 10;

absl::StatusOr<Tensor> MakeRoom(int64_t bytes) { return Tensor::Allocate(DType::kUint8, {bytes}); }

// Advances `call` until `has_reply`, the call's end, or a moment's silence. Returns whether it is
// still open.
bool AwaitReply(SocketCall& call, const std::function<bool()>& has_reply) {
  while (!has_reply() && !call.Take()) {
    pollfd awaited = call.awaited();
    if (poll(&awaited, 1, 20) == 0) break;
    if (!call.Advance().ok() || !call.CheckOpen().ok()) return false;
  }
  return true;
}

void Play(const google::protobuf::UnknownFieldSet& steps, SocketCall& call, AreaMapping& area) {
  AreaHeader& header = area.header();
  std::atomic<uint64_t> scribble = 0;
  const std::jthread scribbler([&](const std::stop_token& stop) {
    auto* const words = reinterpret_cast<std::atomic<uint32_t>*>(&header);
    for (; !stop.stop_requested(); std::this_thread::yield()) {
      if (const uint64_t word = scribble; word != 0) words[(word >> 32) % 2048] ^= word;
    }
  });
  for (int i = 0; i < steps.field_count(); ++i) {
    const UnknownField& step = steps.field(i);
    if (step.type() == UnknownField::TYPE_FIXED64) scribble = step.fixed64();
    if (step.type() != UnknownField::TYPE_LENGTH_DELIMITED) continue;
    const std::string& bytes = step.length_delimited();
    if (step.number() == 3) {
      send(call.socket(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
      continue;
    }
    bytes.copy(reinterpret_cast<char*>(area.data()), kLeastGrantBytes);
    header.request_bytes = bytes.size();
    header.is_client_asleep = 1;
    const uint32_t number = ++header.request_number;
    call.ExpectMessage();
    if (!call.Ring().ok() || !AwaitReply(call, [&] { return header.reply_number == number; }))
      return;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  google::protobuf::UnknownFieldSet steps;
  std::array<int, 2> sockets = {};
  if (!steps.ParseFromArray(data, static_cast<int>(size)) ||
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()) != 0) {
    return 0;
  }
  static Activity activity({});
  const std::atomic<Phase> phase = Phase::kServing;
  const Gate gate(phase, activity, nullptr);
  OpenCalls calls(1);
  Yard yard;
  AreaBudget budget(yard.manager().budget());
  const AreaDoor door(0, "", budget);
  SocketStreams streams({yard.manager(), yard.datasets(), gate, activity, calls, 1 << 20}, 1 << 20,
                        std::chrono::minutes(1), &door);

  std::string proof(AreaOffer::kSecretBytes, '0');
  const std::string greeting = std::string(kAreaGreeting) + proof;
  send(sockets[1], greeting.data(), greeting.size(), MSG_NOSIGNAL);
  if (!streams.Adopt(sockets[0], nullptr)) std::abort();
  const int file = ReceiveWithFile(sockets[1], proof);
  const std::unique_ptr<AreaMapping> area = AreaMapping::Of(file);
  close(file);
  SocketCall call(sockets[1], MakeRoom);
  const grpc::Slice nothing;
  if (area == nullptr || !call.StartAsClient("host", {kExecuteStreamPath, ""}).ok() ||
      !call.Send(grpc::ByteBuffer(&nothing, 1)).ok()) {
    std::abort();
  }
  if (AwaitReply(call, [] { return false; })) Play(steps, call, *area);
  return 0;
}

}  // namespace tensoryard::fuzz
