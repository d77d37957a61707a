#include "server/cluster/peer_service.h"

#include "server/cluster/replication/snapshot_copies.h"
#include "server/cluster/replication/tasks.h"
#include "server/cluster/routing/workers.h"
#include "server/native/execute_request.h"
#include "server/native/request_id.h"
#include "wire/framing.h"

namespace tensoryard::cluster {
namespace {

// The limits on the client that the relaying daemon could not check itself: whether it may create
// resources, and which folders it may read.
AccessPtr AccessOf(const peer::Relay& relay) {
  if (relay.only_reader().empty() && !relay.has_folders()) return Access::Unrestricted();
  const bool only_reads = !relay.only_reader().empty();
  return std::make_shared<Access>(
      "", only_reads ? relay.only_reader() : "this client",
      Rights{{{only_reads ? Right::kRead : Right::kWrite, "*"}}, FoldersOf(relay).paths()});
}

class PeerService final : public Service {
 public:
  PeerService(const Context& context, const Backend& backend, Roles& roles, Surveys& surveys,
              GuestScopes& scopes)
      : Service(kPeerService, {&backend.gate, backend.calls, context.manager.budget()}),
        context_(context),
        backend_(backend),
        roles_(roles),
        surveys_(surveys),
        scopes_(scopes) {
    AddRaw("Run", std::bind_front(&PeerService::Run, this));
    Add("KeepScopes", &PeerService::KeepScopes);
    Add("Survey", &PeerService::Survey);
    Add("Draft", &PeerService::DoTask<MakeDraft>);
    Add("Fill", &PeerService::DoTask<FillDraft>);
    Add("Prepare", &PeerService::DoTask<Prepare>);
    Add("Finish", &PeerService::DoTask<Finish>);
    Add("Configure", &PeerService::DoTask<Configure>);
    Add("Empty", &PeerService::DoTask<EmptyContainer>);
    AddBlocking("Dump", &PeerService::DoStreamingTask<DumpInSteps>);
    AddBlocking("ReadSnapshot", &PeerService::ServePart<ServeReadSnapshot>);
    AddBlocking("FetchSnapshot", &PeerService::ServePart<ServeFetchSnapshot>);
    AddBlocking("Restore", &PeerService::DoStreamingTask<ReceiveRestore>);
    AddBlocking("Follow", &PeerService::Follow);
    AddBlocking("Move", &PeerService::Move);
  }

 private:
  absl::Status Run(UnaryCall& call) {
    peer::Relay relay;
    absl::StatusOr<Attachments> attachments;
    TY_RETURN_IF_ERROR(DecodeFrame(call.request_bytes(), ForRequests(context_.manager.budget()),
                                   relay, attachments));
    call.request_bytes().Clear();
    const v1::TensorEncoding encoding = relay.request().reply_encoding();
    if (!v1::TensorEncoding_IsValid(encoding))
      return Invalid("there is no encoding %d", static_cast<int>(encoding));
    relay.mutable_request()->set_reply_encoding(v1::ATTACHED);
    ExecuteRequest request(backend_, AccessOf(relay), *relay.mutable_request(),
                           std::move(attachments));
    const std::shared_ptr<Cancellation> cancellation = request.MakeCancellation(call.deadline());
    if (relay.is_given_up()) cancellation->Cancel();
    TY_RETURN_IF_ERROR(call.Open(cancellation, request.waits()));
    const auto adjust = [&](OpList& list) {
      const v1::RequestId& id = relay.id();
      list.id = {id.client(), id.sequence(), id.acknowledged(), FromMicros(id.retry_age_micros())};
      list.routing.is_direct = list.routing.is_relayed = true;
      list.routing.first_op = relay.op_number();
      list.routing.reply_encoding = encoding;
      list.scope = relay.scope() == 0 ? 0 : scopes_.StandIn(relay.session(), relay.scope());
      // Measure the outputs in the encoding that the client will get, and stay under gRPC's 2 GiB.
      list.reply_bytes = [encoding](const Value& value) {
        return EncodedBytesBound(value, encoding);
      };
      list.max_reply_bytes = std::clamp<int64_t>(relay.reply_bytes(), 0, INT32_MAX - (1 << 20));
    };
    const auto answer = [&call](ExecuteRequest::Reply reply) {
      call.reply_bytes().Swap(reply.message.get());
      call.End(reply.status);
    };
    request.Run(cancellation, answer, adjust);
    return call.Later();
  }

  absl::Status KeepScopes(UnaryCall&, const peer::Scopes& news, peer::Nothing&) {
    scopes_.Hear(news);
    return absl::OkStatus();
  }

  absl::Status Survey(UnaryCall& call, const peer::Survey& survey, peer::SurveyReply& reply) {
    context_.manager.pool().ScheduleLong("all listings",
                                         [&] { call.End(surveys_.Answer(survey, reply)); });
    return call.Later();
  }

  template <auto kTask>
  absl::Status DoTask(UnaryCall& call, const peer::Task& task, peer::TaskReply& reply) {
    workers_.Run<absl::Status>([&] { return kTask(context_, task, reply); },
                               std::bind_front(&UnaryCall::End, &call));
    return call.Later();
  }

  template <auto kTask>
  absl::Status DoStreamingTask(BlockingCall& call, peer::Task& task) {
    return kTask(context_, task, call);
  }

  template <auto kServe>
  absl::Status ServePart(BlockingCall& call, peer::SnapshotPart& part) {
    return kServe(context_, part, call);
  }

  absl::Status Follow(BlockingCall& call, peer::Hello& hello) {
    return roles_.standbys().Serve(call, hello);
  }
  absl::Status Move(BlockingCall& call, peer::Hello& hello) {
    return roles_.moves().Serve(call, hello);
  }

  const Context context_;
  const Backend backend_;
  Roles& roles_;
  Surveys& surveys_;
  GuestScopes& scopes_;
  // Separate from the Cluster's workers, which wait for these tasks and could use up the limit.
  Workers workers_;
};

}  // namespace

std::unique_ptr<Service> MakePeerService(const Context& context, const Backend& backend,
                                         Roles& roles, Surveys& surveys, GuestScopes& scopes) {
  return std::make_unique<PeerService>(context, backend, roles, surveys, scopes);
}

}  // namespace tensoryard::cluster
