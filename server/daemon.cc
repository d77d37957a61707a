#include "server/daemon.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <list>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/text.h"
#include "resources/durability/store.h"
#include "resources/snapshots/snapshots.h"
#include "server/cluster/cluster.h"
#include "server/health_service.h"
#include "server/machine.h"
#include "server/memory_reclaimer.h"
#include "server/monitor/routes.h"
#include "server/native/service.h"
#include "server/net/address.h"
#include "server/net/listener.h"
#include "server/reflection_service.h"
#include "server/tf_data/door.h"
#include "server/tf_data/registrar.h"
#include "server/tf_ps/door.h"

namespace tensoryard {
namespace {

constexpr std::chrono::milliseconds kHousekeepingPeriod(250);

// Replaces a wildcard host with this machine's name, so that others can dial the address.
std::string WithHostName(const std::string& address) {
  char host[HOST_NAME_MAX + 1] = {};
  if (!IsWildcard(address) || gethostname(host, HOST_NAME_MAX) != 0) return address;
  return host + address.substr(address.rfind(':'));
}

AccessPtr TensorFlowAccess(const Options& options) {
  return std::make_shared<const Access>("", "--tensorflow-rights", options.tensorflow_rights);
}

// Returns the rights of TensorFlow's clients on --listen. They cannot send a token, so they are
// refused there if the daemon has tokens, or a separate --tensorflow-listen address.
absl::StatusOr<AccessPtr> TensorFlowAtMainAddress(const Options& options) {
  if (options.tokens.empty() && options.tensorflow_listen.empty()) return Access::Unrestricted();
  return absl::UnauthenticatedError(
      "this daemon serves TensorFlow's clients only on the address of its --tensorflow-listen");
}

// Members are destroyed in reverse order, so each may use the members declared before it.
class DaemonImpl final : public Daemon {
 public:
  explicit DaemonImpl(const Options& options)
      : options_(options),
        budget_(options.memory_limit, options.spare_bytes()),
        activity_(std::chrono::ceil<std::chrono::nanoseconds>(
            std::chrono::duration<double>(options.slow_op_seconds))),
        calls_(options.max_streams),
        registrar_(options.allow_dial) {
    for (const auto& [pattern, bytes] : options.quotas) budget_.AddQuota(pattern, bytes);
  }

  ~DaemonImpl() override {
    if (reclaimer_ != nullptr) reclaimer_->Stop();
    if (phase_ != Phase::kServing) return;
    phase_ = Phase::kStopping;
    housekeeper_ = {};
    health_->SetServing(false);
    store_->StopCheckpoints();
    snapshots_->Stop();
    calls_.StopAll();
    store_->manager().Flush();
    if (cluster_ != nullptr) cluster_->Stop();
  }

  absl::Status Start() {
    TY_RETURN_IF_ERROR(LoadSecrets());
    TY_RETURN_IF_ERROR(OpenStore());
    snapshots_.emplace(*store_, admin().snapshot_backend(), options_.max_snapshots);
    TY_RETURN_IF_ERROR(StartGrpc());
    const std::vector<const WatchedFiles*> secrets(secrets_.begin(), secrets_.end());
    monitored_.emplace(Monitored{*store_, *datasets_, *gate_, activity_, calls_, areas_, secrets,
                                 admin(), is_ready_, *snapshots_,
                                 [this] { return tf_data_->AttachedWorkers(); }, addresses_.grpc});
    if (absl::Status status = StartHttp(options_.http); !status.ok()) {
      if (!options_.may_do_without_http) return status;
      LogWarning("there is no status page, and there are no metrics: %s", status.message());
    }
    if (http_ != nullptr)
      addresses_.page_url = absl::StrCat(tls_ ? "https://" : "http://", http_->address());
    housekeeper_ = std::jthread(std::bind_front(&DaemonImpl::KeepHouse, this));
    return absl::OkStatus();
  }

