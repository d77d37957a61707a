#include "client/cpp/internal/connection.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/text.h"
#include "client/cpp/internal/request_ids.h"
#include "client/cpp/internal/retries.h"
#include "client/cpp/internal/shard_router.h"
#include "grpc/health/v1/health.pb.h"
#include "tensor/status.h"
#include "tensoryard/v1/service.pb.h"
#include "wire/framing.h"

namespace tensoryard::client {
namespace {

using google::protobuf::Message;

// A longer wait continues in a new request, because a retry must stay within the daemon's retry
// window. A new request also detects a connection that has died silently.
constexpr absl::Duration kWaitSlice = absl::Minutes(4);
// How long after a wait's deadline the reply may still arrive. Hanging up at the deadline could
// lose a tuple that the daemon has already sent.
constexpr absl::Duration kWaitGrace = absl::Seconds(2);

// An op that uses another op's output cannot be resent alone. A transaction is always resent whole.
bool NeedsEarlierOps(const Op& op) {
  return !op.is_in_transaction && std::ranges::any_of(op.inputs, [](const auto& input) {
    return std::holds_alternative<OutputRef>(input.second);
  });
}

class CallTransfer final : public Transfer {
 public:
  CallTransfer(GrpcChannel& channel, const std::string& method, absl::Duration timeout)
      : call_(channel, method), timeout_(timeout) {}

  absl::StatusOr<bool> Send(const Message& request, bool last) override {
    return call_.Send(Serialize(request), last, absl::Now() + timeout_);
  }

  absl::StatusOr<bool> Receive(Message& reply) override {
    grpc::ByteBuffer bytes;
    TY_ASSIGN_OR_RETURN(const bool replied, call_.Receive(absl::Now() + timeout_, bytes));
    if (replied) TY_RETURN_IF_ERROR(Parse(bytes, reply));
    return replied;
  }

 private:
  GrpcCall call_;
  const absl::Duration timeout_;
};

struct CallScope final : Scope {
  explicit CallScope(DaemonPtr to)
      : daemon(std::move(to)), call(daemon->channel(), MethodPath("OpenScope")) {}
  uint64_t id() const override { return response.scope(); }

  const DaemonPtr daemon;
  GrpcCall call;
  v1::OpenScopeResponse response;
};

class GrpcConnection final : public Connection {
 public:
  GrpcConnection(const std::string& address, absl::Duration timeout, DaemonPtr first,
                 std::unique_ptr<ClusterMap> cluster_map)
      : address_(address),
        timeout_(timeout),
        max_message_bytes_(first->max_message_bytes()),
        first_(std::move(first)),
        cluster_map_(std::move(cluster_map)),
        router_(cluster_map_ != nullptr ? std::make_unique<ShardRouter>(*cluster_map_) : nullptr) {
    // Fetch the split rules now, while the home daemon is known to answer.
    if (router_ != nullptr) router_->Rules(absl::InfiniteFuture());
  }

  int64_t max_message_bytes() const override { return max_message_bytes_; }

  int64_t CountOutages(bool after_failure) override {
    if (cluster_map_ == nullptr) return outage_count_ + home()->streams().lost_count();
    return outage_count_ + cluster_map_->CountChanges(/*looks_again=*/after_failure);
  }

  void NoteTable(const ResourceInfo& info) override {
    if (router_ != nullptr) router_->NoteTable(info);
  }

  absl::Status Unary(const std::string& method, const Message& request, Message& response,
                     const CallOptions& options, v1::RequestId* id) override {
    return Retry(options, id, [&](const DaemonPtr& daemon, absl::Time deadline) {
      GrpcCall call(daemon->channel(), MethodPath(method));
      return Ask(call, request, response, deadline);
    });
  }

  absl::Status LongUnary(const std::string& method, const Message& request, Message& response,
                         const CallOptions& options, v1::RequestId* id) override {
    if (options.timeout) return Unary(method, request, response, options, id);
    return Retry(options, id, [&](const DaemonPtr& daemon, absl::Time& deadline) {
      GrpcCall call(daemon->channel(), MethodPath(method));
      const absl::Time start = absl::Now();
      absl::Status status = Ask(call, request, response, absl::InfiniteFuture());
      deadline += absl::Now() - start;
      return status;
    });
  }

