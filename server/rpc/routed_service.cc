#include "server/rpc/routed_service.h"

#include "absl/strings/str_cat.h"

namespace tensoryard {
namespace {

// Wraps a call that runs on this daemon, and holds its permit until it ends. Deletes itself.
class AdmittedCall final : public UnaryCall {
 public:
  AdmittedCall(UnaryCall& call, std::unique_ptr<Router::Permit> permit,
               std::shared_ptr<Cancellation> wait)
      : call_(call), permit_(std::move(permit)), wait_(std::move(wait)) {}

  absl::Status Serve(absl::FunctionRef<absl::Status(UnaryCall&)> handle) {
    UnaryCall& call = call_;
    const absl::Status status = handle(*this);
    if (!is_later_) End(status);
    Release();
    return call.Later();
  }

  const AccessPtr& access() const override { return call_.access(); }
  std::chrono::system_clock::time_point deadline() const override { return call_.deadline(); }
  std::string peer_host() const override { return call_.peer_host(); }
  grpc::ByteBuffer& request_bytes() override { return call_.request_bytes(); }
  grpc::ByteBuffer& reply_bytes() override { return call_.reply_bytes(); }
  void AddTrailer(const std::string& name, const std::string& value) override {
    call_.AddTrailer(name, value);
  }

  absl::Status Open(std::shared_ptr<Cancellation> cancellation, bool waits) override {
    wait_->Watch([cancellation] { cancellation->Cancel(); });
    if (!wait_->Check().ok()) cancellation->Cancel();
    return call_.Open(std::move(cancellation), waits);
  }

  absl::Status Later() override {
    is_later_ = true;
    return absl::OkStatus();
  }

  void End(const absl::Status& status) override {
    const absl::Status standing = std::exchange(permit_, nullptr)->Check(status);
    call_.End(standing.ok() ? status : standing);
    Release();
  }

 private:
  // End and the handler's return race. Whichever comes second deletes the wrapper.
  void Release() {
    if (parties_.fetch_sub(1) == 1) delete this;
  }

  UnaryCall& call_;
  std::unique_ptr<Router::Permit> permit_;
  const std::shared_ptr<Cancellation> wait_;
  bool is_later_ = false;
  std::atomic<int> parties_ = 2;
};

}  // namespace

absl::Status RoutedService::Route(UnaryCall& call, const char* method, int slot,
                                  const Message& request,
                                  absl::FunctionRef<absl::Status(UnaryCall&)> handle) {
  if (way_.router == nullptr) return handle(call);
  const auto wait = std::make_shared<Cancellation>();
  absl::StatusOr<std::unique_ptr<Router::Permit>> permit = way_.router->Enter(slot, wait);
  if (permit.ok()) return (new AdmittedCall(call, *std::move(permit), wait))->Serve(handle);
  if (way_.is_for_peers) return permit.status();
  TY_RETURN_IF_ERROR(call.Open(wait, /*waits=*/true));
  way_.router->Forward(slot, absl::StrCat(name_, "/", method), request, wait, call.reply_bytes(),
                       std::bind_front(&UnaryCall::End, &call));
  return call.Later();
}

}  // namespace tensoryard
