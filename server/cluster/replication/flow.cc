#include "server/cluster/replication/flow.h"

#include "tensor/status.h"

namespace tensoryard::cluster {
namespace {

// Large records are cut to this size. Each message is answered, so a receiver that is busy with a
// large record does not seem silent.
constexpr size_t kMessageBytes = 1 << 20;

void SetPosition(const StreamPosition& position, peer::Flow::Record& record) {
  record.set_history(position.history);
  record.set_sequence(position.sequence);
  record.set_term(position.term);
  record.set_last_write(position.last_write);
}

}  // namespace

FlowSender::FlowSender(BlockingCall& call, std::shared_ptr<ReceiverProgress> progress)
    : call_(call), progress_(std::move(progress)), listener_([this] {
        for (peer::Progress progress; call_.Read(progress, /*is_timed=*/false).value_or(false);) {
          progress_->heard = Now();
          progress_->is_stored = progress.is_stored();
          progress_->reader->Acknowledge(progress.sequence());
        }
        progress_->has_ended = true;
        progress_->reader->Close();
      }) {}

FlowSender::~FlowSender() {
  call_.Cancel();
  listener_.join();
}

absl::Status FlowSender::SendDump(const EffectStream& stream, StreamPosition after,
                                  absl::FunctionRef<absl::Status(storage::ByteSink&)> write,
                                  std::optional<uint64_t> memory_through) {
  peer::Flow flow;
  SetPosition(after, *flow.mutable_dump_after());
  if (memory_through) flow.set_memory_through(*memory_through);
  TY_RETURN_IF_ERROR(call_.Write(flow));
  flow.Clear();
  storage::FunctionSink sink([&](absl::string_view bytes) {
    // Stop early if the stream has already dropped items that the receiver would need.
    TY_RETURN_IF_ERROR(progress_->reader->Read(0, {}).status());
    flow.mutable_dump()->assign(bytes.data(), bytes.size());
    return call_.Write(flow);
  });
  TY_RETURN_IF_ERROR(write(sink));
  TY_RETURN_IF_ERROR(sink.Close());
  flow.Clear();
  flow.set_whole_at(stream.position().sequence);
  return call_.Write(flow);
}

absl::Status FlowSender::SendItems(Instant until) {
  TY_ASSIGN_OR_RETURN(const auto items,
                      progress_->reader->Read(kMessageBytes, until, small_messages_[0]));
  peer::Flow flow;
  size_t bytes = 0;
  for (const EffectStream::ItemPtr& item : items) {
    bytes += item->record.size() + EffectStream::kItemBytes;
    for (absl::string_view rest = item->record; !rest.empty();) {
      peer::Flow::Record& record = *flow.add_records();
      SetPosition(item->position, record);
      record.set_data(rest.data(), std::min(rest.size(), kMessageBytes));
      rest.remove_prefix(record.data().size());
      if (rest.empty()) break;
      record.set_goes_on(true);
      TY_RETURN_IF_ERROR(call_.Write(flow));
      flow.Clear();
    }
  }
  if (!items.empty() && bytes < kMessageBytes / 2)
    small_messages_ = {small_messages_[1], items.back()->position.sequence};
  return call_.Write(flow);
}

absl::Status FlowReceiver::Next() {
  TY_ASSIGN_OR_RETURN(const bool came, stream_->Receive(flow_));
  return came ? absl::OkStatus() : absl::UnavailableError("it has ended the call");
}

StreamPosition FlowReceiver::PositionOf(const peer::Flow::Record& record) const {
  // During a rolling update the primary may be of a release that sends no terms.
  if (record.term() == 0) return {record.history(), record.sequence(), term_, record.sequence()};
  return {record.history(), record.sequence(), record.term(), record.last_write()};
}

absl::StatusOr<FlowReceiver::Delivery> FlowReceiver::Receive() {
  TY_RETURN_IF_ERROR(Next());
  Delivery delivery;
  if (flow_.has_dump_after()) delivery.dump_after = PositionOf(flow_.dump_after());
  if (flow_.has_memory_through()) delivery.memory_through = flow_.memory_through();
  for (peer::Flow::Record& record : *flow_.mutable_records()) {
    unfinished_.empty() ? unfinished_.swap(*record.mutable_data())
                        : void(unfinished_ += record.data());
    if (record.goes_on()) continue;
    delivery.items.push_back(std::make_shared<EffectStream::Item>(
        EffectStream::Item{PositionOf(record), std::exchange(unfinished_, {})}));
  }
  return delivery;
}

absl::Status FlowReceiver::Answer(uint64_t sequence, bool is_stored) {
  peer::Progress progress;
  progress.set_sequence(sequence);
  progress.set_is_stored(is_stored);
  return stream_->Send(progress);
}

absl::StatusOr<uint64_t> FlowReceiver::ReadDump(
    absl::FunctionRef<absl::Status(storage::ByteSource&)> read) {
  storage::FunctionSource source([this]() -> absl::StatusOr<absl::string_view> {
    if (flow_.has_whole_at()) return "";
    TY_RETURN_IF_ERROR(Answer(0));
    TY_RETURN_IF_ERROR(Next());
    return flow_.dump();
  });
  TY_RETURN_IF_ERROR(read(source));
  return flow_.whole_at();
}

}  // namespace tensoryard::cluster
