#include "server/tf_data/dialer.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "server/address.h"
#include "tensor/text.h"
#include "tensorflow/data/service.grpc.pb.h"

namespace tensoryard {
namespace {

namespace tf = tensorflow::data;

constexpr std::chrono::seconds kDialTimeout(30);

}  // namespace

void TfDataDialer::AddOwnAddress(const std::string& address) {
  own_.push_back(address);
  if (!IsWildcard(address) && HostOf(address) != "127.0.0.1" && HostOf(address) != "localhost")
    return;
  for (const char* host : {"127.0.0.1", "localhost"})
    own_.push_back(host + address.substr(address.rfind(':')));
}

bool TfDataDialer::IsOwnAddress(const std::string& address) const {
  return std::ranges::any_of(
      own_, [&](const std::string& own) { return absl::EqualsIgnoreCase(own, address); });
}

absl::Status TfDataDialer::CheckAllowed(const std::string& address) const {
  const std::string host = HostOf(address);
  const std::string port = address.substr(std::min(host.size() + 1, address.size()));
  const bool has_port = !port.empty() && std::ranges::all_of(port, absl::ascii_isdigit);
  for (const std::string& allowed : allowed_) {
    if (has_port &&
        (absl::EqualsIgnoreCase(allowed, address) || absl::EqualsIgnoreCase(allowed, host + ":*")))
      return absl::OkStatus();
  }
  return Error(absl::StatusCode::kPermissionDenied,
               "the daemon dials only what its --allow-dial lists, and %s is not there",
               Quote(address));
}

void TfDataDialer::Register(Request request, Callback<absl::StatusOr<std::string>> done) {
  struct Call {
    std::unique_ptr<tf::DispatcherService::Stub> stub;
    grpc::ClientContext context;
    tf::Registration registration;
    tf::DatasetId reply;
  };
  grpc::ChannelArguments arguments;
  // Neither a proxy nor a name server's records may send the call anywhere else.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  const auto call = std::make_shared<Call>();
  call->stub = tf::DispatcherService::NewStub(grpc::CreateCustomChannel(
      "dns:///" + request.address, grpc::InsecureChannelCredentials(), arguments));
  call->registration.mutable_dataset()->set_graph(std::move(request.graph));
  call->registration.set_metadata(request.metadata.SerializeAsString());
  if (!request.requested_id.empty()) call->registration.set_id(request.requested_id);
  const Instant deadline =
      std::min(Now() + kDialTimeout,
               request.cancellation != nullptr ? request.cancellation->deadline() : kNever);
  call->context.set_deadline(std::chrono::system_clock::now() + (deadline - Now()));
  if (request.cancellation != nullptr) {
    request.cancellation->Watch([weak = std::weak_ptr(call)] {
      if (const auto running = weak.lock()) running->context.TryCancel();
    });
  }
  call->stub->async()->GetOrRegisterDataset(
      &call->context, &call->registration, &call->reply,
      [call, address = request.address, done = std::move(done)](const grpc::Status& status) {
        if (status.ok()) return done(call->reply.id());
        // UNAVAILABLE would say that this daemon is.
        const bool is_outage = status.error_code() == grpc::UNAVAILABLE;
        done(Error(is_outage ? absl::StatusCode::kFailedPrecondition
                             : static_cast<absl::StatusCode>(status.error_code()),
                   "the server at %s %s: %s", address, is_outage ? "cannot be reached" : "answered",
                   Printable(status.error_message())));
      });
}

}  // namespace tensoryard
