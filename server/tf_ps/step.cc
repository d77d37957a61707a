#include "server/tf_ps/step.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "server/tf_ps/values.h"
#include "tensorflow/tasks.pb.h"

namespace tensoryard::tf_ps {
namespace {

// The memory reserved for gRPC's state of one outgoing call.
constexpr int64_t kPullBytes = 16 << 10;

}  // namespace

Step::Step(Params params)
    : params_(std::move(params)),
      graph_host_{host_.manager, [this] { return CheckWanted(); }, host_.allocator(), this} {}

void Step::Run(FunctionPtr function, GraphValues arguments, Callback<GraphResult> done) {
  function_name_ = function->name;
  absl::StatusOr<std::unique_ptr<Frame>> frame = Frame::Create(std::move(function), graph_host_);
  const absl::Status status =
      frame.ok() ? params_.workspace->Enter(shared_from_this()) : frame.status();
  if (!status.ok()) return done(status);
  frame_ = *std::move(frame);
  frame_->Start(std::move(arguments),
                [this, self = shared_from_this(), done = std::move(done)](GraphResult result) {
                  frame_.reset();
                  params_.workspace->Leave(*this);
                  // Report the abort's reason, not the CANCELLED of a wait that it ended.
                  if (const MutexLock lock(mu_); !result.ok() && !failure_.ok()) result = failure_;
                  done(std::move(result));
                });
}

void Step::Abort(const absl::Status& status) {
  {
    const MutexLock lock(mu_);
    failure_.Update(status);
  }
  Abandon(Instant::min());
}

void Step::Abandon(Instant deadline) {
  absl::flat_hash_set<Wait> waits;
  {
    const MutexLock lock(mu_);
    end_->BringDeadlineForward(deadline);
    may_wait_ = false;
    waits.swap(waits_);
  }
  for (const Wait& wait : waits) wait->Cancel();
}

void Step::AbortOn(const Cancellation& cancellation) {
  const auto abort = [weak = weak_from_this()] {
    if (const auto step = weak.lock()) step->Abort(absl::CancelledError("the call was cancelled"));
  };
  cancellation.Watch([&pool = host_.manager.pool(), abort] { pool.Schedule(abort); });
  if (!cancellation.Check().ok()) abort();
}

absl::Status Step::CheckWanted() const {
  return end_->Check().ok() ? absl::OkStatus() : absl::CancelledError("the client has gone");
}

Step::Wait Step::StartWait() {
  auto wait = std::make_shared<Cancellation>();
  const MutexLock lock(mu_);
  may_wait_ ? void(waits_.insert(wait)) : wait->Cancel();
  return wait;
}

void Step::EndWait(const Wait& wait) {
  const MutexLock lock(mu_);
  waits_.erase(wait);
}

void Step::RunOp(OpCall call, Callback<absl::StatusOr<Outputs>> done) {
  params_.workspace->Prepare(call, function_name_);
  // TensorFlow saves a dense table's export, and loads it as its own table's buckets.
  if (call.def->name == "LookupTableExportV2") call.SetAttr("as_buckets", true).IgnoreError();
  OpList list = {.access = params_.caller.access,
                 .scope = params_.workspace->scope(),
                 .datasets = host_.datasets,
                 .checkpoint_root = host_.checkpoint_root,
                 .observer = &host_.observer,
                 .max_message_bytes = host_.max_message_bytes,
                 .keeps_outputs = true,
                 .router = host_.router};
  Wait wait;
  if (call.def->is_stateless) list.cancellation = end_;
  if (call.def->waits) {
    list.cancellation = wait = StartWait();
    list.on_wait = params_.on_wait;
    // The client has gone. Let a put that it sent while exiting succeed if it need not wait. An op
    // with outputs stays cancelled, since whatever it took would be lost.
    if (call.def->outputs.empty() && !wait->Check().ok()) {
      list.cancellation = wait = std::make_shared<Cancellation>();
      list.on_wait = [wait] { wait->Cancel(); };
    }
  }
  list.calls.push_back(std::move(call));
  Execute(host_.manager, std::move(list),
          [this, wait, done = std::move(done)](OpListResult result) {
            if (wait != nullptr) EndWait(wait);
            if (!result.status.ok()) return done(result.status);
            done(std::move(result.outputs.front()));
          });
}

absl::Status Step::Send(const std::string& key, GraphValue value) {
  return host_.rendezvous->Send(params_.id, key, params_.workspace->scope(), std::move(value));
}

void Step::Receive(const std::string& sender, const std::string& key,
                   Callback<absl::StatusOr<GraphValue>> done) {
  if (params_.on_wait != nullptr) params_.on_wait();
  const Wait wait = StartWait();
  auto received = [this, wait, done = std::move(done)](absl::StatusOr<GraphValue> value) {
    EndWait(wait);
    done(std::move(value));
  };
  if (sender != params_.workspace->device()) return Pull(sender, key, wait, std::move(received));
  host_.rendezvous->Receive(params_.id, key, *wait, std::move(received));
}

absl::StatusOr<Puller::Route> Step::RouteTo(const std::string& device) const {
  std::pair<std::string, int32_t> task = {"", -1};
  for (absl::string_view part : absl::StrSplit(device, '/')) {
    if (absl::ConsumePrefix(&part, "job:")) task.first = std::string(part);
    if (absl::ConsumePrefix(&part, "task:") && !absl::SimpleAtoi(part, &task.second)) break;
  }
  if (params_.cluster == nullptr || !params_.cluster->addresses.contains(task))
    return Invalid("the cluster has no task with the device %s", Quote(device));
  return Puller::Route{params_.cluster->addresses.at(task), params_.cluster->creator,
                       params_.caller.host};
}

void Step::Pull(const std::string& sender, const std::string& key, const Wait& wait,
                Callback<absl::StatusOr<GraphValue>> done) {
  const absl::StatusOr<Puller::Route> route = RouteTo(sender);
  if (!route.ok()) return done(route.status());
  absl::StatusOr<Reservation> room = host_.allocator().Reserve(kPullBytes);
  if (!room.ok()) return done(room.status());
  struct Pulled {
    Reservation room;
    tensorflow::Transfer transfer;
  };
  const auto pulled = std::make_shared<Pulled>(Pulled{*std::move(room)});
  auto answered = [this, pulled, done = std::move(done)](absl::StatusOr<grpc::ByteBuffer*> bytes) {
    if (!bytes.ok()) return done(bytes.status());
    absl::StatusOr<Reservation> room = ParseWeighed(**bytes, host_.allocator(), pulled->transfer);
    if (!room.ok()) return done(room.status());
    if (pulled->transfer.is_dead()) return done(Dead());
    pulled->room = *std::move(room);
    host_.Run(CostOf(pulled->transfer.tensor()), [this, pulled, done] {
      absl::StatusOr<GraphValue> value = params_.workspace->Decode(pulled->transfer.tensor());
      *pulled = {};
      done(std::move(value));
    });
  };
  host_.puller.Pull(*route, params_.id, key, wait, std::move(answered));
}

}  // namespace tensoryard::tf_ps
