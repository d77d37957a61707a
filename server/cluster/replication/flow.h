// The two ends of a *flow*: a streaming call that carries dumps and the items of the
// EffectStream from a primary to a standby, or to the new owner in a move. The receiver answers
// each peer::Flow message with a peer::Progress.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "cluster/peer.pb.h"
#include "resources/durability/effect_stream.h"
#include "server/cluster/membership/peer_channel.h"
#include "server/rpc/calls.h"
#include "storage/byte_stream.h"

namespace tensoryard::cluster {

// The sender's record of the receiver's answers. Thread-safe.
struct ReceiverProgress {
  // Supplies the items to send, and is told which ones the receiver has acknowledged.
  std::unique_ptr<EffectStream::Reader> reader;
  // When the last answer came.
  std::atomic<Instant> heard = Now();
  // Whether the receiver's initial copy is on its disk.
  std::atomic<bool> is_stored = false;
  std::atomic<bool> has_ended = false;
};

// The sending end. Its methods block, and belong to the call's own thread. It starts a second
// thread, which reads the answers into `progress`.
class FlowSender {
 public:
  FlowSender(BlockingCall& call, std::shared_ptr<ReceiverProgress> progress);
  // Ends the call.
  ~FlowSender();

  // Sends the dump that `write` produces, which holds the stream at least through `after`. The
  // receiver then needs the items up to the stream's present end to make its copy consistent.
  // `memory_through` is as in peer::Flow.
  absl::Status SendDump(const EffectStream& stream, StreamPosition after,
                        absl::FunctionRef<absl::Status(storage::ByteSink&)> write,
                        std::optional<uint64_t> memory_through = std::nullopt);
  // Sends the next items, or a heartbeat if it has none to send by `until`. At most two small
  // messages are unanswered at a time. The receiver syncs its disk for each message, so if it is
  // slower than the writers, it catches up only by getting more items at once.
  absl::Status SendItems(Instant until);

 private:
  BlockingCall& call_;
  const std::shared_ptr<ReceiverProgress> progress_;
  // The last sequence number in each of the two latest small messages, the older one first.
  std::array<uint64_t, 2> small_messages_ = {};
  std::thread listener_;
};

// The receiving end. Its methods block. Not thread-safe.
class FlowReceiver {
 public:
  // One message: the announcement of a dump, some items, or a heartbeat if it is empty.
  struct Delivery {
    std::optional<StreamPosition> dump_after;
    std::optional<uint64_t> memory_through;
    std::vector<EffectStream::ItemPtr> items;
  };

  explicit FlowReceiver(std::unique_ptr<PeerStream> stream) : stream_(std::move(stream)) {}

  absl::Status Greet(const peer::Hello& hello) {
    term_ = hello.term();
    return stream_->Send(hello);
  }
  // Waits for the next delivery. The caller must Answer it after applying it.
  absl::StatusOr<Delivery> Receive();
  absl::Status Answer(uint64_t sequence, bool is_stored = false);
  // Passes the dump that Receive has announced to `read`. Returns the sequence number through
  // which items must be applied to make the copy consistent. The caller must then call Answer.
  absl::StatusOr<uint64_t> ReadDump(absl::FunctionRef<absl::Status(storage::ByteSource&)> read);

 private:
  absl::Status Next();
  StreamPosition PositionOf(const peer::Flow::Record& record) const;

  const std::unique_ptr<PeerStream> stream_;
  uint64_t term_ = 0;
  peer::Flow flow_;
  std::string unfinished_;  // The start of a record that spans several messages.
};

}  // namespace tensoryard::cluster
