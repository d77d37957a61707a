// The two ends of a call that carries snapshots and the effect stream, to a standby or in a move.
#pragma once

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

// What has come back from the other end. Thread-safe.
struct ReceiverProgress {
  std::unique_ptr<EffectStream::Reader> reader;
  std::atomic<Instant> heard = Now();
  std::atomic<bool> is_stored = false;
  std::atomic<bool> has_ended = false;
};

// For the call's own thread. Another one reads the answers.
class FlowSender {
 public:
  FlowSender(BlockingCall& call, std::shared_ptr<ReceiverProgress> progress);
  // Ends the call.
  ~FlowSender();

  // Sends what `write` writes. Afterwards the items up to the stream's present end are due.
  // `memory_through` is as in peer::Flow.
  absl::Status SendSnapshot(const EffectStream& stream, StreamPosition after,
                            absl::FunctionRef<absl::Status(storage::ByteSink&)> write,
                            std::optional<uint64_t> memory_through = std::nullopt);
  // Sends the next items, or a heartbeat if none have come by `until`.
  absl::Status SendItems(Instant until);

 private:
  BlockingCall& call_;
  const std::shared_ptr<ReceiverProgress> progress_;
  std::thread listener_;
};

// For one thread. It blocks.
class FlowReceiver {
 public:
  // It announces a snapshot, or has items, or is a heartbeat.
  struct Delivery {
    std::optional<StreamPosition> snapshot_after;
    std::optional<uint64_t> memory_through;
    std::vector<EffectStream::ItemPtr> items;
  };

  explicit FlowReceiver(std::unique_ptr<PeerStream> stream) : stream_(std::move(stream)) {}

  absl::Status Greet(const peer::Hello& hello) {
    term_ = hello.term();
    return stream_->Send(hello);
  }
  // Each must be answered once it has been dealt with.
  absl::StatusOr<Delivery> Receive();
  absl::Status Answer(uint64_t sequence, bool is_stored = false);
  // For a snapshot that has been announced. Gives the number at which it is whole, and leaves its
  // end to be answered.
  absl::StatusOr<uint64_t> ReadSnapshot(absl::FunctionRef<absl::Status(storage::ByteSource&)> read);

 private:
  absl::Status Next();
  StreamPosition PositionOf(const peer::Flow::Record& record) const;

  const std::unique_ptr<PeerStream> stream_;
  uint64_t term_ = 0;
  peer::Flow flow_;
  std::string unfinished_;  // Of a record that takes several messages.
};

}  // namespace tensoryard::cluster