  absl::Status CheckHealth(const CallOptions& options) override {
    using Response = grpc::health::v1::HealthCheckResponse;
    const absl::Time deadline = absl::Now() + Timeout(options);
    // gRPC restores a lost connection only while a thread polls it for longer than the back-off.
    const absl::Duration patience = std::min(absl::Seconds(1), Timeout(options) / 2);
    const DaemonPtr daemon = cluster_map_ != nullptr ? home() : RenewedLink();
    daemon->channel().channel->WaitForConnected(absl::ToChronoTime(absl::Now() + patience));
    GrpcCall call(daemon->channel(), "/grpc.health.v1.Health/Check");
    Response response;
    TY_RETURN_IF_ERROR(
        Explain(Ask(call, grpc::health::v1::HealthCheckRequest(), response, deadline), options));
    if (response.status() == Response::SERVING) return absl::OkStatus();
    return Error(absl::StatusCode::kUnavailable,
                 "the daemon is %s: it is recovering, catching up or stopping",
                 Response::ServingStatus_Name(response.status()));
  }

  absl::Status RunTransfer(const std::string& method, const CallOptions& options, v1::RequestId* id,
                           const std::function<absl::Status(Transfer&)>& attempt) override {
    return Retry(options, id, [&](const DaemonPtr& daemon, absl::Time& deadline) {
      CallTransfer transfer(daemon->channel(), MethodPath(method), Timeout(options));
      absl::Status status = attempt(transfer);
      deadline = absl::Now() + Timeout(options);
      return status;
    });
  }

  absl::Status Execute(absl::Span<const Op> ops, uint64_t scope, const CallOptions& options,
                       std::vector<Outputs>& outputs) override {
    Request request(ops, scope);
    const auto attempt = [&](const DaemonPtr& daemon, absl::Time deadline) {
      return Send(*daemon, request, deadline, absl::ZeroDuration());
    };
    TY_RETURN_IF_ERROR(Retry(options, request.proto.mutable_id(), attempt));
    std::ranges::move(request.outputs, std::back_inserter(outputs));
    return request.status;
  }

  absl::Status ExecuteWaiting(absl::Span<const Op> ops, uint64_t scope, const CallOptions& options,
                              std::vector<Outputs>& outputs) override {
    absl::Time since = absl::Now();
    const absl::Time end = since + options.timeout.value_or(absl::InfiniteDuration());
    const absl::Duration slice =
        std::ranges::any_of(ops, NeedsEarlierOps) ? absl::InfiniteDuration() : kWaitSlice;
    for (absl::Time start = since;; start = absl::Now()) {
      const absl::Time slice_end = std::min(end, start + slice);
      Request request(ops, scope);
      const auto attempt = [&](const DaemonPtr& daemon, absl::Time& outage_end) {
        const bool is_first = start == since && !request.is_retry();
        const absl::Duration waited = is_first ? absl::ZeroDuration() : absl::Now() - since;
        request.proto.set_waited_micros(std::max<int64_t>(0, absl::ToInt64Microseconds(waited)));
        absl::Status sent = Send(*daemon, request, std::max(slice_end, absl::Now()), kWaitGrace);
        outage_end = std::min(end, absl::Now() + timeout_);
        const bool is_silent = absl::IsDeadlineExceeded(sent) && slice_end < end;
        return is_silent ? absl::UnavailableError("it has stopped answering") : sent;
      };
      TY_RETURN_IF_ERROR(Retry(options, request.proto.mutable_id(), attempt));
      const size_t done = outputs.size();
      std::ranges::move(request.outputs, std::back_inserter(outputs));
      if (slice_end == end || !absl::IsDeadlineExceeded(request.status)) return request.status;
      if (outputs.size() > done) since = start;
      ops.remove_prefix(outputs.size() - done);
    }
  }

  absl::StatusOr<Traits> TraitsOf(absl::Span<const Op> ops, const CallOptions& options) override {
    std::unique_lock lock(mu_);
    if (traits_.empty()) {
      lock.unlock();
      v1::ListOpsResponse all;
      TY_RETURN_IF_ERROR(Unary("ListOps", v1::ListOpsRequest(), all, options, nullptr));
      lock.lock();
      for (const v1::OpDef& def : all.ops()) {
        traits_[def.name()] = {def.waits(), def.uses_scope()};
        for (const std::string& alias : def.aliases()) traits_[alias] = traits_[def.name()];
      }
    }
    Traits traits;
    for (const Op& op : ops) {
      if (const auto found = traits_.find(op.name); found != traits_.end())
        traits = {traits.waits || found->second.waits,
                  traits.uses_scope || found->second.uses_scope};
    }
    return traits;
  }

