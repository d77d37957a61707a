#include "server/cluster/cluster.h"

#include "base/log.h"
#include "base/text.h"
#include "grpcpp/support/byte_buffer.h"
#include "resources/names.h"
#include "server/cluster/membership/succession.h"
#include "server/cluster/peer_service.h"
#include "server/cluster/routing/cluster_snapshots.h"
#include "server/cluster/routing/op_router.h"
#include "wire/framing.h"

namespace tensoryard {
namespace cluster {
namespace {

// Implements Cluster by wiring the parts together. Its fields are destroyed in reverse order, so
// each may use the ones declared before it.
class ClusterImpl final : public Cluster {
 public:
  ClusterImpl(Settings settings, Store& store, DatasetEngine& datasets, int64_t max_message_bytes)
      : settings_(std::move(settings)),
        shards_(directory_, store.manager()),
        context_{store, store.manager(), directory_, admission_, shards_, max_message_bytes},
        router_(context_, datasets, coordinator_, relay_, swaps_, containers_, workers_) {}

  ~ClusterImpl() override { Stop(); }

  absl::Status CheckFiles() const {
    TY_RETURN_IF_ERROR(Annotate(Etcd(settings_).CheckFiles(), "for etcd"));
    return Annotate(shards_.CheckFiles(), "for the other daemons");
  }

  Router& router() override { return router_; }

  std::unique_ptr<Service> MakePeerService(const Backend& backend) override {
    return cluster::MakePeerService(context_, backend, roles_, surveys_, scopes_);
  }

  absl::Status Start(const std::string& address) override {
    const std::string& folder = context_.store.path();
    absl::StatusOr<MemberFile> file = MemberFile::Read(folder);
    if (absl::IsNotFound(file.status())) {
      const Catalog& catalog = context_.manager.catalog();
      if (catalog.entry_count() + catalog.settings_count() > 0 ||
          !context_.store.snapshot_files().List().empty()) {
        return Error(
            absl::StatusCode::kFailedPrecondition,
            "%s holds the data of a daemon that was in no cluster, which joining one would drop; "
            "start it without --etcd, back its containers up, and restore them into the cluster",
            Printable(folder));
      }
      file = MemberFile{NewId(), 0, settings_.shard};
    }
    TY_RETURN_IF_ERROR(file.status());
    if (file->shard != settings_.shard) {
      return Error(absl::StatusCode::kFailedPrecondition,
                   "%s belongs to shard %s, but --shard is %s", Printable(folder),
                   Printable(file->shard), settings_.shard);
    }
    LogInfo("joining shard %s of cluster %s as %s", settings_.shard, settings_.name, address);
    TY_RETURN_IF_ERROR(directory_.Start(folder, *file, address));
    return roles_.Start();
  }

  void Sweep() override {
    scopes_.Sweep();
    swaps_.Sweep();
    directory_.Save().IgnoreError();
  }

  void Stop() override {
    shards_.Stop();
    roles_.Stop();
    directory_.Stop();
  }

  bool HasCaughtUp() override {
    const ViewPtr view = directory_.view();
    if (const auto shard = view->shards.find(settings_.shard); shard != view->shards.end()) {
      for (const state::Shard::Copy& copy : shard->second.in_sync())
        has_caught_up_ = has_caught_up_ || copy.run() == directory_.self().run();
    }
    return has_caught_up_;
  }

  void Run(std::function<absl::Status()> work, Callback<absl::Status> done) override {
    workers_.Run(std::move(work), std::move(done));
  }

  absl::StatusOr<ResourceInfo> Describe(const Handle& given) override {
    TY_ASSIGN_OR_RETURN(const Handle handle, Canonical(given, ""));
    if (handle.scope == 0 || IsBeside(handle)) return surveys_.Describe(handle);
    TY_ASSIGN_OR_RETURN(const EntryPtr entry, context_.manager.FindEntry(handle));
    return tensoryard::Describe(*entry);
  }

