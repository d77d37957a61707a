#include "server/tf_data/registrar.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/text.h"
#include "server/net/address.h"
#include "server/rpc/remote_server.h"
#include "tensorflow/data/service.pb.h"
#include "wire/framing.h"

namespace tensoryard {
namespace {

namespace tf = tensorflow::data;

constexpr std::chrono::seconds kDialTimeout(30);
constexpr int64_t kMaxReplyBytes = 64 << 10;

}  // namespace

void TfDataRegistrar::AddOwnAddress(const std::string& address) {
  own_.push_back(address);
  if (!IsWildcard(address) && HostOf(address) != "127.0.0.1" && HostOf(address) != "localhost")
    return;
  for (const char* host : {"127.0.0.1", "localhost"})
    own_.push_back(host + address.substr(address.rfind(':')));
}

bool TfDataRegistrar::IsOwnAddress(const std::string& address) const {
  return std::ranges::any_of(
      own_, [&](const std::string& own) { return absl::EqualsIgnoreCase(own, address); });
}

absl::Status TfDataRegistrar::CheckAllowed(const std::string& address) const {
  if (IsListed(address, allowed_)) return absl::OkStatus();
  return Error(absl::StatusCode::kPermissionDenied,
               "the daemon dials only what its --allow-dial lists, and %s is not there",
               Quote(address));
}

void TfDataRegistrar::Register(Request request, Callback<absl::StatusOr<std::string>> done) {
  tf::Registration registration;
  registration.mutable_dataset()->set_graph(std::move(request.graph));
  registration.set_metadata(request.metadata.SerializeAsString());
  if (!request.requested_id.empty()) registration.set_id(request.requested_id);
  const auto read_id = [](absl::StatusOr<grpc::ByteBuffer*> bytes) -> absl::StatusOr<std::string> {
    TY_RETURN_IF_ERROR(bytes.status());
    tf::DatasetId reply;
    TY_RETURN_IF_ERROR(ParseWeighed(**bytes, {}, reply).status());
    return reply.id();
  };
  RemoteServer(request.address, kMaxReplyBytes)
      .Call("/tensorflow.data.DispatcherService/GetOrRegisterDataset", registration,
            Now() + kDialTimeout, request.cancellation.get(),
            [read_id, done = std::move(done)](auto bytes) { done(read_id(std::move(bytes))); });
}

}  // namespace tensoryard
