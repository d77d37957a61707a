#include "server/tf_ps/door.h"

#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "resources/names.h"
#include "server/tf_ps/enqueue_stream.h"
#include "server/tf_ps/lane.h"
#include "server/tf_ps/sessions.h"
#include "server/tf_ps/values.h"

namespace tensoryard::tf_ps {

struct Door::State final : Puller {
  explicit State(const Params& params)
      : dialer(params.dialer), host{params.manager,           params.observer, *this,
                                    params.max_message_bytes, params.router,   &params.datasets,
                                    &params.checkpoint_root} {}

  void Pull(const Route& route, int64_t step_id, const std::string& key,
            std::shared_ptr<const Cancellation> cancellation, Done done) override {
    auto request = std::make_shared<tensorflow::TransferRequest>();
    request->set_step_id(step_id);
    request->set_key(key);
    dialer.Call(route, "/tensorflow.WorkerService/RecvTensor", std::move(request), kNever,
                std::move(cancellation), std::move(done));
  }

  void Describe(absl::string_view name, tensorflow::Device& device) const {
    device.set_name(std::string(name));
    device.set_type("CPU");
    device.set_memory_limit(host.manager.budget().limit());
    device.set_incarnation(incarnation);
  }

  const uint64_t incarnation = NewId();
  Dialer& dialer;
  const Host host;
  Contexts contexts{host};
  Sessions sessions{host};
};

namespace {

using tensorflow::Nothing;

Caller CallerOf(const UnaryCall& call) { return {call.access(), call.peer_host()}; }

absl::StatusOr<std::shared_ptr<Cancellation>> OpenWait(UnaryCall& call) {
  const auto cancellation = std::make_shared<Cancellation>();
  TY_RETURN_IF_ERROR(call.Open(cancellation, /*waits=*/true));
  return cancellation;
}

class EagerService final : public Service {
 public:
  EagerService(const Params& params, Door::State& state)
      : Service("tensorflow.eager.EagerService", params), state_(state) {
    Add("CreateContext", &EagerService::CreateContext);
    Add("UpdateContext", &EagerService::UpdateContext);
    Add("KeepAlive", &EagerService::KeepAlive);
    Add("CloseContext", &EagerService::CloseContext);
    Add("Enqueue", &EagerService::Enqueue);
    AddStream("StreamingEnqueue", std::bind_front(StartEnqueueStream, std::ref(state.contexts),
                                                  std::ref(params.calls)));
    Add("WaitQueueDone", &EagerService::WaitQueueDone);
    Add("RunComponentFunction", &EagerService::RunComponentFunction);
  }

 private:
  absl::Status CreateContext(UnaryCall& call, const eager::ContextRequest& request,
                             eager::NewContext& reply) {
    TY_ASSIGN_OR_RETURN(const ContextPtr context, state_.contexts.Create(request, CallerOf(call)));
    state_.Describe(context->workspace().device(), *reply.add_devices());
    return absl::OkStatus();
  }

  absl::Status UpdateContext(UnaryCall& call, const eager::ContextUpdate& request,
                             tensorflow::Devices& reply) {
    TY_ASSIGN_OR_RETURN(const ContextPtr context, state_.contexts.Update(request, CallerOf(call)));
    state_.Describe(context->workspace().device(), *reply.add_devices());
    return absl::OkStatus();
  }

  absl::Status KeepAlive(UnaryCall&, const eager::ContextId& request, eager::View& reply) {
    TY_ASSIGN_OR_RETURN(const ContextPtr context, state_.contexts.Find(request.context_id()));
    reply.set_view_id(context->view_id());
    return absl::OkStatus();
  }

  absl::Status CloseContext(UnaryCall&, const eager::ContextId& request, Nothing&) {
    state_.contexts.Close(request);
    return absl::OkStatus();
  }

  absl::Status Enqueue(UnaryCall& call, const eager::Batch& batch, eager::BatchReply& reply) {
    const auto lane = std::make_shared<Lane>(state_.contexts, CallerOf(call), /*is_stream=*/false);
    // Only a batch that runs ops counts as an open call. Other items free memory or are quick, so
    // they must work even at --max-streams.
    if (std::ranges::any_of(batch.items(), &eager::Item::has_run)) {
      TY_ASSIGN_OR_RETURN(const auto cancellation, OpenWait(call));
      lane->AbandonOn(*cancellation);
    }
    lane->Add(batch, reply, Ending(call));
    return call.Later();
  }

  // There is nothing to wait for, since an op is answered only after it has run.
  absl::Status WaitQueueDone(UnaryCall&, const eager::ContextId& request, Nothing&) {
    TY_ASSIGN_OR_RETURN(const ContextPtr context, state_.contexts.Find(request.context_id()));
    return context->TakeError();
  }

  absl::Status RunComponentFunction(UnaryCall& call, const eager::ComponentCall& request,
                                    eager::ComponentReply&) {
    TY_ASSIGN_OR_RETURN(const ContextPtr context, state_.contexts.Find(request.context_id()));
    TY_ASSIGN_OR_RETURN(const auto cancellation, OpenWait(call));
    context->RunComponent(request, CallerOf(call), *cancellation, call.reply_bytes(), Ending(call));
    return call.Later();
  }

  Door::State& state_;
};

class WorkerService final : public Service {
 public:
  WorkerService(const Params& params, Door::State& state)
      : Service("tensorflow.WorkerService", params), state_(state) {
    Add("GetStatus", &WorkerService::GetStatus);
    Add("RecvTensor", &WorkerService::RecvTensor);
    AddRaw("CreateWorkerSession", [](UnaryCall&) {
      return absl::UnimplementedError(
          "tensoryard is no worker of another TensorFlow master; make it the session's target");
    });
  }