  absl::Status Recover() override {
    TY_RETURN_IF_ERROR(store_->Recover());
    budget_.ExcuseOverdrawnQuotas();
    datasets_->StartExpiry();
    tf_data_->StartSweeping();
    if (cluster_ != nullptr) TY_RETURN_IF_ERROR(cluster_->Start(PeerAddress()));
    TY_RETURN_IF_ERROR(snapshots_->Start());
    phase_ = Phase::kServing;
    if (cluster_ == nullptr) health_->SetServing(is_ready_ = true);
    return absl::OkStatus();
  }

  bool is_recovered() const override { return phase_ != Phase::kRecovering; }
  const std::string& data_dir() const override { return store_->path(); }
  const Addresses& addresses() const override { return addresses_; }

 private:
  absl::Status LoadSecrets() {
    if (!options_.tokens.empty())
      secrets_.push_back(&tokens_.emplace("the token file " + Printable(options_.tokens),
                                          StringList{options_.tokens}));
    if (!options_.tls_files.empty())
      secrets_.push_back(&tls_.emplace("the TLS files", options_.tls_files));
    for (WatchedFiles* files : secrets_) TY_RETURN_IF_ERROR(files->Load());
    if (tokens_ && !tls_ && !IsLoopback(options_.listen)) {
      LogWarning("without --tls-cert, tokens cross the network in the clear");
    }
    if (tokens_ && options_.allow_anonymous)
      LogWarning("--allow-anonymous has no effect beside --tokens");
    gate_.emplace(phase_, activity_, tokens_ ? &*tokens_ : nullptr);
    return absl::OkStatus();
  }

  absl::Status OpenStore() {
    if (!options_.cluster.is_on()) TY_RETURN_IF_ERROR(Cluster::CheckIsOutside(options_.data_dir));
    const Store::Options store_options = {
        .data_dir = options_.data_dir,
        .durability = options_.durability,
        .checkpoint_threshold = options_.checkpoint_threshold,
        .thread_count = MachineThreadCount(),
        .stream_bytes = options_.cluster.is_on() ? options_.cluster.buffer_bytes : 0};
    TY_ASSIGN_OR_RETURN(store_, Store::Open(store_options, budget_));
    store_->manager().LimitResources(options_.max_resources);
    store_->manager().committer().LimitWaiters(options_.max_waiters);
    TY_ASSIGN_OR_RETURN(FileRoot root, FileRoot::Create(options_.dataset_root));
    datasets_ = std::make_unique<DatasetEngine>(
        store_->manager(), std::move(root), std::chrono::seconds(options_.dataset_expiry_seconds),
        registrar_);
    reclaimer_ = std::make_unique<MemoryReclaimer>(store_->manager(), calls_, *datasets_);
    budget_.OnShortage(std::bind_front(&MemoryReclaimer::Relieve, reclaimer_.get()));
    TY_ASSIGN_OR_RETURN(checkpoint_root_,
                        FileRoot::Create(options_.checkpoint_root, FileRoot::Use::kCheckpoints));
    own_admin_ = ResourceAdmin::Of(*store_);
    if (!options_.cluster.is_on()) return absl::OkStatus();
    TY_ASSIGN_OR_RETURN(cluster_, Cluster::Create(options_.cluster, *store_, *datasets_,
                                                  options_.max_message_bytes));
    return absl::OkStatus();
  }

  ResourceAdmin& admin() { return cluster_ != nullptr ? *cluster_ : *own_admin_; }
  Router* router() { return cluster_ != nullptr ? &cluster_->router() : nullptr; }

  Backend BackendBehind(const Gate& gate) {
    return {store_->manager(),          *datasets_, gate, activity_, calls_,
            options_.max_message_bytes, router()};
  }

  void Keep(std::unique_ptr<Service> service, std::vector<grpc::Service*>& served) {
    served.push_back(&services_.emplace_back(std::move(service))->for_grpc());
  }