  absl::StatusOr<std::unique_ptr<Scope>> OpenScope(const CallOptions& options) override {
    std::unique_ptr<CallScope> scope;
    TY_RETURN_IF_ERROR(Retry(options, nullptr, [&](const DaemonPtr& daemon, absl::Time deadline) {
      scope = std::make_unique<CallScope>(daemon);
      return Ask(scope->call, v1::OpenScopeRequest(), scope->response, deadline);
    }));
    return scope;
  }

  absl::StatusOr<uint64_t> OwnScope(const CallOptions& options) override {
    std::unique_lock lock(scope_mu_);
    const auto is_open = [this] {
      auto* scope = static_cast<CallScope*>(own_scope_.get());
      return scope != nullptr && (cluster_map_ == nullptr || scope->daemon == home()) &&
             scope->call.IsOpen();
    };
    if (is_open()) return own_scope_->id();
    lock.unlock();  // So that no caller waits out another's timeout.
    TY_ASSIGN_OR_RETURN(std::unique_ptr<Scope> opened, OpenScope(options));
    lock.lock();
    if (!is_open()) own_scope_ = std::move(opened);
    return own_scope_->id();
  }

 private:
  absl::Duration Timeout(const CallOptions& options) const {
    return options.timeout.value_or(timeout_);
  }

  // Makes one attempt. The daemon is told `deadline`, and the client waits `grace` longer for a
  // reply.
  absl::Status Send(DaemonConnection& daemon, Request& request, absl::Time deadline,
                    absl::Duration grace) {
    std::optional<absl::Status> sent;
    if (router_ != nullptr) sent = router_->TryDirect(request, deadline, grace);
    if (!sent) sent = Exchange(daemon, request, deadline, grace, max_message_bytes());
    return sent->ok() && absl::IsUnavailable(request.status) ? request.status : *sent;
  }

  // Runs `attempt(daemon, deadline)` under the retry rule, with one request id in `id`.
  template <typename Attempt>
  absl::Status Retry(const CallOptions& options, v1::RequestId* id, Attempt attempt) {
    const RequestIds::Loan loan(ids_, id);
    bool is_retry = false;
    const auto send = [&](absl::Time& deadline) {
      if (std::exchange(is_retry, true)) loan.MarkRetry();
      absl::Status status = attempt(home(), deadline);
      if (absl::IsUnavailable(status)) ++outage_count_;
      return status;
    };
    const auto probe = [this](absl::Time deadline) {
      return cluster_map_ != nullptr ? cluster_map_->Refresh(deadline) : AwaitDaemon(deadline);
    };
    const absl::Time deadline = absl::Now() + Timeout(options);
    return Explain(RetryThroughOutages(deadline, cluster_map_ != nullptr, send, probe), options);
  }

  // Probes the daemon once. FAILED_PRECONDITION if it answers but is still recovering.
  absl::Status AwaitDaemon(absl::Time deadline) {
    TY_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse info, RenewedLink()->AskForInfo(deadline));
    max_message_bytes_ = info.max_message_bytes();
    return info.recovering() ? absl::FailedPreconditionError("it is still recovering its data")
                             : absl::OkStatus();
  }

  // Outside a cluster: returns the DaemonConnection, first replacing it if it cannot connect.
  DaemonPtr RenewedLink() {
    DaemonPtr daemon = first();
    DaemonPtr renewed = DaemonConnection::RenewIfUnconnected(daemon);
    if (renewed == daemon) return daemon;
    renewed->streams().AllowSockets();
    const std::lock_guard lock(first_mu_);
    if (first_ != daemon) return first_;
    first_ = renewed;
    outage_count_ += daemon->streams().lost_count();  // So that CountOutages never falls.
    return renewed;
  }

  DaemonPtr first() const {
    const std::lock_guard lock(first_mu_);
    return first_;
  }

  DaemonPtr home() const { return cluster_map_ != nullptr ? cluster_map_->home() : first(); }