 private:
  // The job name in kDevice does not matter: the client substitutes its own name for this task.
  absl::Status GetStatus(UnaryCall&, const Nothing&, tensorflow::Devices& reply) {
    state_.Describe(Sessions::kDevice, *reply.add_devices());
    return absl::OkStatus();
  }

  absl::Status RecvTensor(UnaryCall& call, const tensorflow::TransferRequest& request,
                          tensorflow::Transfer&) {
    TY_ASSIGN_OR_RETURN(const auto cancellation, OpenWait(call));
    const Host& host = state_.host;
    const auto answer = [&](absl::StatusOr<GraphValue> value) {
      if (!value.ok()) return call.End(value.status());
      const int64_t cost = CostOf({&*value, 1});
      host.Run(cost, [&, sent = *std::move(value)]() mutable {
        const absl::Status status = EncodeTransfer(host, sent, request.key(), call.reply_bytes());
        sent = Dead();
        call.End(status);
      });
    };
    host.rendezvous->Receive(request.step_id(), request.key(), *cancellation, answer);
    return call.Later();
  }

  Door::State& state_;
};

class MasterService final : public Service {
 public:
  MasterService(const Params& params, Door::State& state)
      : Service("tensorflow.MasterService", params), state_(state) {
    Add("CreateSession", &MasterService::CreateSession);
    Add("ExtendSession", &MasterService::ExtendSession);
    Add("RunStep", &MasterService::RunStep);
    Add("ListDevices", &MasterService::ListDevices);
    Add("CloseSession", &MasterService::CloseSession);
    Add("Reset", &MasterService::Reset);
    for (const char* method : {"MakeCallable", "PartialRunSetup"}) {
      AddRaw(method, [](UnaryCall&) {
        return absl::UnimplementedError(
            "tensoryard has no callables or partial runs; use Session.run");
      });
    }
  }

 private:
  absl::Status CreateSession(UnaryCall& call, const tensorflow::SessionRequest& request,
                             tensorflow::NewSession& reply) {
    state_.host.Run(std::ssize(request.graph()),
                    [&] { call.End(state_.sessions.Create(request, reply)); });
    return call.Later();
  }

  absl::Status ExtendSession(UnaryCall& call, const tensorflow::Extension& request,
                             tensorflow::ExtensionReply& reply) {
    state_.host.Run(std::ssize(request.graph()),
                    [&] { call.End(state_.sessions.Extend(request, reply)); });
    return call.Later();
  }

  absl::Status RunStep(UnaryCall& call, const tensorflow::StepRequest& request,
                       tensorflow::StepReply&) {
    TY_ASSIGN_OR_RETURN(const auto cancellation, OpenWait(call));
    state_.sessions.Run(request, {call.access()}, *cancellation, call.reply_bytes(), Ending(call));
    return call.Later();
  }

  absl::Status ListDevices(UnaryCall&, const Nothing&, tensorflow::Devices& reply) {
    state_.Describe(Sessions::kDevice, *reply.add_devices());
    return absl::OkStatus();
  }

  absl::Status CloseSession(UnaryCall&, const tensorflow::SessionId& request, Nothing&) {
    state_.sessions.Close(request.id());
    return absl::OkStatus();
  }

  absl::Status Reset(UnaryCall& call, const tensorflow::ResetRequest& request, Nothing&) {
    StringList containers(request.containers().begin(), request.containers().end());
    if (containers.empty()) containers.emplace_back(kDefaultContainer);
    if (containers.size() > kMaxOpsPerRequest)
      return Invalid("a reset may name at most %d containers", kMaxOpsPerRequest);
    for (const std::string& container : containers) {
      TY_RETURN_IF_ERROR(CheckContainerName(container));
      TY_RETURN_IF_ERROR(call.access()->Check(Right::kAdmin, container));
    }
    ResetEach(call, std::move(containers));
    return call.Later();
  }

  void ResetEach(UnaryCall& call, StringList containers) {
    const std::string last = std::move(containers.back());
    containers.pop_back();
    const auto next = [this, &call, last,
                       rest = std::move(containers)](const absl::StatusOr<int64_t>& deleted) {
      if (deleted.ok()) LogInfo("reset container %s: %d resources deleted", Quote(last), *deleted);
      deleted.ok() && !rest.empty() ? ResetEach(call, rest) : call.End(deleted.status());
    };
    const Host& host = state_.host;
    host.router != nullptr ? host.router->ResetContainer(last, {}, kNever, next)
                           : host.manager.ResetContainer(last, {.share_of_spare = 1}, next);
  }

  Door::State& state_;
};

}  // namespace

Door::Door(const Params& params) : state_(std::make_unique<State>(params)) {}

Door::~Door() = default;

std::vector<std::unique_ptr<Service>> Door::MakeServices(const Service::Params& params) {
  std::vector<std::unique_ptr<Service>> services;
  services.push_back(std::make_unique<EagerService>(params, *state_));
  services.push_back(std::make_unique<WorkerService>(params, *state_));
  services.push_back(std::make_unique<MasterService>(params, *state_));
  return services;
}

void Door::Sweep() {
  state_->contexts.CloseExpired();
  state_->sessions.CloseExpired();
}

}  // namespace tensoryard::tf_ps