  // Appends reflection services that list the services now in `served`.
  void AddReflection(std::vector<grpc::Service*>& served) {
    std::vector<std::string> names;
    for (const auto& service : services_) {
      if (std::ranges::count(served, &service->for_grpc()) > 0) names.push_back(service->name());
    }
    if (std::ranges::count(served, &health_->for_grpc()) > 0) names.push_back(health_->name());
    for (auto& service : MakeReflectionServices(std::move(names), calls_, budget_))
      Keep(std::move(service), served);
  }

  std::vector<grpc::Service*> MakeTensorFlowDoor(absl::StatusOr<AccessPtr> rights) {
    const Gate& gate = other_gates_.emplace_back(phase_, activity_, nullptr, std::move(rights));
    const Service::Params params = {&gate, calls_, budget_};
    std::vector<grpc::Service*> services;
    for (auto& service : tf_data_->MakeServices(params, {cluster_.get()}))
      Keep(std::move(service), services);
    for (auto& service : parameter_server_->MakeServices(params))
      Keep(std::move(service), services);
    return services;
  }

  absl::Status StartGrpc() {
    const std::shared_ptr<grpc::ResourceQuota> quota = Listener::MakeQuota(options_);
    const bool is_local = IsLoopback(options_.listen) && (options_.tensorflow_listen.empty() ||
                                                          IsLoopback(options_.tensorflow_listen));
    dialer_.emplace(
        Dialer::Options{options_.allow_dial, is_local, options_.max_message_bytes, quota});
    parameter_server_.emplace(tf_ps::Door::Params{store_->manager(), activity_, *dialer_,
                                                  options_.max_message_bytes, router(), *datasets_,
                                                  checkpoint_root_});
    tf_data_.emplace(
        tf_data::Host{*datasets_, *dialer_, cluster_.get(),
                      TensorFlowAtMainAddress(options_).value_or(TensorFlowAccess(options_)),
                      advertised_, options_.max_message_bytes, options_.worker_count,
                      std::chrono::seconds(options_.worker_timeout_seconds), store_->path()});
    Listener::Params main = {
        options_.listen,         "--listen",
        tls_ ? &*tls_ : nullptr, MakeTensorFlowDoor(TensorFlowAtMainAddress(options_)),
        BackendBehind(*gate_),   options_.shares_memory ? &areas_ : nullptr};
    Keep(MakeNativeService(*store_, admin(), *snapshots_, BackendBehind(*gate_)), main.services);
    main.services.push_back(&health_->for_grpc());
    if (cluster_ != nullptr) {
      const Gate& gate = other_gates_.emplace_back(gate_->ForPeers());
      Keep(cluster_->MakePeerService(BackendBehind(gate)), main.services);
      for (auto& service : tf_data_->MakeServices({&gate, calls_, budget_}, {cluster_.get(), true}))
        Keep(std::move(service), main.services);
    }
    AddReflection(main.services);
    TY_ASSIGN_OR_RETURN(listener_, Listener::Start(options_, main, *quota));
    advertised_ = addresses_.grpc = listener_->address();

    if (!options_.tensorflow_listen.empty()) {
      std::vector<grpc::Service*> services = MakeTensorFlowDoor(TensorFlowAccess(options_));
      AddReflection(services);
      const Listener::Params params = {options_.tensorflow_listen, "--tensorflow-listen", nullptr,
                                       services};
      TY_ASSIGN_OR_RETURN(tensorflow_listener_, Listener::Start(options_, params, *quota));
      advertised_ = addresses_.tensorflow = tensorflow_listener_->address();
    }
    registrar_.AddOwnAddress(addresses_.grpc);
    registrar_.AddOwnAddress(advertised_);
    if (!options_.advertise.empty()) advertised_ = options_.advertise;
    if (options_.advertise.empty() && options_.tensorflow_listen.empty())
      advertised_ = PeerAddress();
    advertised_ = WithHostName(advertised_);
    registrar_.AddOwnAddress(advertised_);
    return absl::OkStatus();
  }

