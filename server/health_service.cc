#include "server/health_service.h"

#include <mutex>
#include <optional>
#include <set>

#include "grpc/health/v1/health.grpc.pb.h"

namespace tensoryard {
namespace {

using Request = grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;

bool IsKnown(const Request& request) {
  return request.service().empty() || request.service() == "tensoryard.v1.Tensoryard";
}

class Health final : public HealthService, public grpc::health::v1::Health::CallbackService {
 public:
  grpc::Service& service() override { return *this; }

  void SetServing(bool serving) override {
    const std::lock_guard lock(mu_);
    status_ = serving ? Response::SERVING : Response::NOT_SERVING;
    for (Watcher* watcher : std::set(watchers_)) watcher->Advance();
  }

 private:
  // Sends the status, and then each change of it.
  class Watcher final : public grpc::ServerWriteReactor<Response> {
   public:
    Watcher(Health& health, bool is_known) : health_(health), is_known_(is_known) {
      const std::lock_guard lock(health_.mu_);
      health_.watchers_.insert(this);
      Advance();
    }

    // Under the service's lock.
    void Advance() {
      const auto status = is_known_ ? health_.status_ : Response::SERVICE_UNKNOWN;
      if (writing_ || status == response_.status()) return;
      writing_ = true;
      response_.set_status(status);
      StartWrite(&response_);
    }

   private:
    void OnWriteDone(bool ok) override {
      const std::lock_guard lock(health_.mu_);
      writing_ = !ok;
      if (health_.watchers_.contains(this)) Advance();
    }

    void OnCancel() override {
      {
        const std::lock_guard lock(health_.mu_);
        health_.watchers_.erase(this);
      }
      Finish(grpc::Status::CANCELLED);
    }

    void OnDone() override { delete this; }

    Health& health_;
    const bool is_known_;
    Response response_;
    bool writing_ = false;
  };

  grpc::ServerUnaryReactor* Check(grpc::CallbackServerContext* context, const Request* request,
                                  Response* response) override {
    {
      const std::lock_guard lock(mu_);
      response->set_status(status_);
    }
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(IsKnown(*request) ? grpc::Status::OK
                                      : grpc::Status(grpc::NOT_FOUND, "there is no such service"));
    return reactor;
  }

  grpc::ServerWriteReactor<Response>* Watch(grpc::CallbackServerContext*,
                                            const Request* request) override {
    return new Watcher(*this, IsKnown(*request));
  }

  std::recursive_mutex mu_;  // gRPC may react to a write on the thread that starts it.
  Response::ServingStatus status_ = Response::NOT_SERVING;
  std::set<Watcher*> watchers_;
};

}  // namespace

std::unique_ptr<HealthService> HealthService::Create() { return std::make_unique<Health>(); }

}  // namespace tensoryard