  absl::Status Explain(const absl::Status& status, const CallOptions& options) const {
    const bool is_late = absl::IsDeadlineExceeded(status) || absl::IsUnavailable(status);
    if (const std::string cause = is_late && cluster_map_ ? cluster_map_->DescribeProblem() : "";
        !cause.empty()) {
      return Error(status.code(), "the cluster at %s did not answer within %s: %s", address_,
                   absl::FormatDuration(Timeout(options)), Printable(cause));
    }
    if (absl::IsDeadlineExceeded(status)) {
      return Error(status.code(), "the daemon at %s did not answer within %s", address_,
                   absl::FormatDuration(Timeout(options)));
    }
    if (!absl::IsUnavailable(status)) return status;
    return Annotate(status, absl::StrCat("the daemon at ", address_, " cannot be reached"));
  }

  const std::string address_;
  const absl::Duration timeout_;
  std::atomic<int64_t> max_message_bytes_;
  mutable std::mutex first_mu_;
  // The connection to the only daemon, or to the first daemon of a cluster that answered. Guarded
  // by first_mu_.
  DaemonPtr first_;
  // Both null unless it is a cluster.
  const std::unique_ptr<ClusterMap> cluster_map_;
  const std::unique_ptr<ShardRouter> router_;
  std::atomic<int64_t> outage_count_ = 0;
  RequestIds ids_;
  std::mutex mu_;
  std::map<std::string, Traits> traits_;  // Guarded by mu_.
  std::mutex scope_mu_;
  std::unique_ptr<Scope> own_scope_;  // Guarded by scope_mu_.
};

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const std::string& address,
                                                             const ClientOptions& options) {
  const std::vector<std::string> addresses = SplitAddresses(address);
  TY_ASSIGN_OR_RETURN(const auto greeted, DaemonConnection::Greet(addresses, options));
  const auto& [daemon, info] = greeted;
  if (info.cluster().empty() && addresses.size() > 1) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "several addresses must be those of one cluster, but %s is in none",
                 Printable(daemon->address()));
  }
  if (info.cluster().empty()) daemon->streams().AllowSockets();
  auto cluster_map = info.cluster().empty()
                         ? nullptr
                         : std::make_unique<ClusterMap>(addresses, options.credentials, daemon);
  return std::make_shared<GrpcConnection>(address, options.timeout, daemon, std::move(cluster_map));
}

absl::Status Connection::Probe(const std::string& address, const ClientOptions& options) {
  absl::Status status;
  for (const std::string& each : SplitAddresses(address)) {
    TY_ASSIGN_OR_RETURN(const DaemonPtr daemon, DaemonConnection::Open(each, options.credentials));
    status = GrpcConnection(each, options.connect_timeout, daemon, nullptr).CheckHealth({});
    if (status.ok()) break;
  }
  return status;
}

absl::StatusOr<ResourceInfo> Connection::Describe(const Handle& handle,
                                                  const CallOptions& options) {
  v1::DescribeResourceRequest request;
  ToProto(handle, *request.mutable_resource());
  v1::DescribeResourceResponse response;
  TY_RETURN_IF_ERROR(Unary("DescribeResource", request, response, options));
  TY_ASSIGN_OR_RETURN(ResourceInfo info, FromProto(response.info()));
  NoteTable(info);
  return info;
}

absl::Status Connection::Delete(const Handle& handle, const CallOptions& options) {
  v1::DeleteResourceRequest request;
  ToProto(handle, *request.mutable_resource());
  v1::DeleteResourceResponse response;
  return Unary("DeleteResource", request, response, options, request.mutable_id());
}

Tensor RandomId() { return Tensor::Scalar(absl::Uniform<int64_t>(absl::BitGen(), 1, INT64_MAX)); }

absl::StatusOr<Outputs> Connection::Run(const Op& op, const CallOptions& options, uint64_t scope) {
  std::vector<Outputs> outputs;
  TY_RETURN_IF_ERROR(Execute({&op, 1}, scope, options, outputs));
  return std::move(outputs.at(0));
}

absl::StatusOr<Outputs> Connection::RunWaiting(const Op& op, const CallOptions& options) {
  std::vector<Outputs> outputs;
  TY_RETURN_IF_ERROR(ExecuteWaiting({&op, 1}, 0, options, outputs));
  return std::move(outputs.at(0));
}

}  // namespace tensoryard::client