  std::string PeerAddress() const {
    return options_.cluster.address.empty() ? WithHostName(addresses_.grpc)
                                            : options_.cluster.address;
  }

  absl::Status StartHttp(const std::string& address) {
    if (address.empty()) return absl::OkStatus();
    const bool only_localhost = !tokens_ && !options_.allow_anonymous;
    http_.reset();
    const auto route = std::bind_front(Route, std::cref(*monitored_), only_localhost);
    TY_ASSIGN_OR_RETURN(http_, HttpServer::Start(address, tls_ ? tls_->current() : nullptr, route));
    return absl::OkStatus();
  }

  void KeepHouse(const std::stop_token& stop) {
    MemoryReturner returner(std::clamp<int64_t>(options_.memory_limit / 16, 8 << 20, 128 << 20));
    const std::string http_address = http_ != nullptr ? http_->address() : "";
    while (SleepUnlessStopped(stop, kHousekeepingPeriod)) {
      if (tokens_) tokens_->Poll();
      // The HTTP library reads its certificate only at startup, so restart the server when the TLS
      // files change. A failed restart is retried in the next round.
      if ((tls_ && tls_->Poll()) || http_ == nullptr) StartHttp(http_address).IgnoreError();
      calls_.DropStalled(std::chrono::seconds(options_.client_timeout_seconds));
      listener_->Sweep();
      parameter_server_->Sweep();
      dialer_->HangUpIdle();
      if (phase_ != Phase::kServing) continue;
      if (reclaimer_->HasCompacted()) returner.NoteCompaction();
      returner.Poll(budget_.used());
      if (cluster_ == nullptr) continue;
      cluster_->Sweep();
      // Report ready only after catching up. Otherwise a rolling update could go on to stop the
      // daemon with the shard's only complete copy.
      if (!is_ready_ && cluster_->HasCaughtUp()) health_->SetServing(is_ready_ = true);
    }
  }

  const Options options_;
  Addresses addresses_;
  std::atomic<Phase> phase_ = Phase::kRecovering;
  std::atomic<bool> is_ready_ = false;
  MemoryBudget budget_;
  AreaBudget areas_{budget_};
  Activity activity_;
  OpenCalls calls_;

  std::optional<Watched<Tokens>> tokens_;
  std::optional<Watched<TlsFiles>> tls_;
  std::vector<WatchedFiles*> secrets_;
  std::optional<Gate> gate_;
  std::list<Gate> other_gates_;

  // Declared early because the members below may call it while they are destroyed. After Stop it no
  // longer uses them.
  std::unique_ptr<MemoryReclaimer> reclaimer_;
  std::unique_ptr<Store> store_;
  TfDataRegistrar registrar_;
  std::string advertised_;
  std::unique_ptr<DatasetEngine> datasets_;
  std::unique_ptr<ResourceAdmin> own_admin_;
  std::unique_ptr<Cluster> cluster_;  // Null without --etcd.
  std::optional<Snapshots> snapshots_;
  FileRoot checkpoint_root_;
  std::optional<Dialer> dialer_;
  std::optional<tf_data::Door> tf_data_;
  std::optional<tf_ps::Door> parameter_server_;
  std::optional<Monitored> monitored_;
  // Only the housekeeper thread touches this once it has started.
  std::unique_ptr<HttpServer> http_;

  std::unique_ptr<HealthService> health_ = HealthService::Create(calls_, budget_);
  std::vector<std::unique_ptr<Service>> services_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Listener> tensorflow_listener_;
  std::jthread housekeeper_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Listen(const Options& options) {
  auto daemon = std::make_unique<DaemonImpl>(options);
  TY_RETURN_IF_ERROR(daemon->Start());
  return daemon;
}

}  // namespace tensoryard
