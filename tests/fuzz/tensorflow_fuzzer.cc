// An input is a series of calls at TensorFlow's door. Each is a field of a message, whose number
// says which.
#include "base/await.h"
#include "google/protobuf/unknown_field_set.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/monitor/activity.h"
#include "server/tf_ps/lane.h"
#include "server/tf_ps/sessions.h"
#include "server/tf_ps/values.h"
#include "tests/fuzz/mutator.h"
#include "tests/fuzz/yard.h"

namespace tensoryard::fuzz {
namespace {

using google::protobuf::Message;
using google::protobuf::UnknownField;
using google::protobuf::UnknownFieldSet;
namespace eager = tensorflow::eager;

enum Kind { kContext = 1, kBatch, kStreamed, kFunction, kComponent, kGraph, kStep, kPulled };

// Null for a field that is no call.
std::unique_ptr<Message> Parse(const UnknownField& field) {
  static const std::array<const Message*, kPulled> kinds = {
      &eager::ContextRequest::default_instance(),
      &eager::Batch::default_instance(),
      &eager::Batch::default_instance(),
      &graph::Function::default_instance(),
      &eager::ComponentCall::default_instance(),
      &graph::Graph::default_instance(),
      &tensorflow::StepRequest::default_instance(),
      &tensorflow::Transfer::default_instance()};
  if (field.type() != UnknownField::TYPE_LENGTH_DELIMITED || field.number() > kPulled)
    return nullptr;
  std::unique_ptr<Message> message(kinds.at(field.number() - 1)->New());
  return message->ParseFromString(field.length_delimited()) ? std::move(message) : nullptr;
}

// Dials nothing, and gives the input's last Transfer for every key.
class Peers final : public tf_ps::Puller {
 public:
  explicit Peers(const UnknownFieldSet& calls) {
    for (int i = 0; i < calls.field_count(); ++i) {
      if (calls.field(i).number() == kPulled && Parse(calls.field(i)) != nullptr)
        reply_ = grpc::Slice(calls.field(i).length_delimited());
    }
  }

  void Pull(const Route&, int64_t, const std::string&, std::shared_ptr<const Cancellation>,
            Done done) override {
    grpc::ByteBuffer bytes(&reply_, 1);
    done(&bytes);
  }

 private:
  grpc::Slice reply_;
};

class Door {
 public:
  Door(ResourceManager& manager, OpObserver& observer, tf_ps::Puller& puller)
      : host_{manager, observer, puller, /*max_message_bytes=*/1 << 20} {
    contexts_.Create({}, caller_).IgnoreError();
  }

  void Call(int kind, Message& message) {
    const tf_ps::ContextPtr context = contexts_.Find(0).value();
    if (kind == kContext) {
      static_cast<eager::ContextRequest&>(message).set_context_id(0);
      contexts_.Create(static_cast<eager::ContextRequest&>(message), caller_).IgnoreError();
    } else if (kind == kBatch || kind == kStreamed) {
      Enqueue(static_cast<eager::Batch&>(message), kind == kStreamed);
    } else if (kind == kFunction) {
      context->library().Define(message.SerializeAsString()).IgnoreError();
    } else if (kind == kComponent) {
      context->order().SetShared(true);
      RunBriefly([&](const Cancellation& cancellation, const auto& done) {
        context->RunComponent(static_cast<eager::ComponentCall&>(message), caller_, cancellation,
                              reply_, done);
      });
    } else if (kind == kGraph) {
      tensorflow::SessionRequest request;
      request.set_graph(message.SerializeAsString());
      sessions_.Create(request, session_).IgnoreError();
    } else if (kind == kStep) {
      static_cast<tensorflow::StepRequest&>(message).set_session_id(session_.id());
      RunBriefly([&](const Cancellation& cancellation, const auto& done) {
        sessions_.Run(static_cast<tensorflow::StepRequest&>(message), caller_, cancellation, reply_,
                      done);
      });
    }
  }

 private:
  void Enqueue(eager::Batch& batch, bool is_stream) {
    batch.set_context_id(0);
    eager::BatchReply reply;
    const auto lane = std::make_shared<tf_ps::Lane>(contexts_, caller_, is_stream);
    RunBriefly([&](const Cancellation& cancellation, const auto& done) {
      lane->AbandonOn(cancellation);
      lane->Add(batch, reply, done);
    });
  }

  void RunBriefly(const std::function<void(const Cancellation&, Callback<absl::Status>)>& start) {
    const auto cancellation = std::make_shared<Cancellation>();
    Timer& timer = host_.manager.timer();
    const auto alarm = timer.Set(Now() + std::chrono::milliseconds(20),
                                 [cancellation] { cancellation->Cancel(); });
    Await<absl::Status>([&](const auto& done) { start(*cancellation, done); }).IgnoreError();
    timer.Cancel(alarm);
  }

  const tf_ps::Caller caller_ = {Access::Unrestricted()};
  const tf_ps::Host host_;
  tf_ps::Contexts contexts_{host_};
  tf_ps::Sessions sessions_{host_};
  tensorflow::NewSession session_;
  grpc::ByteBuffer reply_;
};

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  Mutator mutator(seed);
  UnknownFieldSet calls;
  calls.ParseFromArray(data, static_cast<int>(size));
  if (calls.empty()) calls.AddLengthDelimited(kBatch);
  const auto any = [&] { return static_cast<int>(mutator.Below(calls.field_count())); };
  UnknownField& chosen = *calls.mutable_field(any());
  const std::unique_ptr<Message> message = Parse(chosen);
  if (message == nullptr || mutator.Below(16) == 0) {
    calls.DeleteSubrange(any(), 1);
  } else if (mutator.Below(16) == 0) {
    calls.AddLengthDelimited(chosen.number(), message->SerializeAsString());
  } else {
    mutator.Mutate(*message);
    chosen.set_length_delimited(message->SerializeAsString());
  }
  std::string input;
  calls.SerializeToString(&input);
  return Mutator::Deliver(input, data, size, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  UnknownFieldSet calls;
  calls.ParseFromArray(data, static_cast<int>(size));
  Yard yard;
  Peers peers(calls);
  static Activity activity({});
  Door door(yard.manager(), activity, peers);
  for (int i = 0; i < calls.field_count(); ++i) {
    if (const auto message = Parse(calls.field(i))) door.Call(calls.field(i).number(), *message);
  }
  return 0;
}

}  // namespace tensoryard::fuzz