  absl::StatusOr<ContainerInfo> DescribeContainer(const std::string& container) override {
    return surveys_.DescribeContainer(container);
  }

  absl::StatusOr<std::vector<ResourceInfo>> ListResources(const Access& access,
                                                          const std::string& container,
                                                          const Handle& after,
                                                          size_t limit) override {
    return surveys_.ListResources(access, container, after, limit);
  }

  absl::StatusOr<std::vector<ContainerInfo>> ListContainers(const Access& access,
                                                            const std::string& after,
                                                            size_t limit) override {
    return surveys_.ListContainers(access, after, limit);
  }

  void Delete(const Handle& handle, const RequestId& id, Instant deadline,
              ResourceManager::DeleteCallback done) override {
    const OpDef& def = *FindOp("DestroyResourceOp").value();
    OpList list = {.access = Access::Unrestricted(),
                   .calls = {OpCall(def, def.name)},
                   .id = id,
                   .router = &router_};
    list.calls[0].inputs = {handle};
    list.calls[0].SetAttr("ignore_lookup_error", false).IgnoreError();
    list.routing.is_relayed = true;
    list.cancellation = std::make_shared<Cancellation>(deadline);
    Execute(context_.manager, std::move(list),
            [done = std::move(done)](const OpListResult& result) {
              result.status.ok() ? done(1) : done(result.status);
            });
  }

  void ResetContainer(const std::string& container, const RequestId& id, Instant deadline,
                      ResourceManager::DeleteCallback done) override {
    router_.ResetContainer(container, id, deadline, std::move(done));
  }

  absl::Status SetDurability(const std::string& container,
                             std::optional<Durability> durability) override {
    return containers_.SetDurability(container, durability);
  }

  absl::StatusOr<BackupInfo> Backup(const std::string& container,
                                    std::function<absl::Status(std::string)> emit) override {
    return containers_.Backup(container, std::move(emit));
  }

  SnapshotBackend& snapshot_backend() override { return *snapshot_backend_; }

  std::string cluster_name() const override { return settings_.name; }

  absl::StatusOr<v1::ClusterInfo> DescribeCluster() override {
    v1::ClusterInfo info = cluster::Describe(*directory_.view(), directory_.refusal());
    info.set_name(settings_.name);
    info.set_problem(std::string(directory_.problem().message()));
    info.set_address(directory_.self().address());
    return info;
  }

  absl::Status Rebalance(const v1::RebalanceRequest& request) override {
    TY_RETURN_IF_ERROR(directory_.Refresh().status());
    return directory_.Update(std::bind_front(cluster::Rebalance, std::cref(request))).status();
  }

