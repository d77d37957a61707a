#include "server/health_service.h"

#include <mutex>
#include <set>

#include "grpc/health/v1/health.pb.h"
#include "server/rpc/stream.h"
#include "wire/framing.h"

namespace tensoryard {
namespace {

using Request = grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;

// Watch calls have their own limit, so that callers without a token cannot use up --max-streams.
constexpr size_t kMaxWatchers = 4096;

bool IsKnown(const Request& request) {
  return request.service().empty() || request.service() == "tensoryard.v1.Tensoryard";
}

class Health final : public HealthService {
 public:
  Health(OpenCalls& calls, MemoryBudget& budget)
      : HealthService("grpc.health.v1.Health", {nullptr, calls, budget}) {
    Add("Check", &Health::Check);
    AddStream("Watch", [this](auto&, const AccessPtr&) -> ByteStream* {
      const std::lock_guard lock(mu_);
      if (watchers_.size() < kMaxWatchers) return *watchers_.insert(new Watcher(*this)).first;
      return new RefusedStream(Error(absl::StatusCode::kResourceExhausted,
                                     "at most %d clients may watch at once", kMaxWatchers));
    });
  }

  void SetServing(bool serving) override {
    const std::lock_guard lock(mu_);
    status_ = serving ? Response::SERVING : Response::NOT_SERVING;
    for (Watcher* watcher : std::set(watchers_)) watcher->Advance();
  }

 private:
  // One Watch call. It reads the request, then sends the current status and every change.
  class Watcher final : public ByteStream {
   public:
    explicit Watcher(Health& health) : health_(health) { StartRead(&bytes_); }

    // Sends the status if it has changed and no write is in flight. Requires the service's lock.
    void Advance() {
      const auto status = is_known_ ? health_.status_ : Response::SERVICE_UNKNOWN;
      if (is_busy_ || status == response_.status() || !health_.watchers_.contains(this)) return;
      is_busy_ = true;
      response_.set_status(status);
      EncodeFrame(response_, {}, bytes_);
      StartWrite(&bytes_);
    }

   private:
    void OnReadDone(bool ok) override {
      Request request;
      const Allocator allocator = {.budget = &health_.params().budget};
      const absl::Status status =
          ok ? ParseWeighed(bytes_, allocator, request).status() : Invalid("no request came");
      if (!status.ok()) return End(status);
      const std::lock_guard lock(health_.mu_);
      is_known_ = IsKnown(request);
      OnWriteDone(true);
    }

    void OnWriteDone(bool ok) override {
      const std::lock_guard lock(health_.mu_);
      is_busy_ = !ok;
      Advance();
    }

    void OnCancel() override { End(absl::CancelledError()); }
    void OnDone() override { delete this; }

    void End(const absl::Status& status) {
      {
        const std::lock_guard lock(health_.mu_);
        if (health_.watchers_.erase(this) == 0) return;
      }
      Finish(ToGrpc(status));
    }

    Health& health_;
    grpc::ByteBuffer bytes_;
    Response response_;
    bool is_known_ = false;
    bool is_busy_ = true;
  };

  absl::Status Check(UnaryCall&, const Request& request, Response& response) {
    const std::lock_guard lock(mu_);
    response.set_status(status_);
    return IsKnown(request) ? absl::OkStatus() : absl::NotFoundError("there is no such service");
  }

  // Recursive, because gRPC may call OnWriteDone on the thread that starts the write.
  std::recursive_mutex mu_;
  Response::ServingStatus status_ = Response::NOT_SERVING;
  std::set<Watcher*> watchers_;
};

}  // namespace

std::unique_ptr<HealthService> HealthService::Create(OpenCalls& calls, MemoryBudget& budget) {
  return std::make_unique<Health>(calls, budget);
}

}  // namespace tensoryard