  absl::Status Promote(const v1::PromoteRequest& request) override {
    TY_RETURN_IF_ERROR(directory_.Refresh().status());
    TY_ASSIGN_OR_RETURN(ViewPtr view,
                        directory_.Update(std::bind_front(cluster::Promote, std::cref(request))));
    // Wait for the handover. Until then, a former primary still takes writes, which will be
    // dropped.
    const auto leads = [&](const auto& shard) {
      const state::Member* primary = view->PrimaryOf(shard.first);
      return primary != nullptr && primary->address() == request.address();
    };
    for (const Instant end = Now() + 3 * settings_.lease();
         std::ranges::none_of(view->shards, leads); view = directory_.view()) {
      if (Now() >= end) {
        return absl::AbortedError(
            "it has been chosen, but has not taken over yet; see `cluster status`");
      }
      directory_.AwaitChange(view, std::chrono::milliseconds(100));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Router::Permit>> Enter(
      int hash_slot, std::shared_ptr<Cancellation> wait) override {
    return admission_.Enter({.hash_slots = OneHashSlot(hash_slot), .wait = std::move(wait)});
  }

  void Forward(int hash_slot, const std::string& method, const google::protobuf::Message& request,
               std::shared_ptr<const Cancellation> cancellation, grpc::ByteBuffer& reply,
               Callback<absl::Status> done) override {
    const auto read = [&reply](const ShardCaller::Part&, grpc::ByteBuffer& bytes) {
      reply.Swap(&bytes);
      return absl::OkStatus();
    };
    Ask({.hash_slots = OneHashSlot(hash_slot),
         .read = read,
         .cancellation = std::move(cancellation)},
        method, request, std::move(done));
  }

  void Broadcast(const std::string& method, const google::protobuf::Message& request,
                 std::shared_ptr<const Cancellation> cancellation, google::protobuf::Message& reply,
                 Callback<absl::Status> done) override {
    const auto read = [&reply](const ShardCaller::Part&, grpc::ByteBuffer& bytes) {
      const std::unique_ptr<google::protobuf::Message> part(reply.New());
      TY_RETURN_IF_ERROR(ParseWeighed(bytes, {}, *part).status());
      reply.MergeFrom(*part);
      return absl::OkStatus();
    };
    Ask({.hash_slots = AllHashSlots(), .read = read, .cancellation = std::move(cancellation)},
        method, request, std::move(done));
  }

  uint64_t epoch() const override { return admission_.epoch(); }

 private:
  // Completes `question` as a forwarded call, and asks it.
  void Ask(ShardCaller::Question question, const std::string& method,
           const google::protobuf::Message& request, Callback<absl::Status> done) {
    question.path = std::string("/") + kPackage + "." + method;
    question.waits = true;
    question.write = [&request](const ShardCaller::Part& part, grpc::ByteBuffer& bytes) {
      if (part.is_given_up) return absl::CancelledError("the client has gone");
      EncodeFrame(request, {}, bytes);
      return absl::OkStatus();
    };
    if (directory_.view()->is_assigned()) return shards_.Ask(question, std::move(done));
    workers_.Run<absl::Status>([this] { return coordinator_.AssignHashSlots(); },
                               [=, this, done = std::move(done)](const absl::Status& status) {
                                 status.ok() ? shards_.Ask(question, done) : done(status);
                               });
  }

  const Settings settings_;
  Directory directory_{
      settings_, [this](const View& view) {
        context_.manager.committer().owned_hash_slots().Set(view.HashSlotsOf(settings_.shard));
        admission_.Adopt(view);
        context_.manager.SetClosed(ClosedBy(view.generation.snapshots()));
        shards_.Adopt(view);
      }};
  Admission admission_{directory_};
  ShardCaller shards_;
  const Context context_;
  CommitCoordinator coordinator_{context_};
  Roles roles_{context_, coordinator_};
  GuestScopes scopes_{context_};
  Relay relay_{context_, scopes_};
  Surveys surveys_{context_};
  TableSwaps swaps_{context_, coordinator_, surveys_, relay_};
  Containers containers_{context_, coordinator_, surveys_};
  const std::unique_ptr<SnapshotBackend> snapshot_backend_ =
      MakeSnapshotBackend(context_, containers_, surveys_);
  OpRouter router_;
  Workers workers_;
  std::atomic<bool> has_caught_up_ = false;
};

}  // namespace
}  // namespace cluster

absl::Status Cluster::CheckIsOutside(const std::string& data_dir) {
  const absl::StatusOr<cluster::MemberFile> file = cluster::MemberFile::Read(data_dir);
  if (!file.ok()) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "%s belongs to shard %s of a cluster, so it needs --etcd. To use its data outside "
               "the cluster, copy the folder and remove MEMBER and snapshots from the copy",
               Printable(data_dir), Printable(file->shard));
}

absl::StatusOr<std::unique_ptr<Cluster>> Cluster::Create(const cluster::Settings& settings,
                                                         Store& store, DatasetEngine& datasets,
                                                         int64_t max_message_bytes) {
  auto impl = std::make_unique<cluster::ClusterImpl>(settings, store, datasets, max_message_bytes);
  TY_RETURN_IF_ERROR(impl->CheckFiles());
  return impl;
}

}  // namespace tensoryard
