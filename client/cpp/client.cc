#include "client/cpp/client.h"

#include <utility>

#include "client/cpp/internal/connection.h"
#include "tensor/status.h"
#include "tensoryard/v1/service.pb.h"
#include "wire/conversion.h"

namespace tensoryard::client {
namespace {

absl::StatusOr<std::vector<ResourceInfo>> ListResourcesOf(Connection& connection,
                                                          const std::string& container,
                                                          const CallOptions& options) {
  std::vector<ResourceInfo> infos;
  v1::ListResourcesRequest request;
  request.set_container(container);
  do {
    v1::ListResourcesResponse page;
    TY_RETURN_IF_ERROR(connection.Unary("ListResources", request, page, options));
    for (const v1::ResourceInfo& info : page.resources()) {
      TY_ASSIGN_OR_RETURN(infos.emplace_back(), FromProto(info));
    }
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return infos;
}

}  // namespace

absl::StatusOr<ResourceInfo> Resource::Describe(const CallOptions& options) const {
  return connection_->Describe(handle_, options);
}

absl::Status Resource::Delete(const CallOptions& options) const {
  return connection_->Delete(handle_, options);
}

absl::StatusOr<Variable> Container::OpenVariable(const std::string& name,
                                                 const CallOptions& options) const {
  TY_ASSIGN_OR_RETURN(ResourceInfo info, connection_->Describe({name_, name, "variable"}, options));
  return Variable(connection_, std::move(info.handle), std::get<DType>(info.spec.at("dtype")));
}

absl::StatusOr<Variable> Container::OpenOrCreateVariable(const std::string& name,
                                                         const Tensor& initial_value,
                                                         const CallOptions& options) const {
  Op open = {"OpenVariable", {}, {{"container", name_}, {"shared_name", name}}};
  open.attrs["dtype"] = initial_value.dtype();
  open.attrs["shape"] = PartialShape{initial_value.shape()};
  const Variable unopened(connection_, {name_, name, "variable"}, initial_value.dtype());
  if (unopened.FitsOneMessage(initial_value)) {
    open.inputs.emplace_back("initial_value", initial_value);
  } else if (!unopened.Describe(options).ok()) {
    TY_RETURN_IF_ERROR(unopened.Upload(initial_value, /*keep_existing=*/true, options));
  }
  TY_ASSIGN_OR_RETURN(Handle handle, connection_->RunFor<Handle>(open, options));
  return Variable(connection_, std::move(handle), initial_value.dtype());
}

absl::StatusOr<std::vector<ResourceInfo>> Container::ListResources(
    const CallOptions& options) const {
  return ListResourcesOf(*connection_, name_, options);
}

absl::StatusOr<int64_t> Container::Reset(const CallOptions& options) const {
  v1::ResetContainerRequest request;
  request.set_container(name_);
  v1::ResetContainerResponse response;
  TY_RETURN_IF_ERROR(
      connection_->Unary("ResetContainer", request, response, options, request.mutable_id()));
  return response.deleted_count();
}

absl::StatusOr<ContainerInfo> Container::GetInfo(const CallOptions& options) const {
  v1::DescribeContainerRequest request;
  request.set_container(name_);
  v1::DescribeContainerResponse response;
  TY_RETURN_IF_ERROR(connection_->Unary("DescribeContainer", request, response, options));
  return FromProto(response.info());
}

absl::Status Container::SetDurability(std::optional<Durability> durability,
                                      const CallOptions& options) const {
  v1::ConfigureContainerRequest request;
  request.set_container(name_);
  request.set_durability(ToProto(durability));
  v1::ConfigureContainerResponse response;
  return connection_->Unary("ConfigureContainer", request, response, options);
}

absl::StatusOr<Client> Client::Connect(const std::string& address, const ClientOptions& options) {
  TY_ASSIGN_OR_RETURN(auto connection, Connection::Open(address, options));
  return Client(std::move(connection));
}

absl::Status Client::Probe(const std::string& address, const ClientOptions& options) {
  return Connection::Probe(address, options);
}

Container Client::container(const std::string& name) const {
  return {connection_, std::string(ContainerOrDefault(name))};
}

absl::StatusOr<std::vector<Outputs>> Container::Transact(std::vector<Op> ops,
                                                         const CallOptions& options) const {
  for (Op& op : ops) {
    op.is_in_transaction = true;
    for (const auto& [name, input] : op.inputs) {
      const auto* handle = std::get_if<Handle>(&input);
      if (handle != nullptr && ContainerOrDefault(handle->container) != ContainerOrDefault(name_))
        return Invalid("%s is not in the transaction's container, %s", handle->ToString(), name_);
    }
  }
  TY_ASSIGN_OR_RETURN(const Connection::Traits traits, connection_->TraitsOf(ops, options));
  std::vector<Outputs> outputs;
  TY_RETURN_IF_ERROR(traits.waits ? connection_->ExecuteWaiting(ops, 0, options, outputs)
                                  : connection_->Execute(ops, 0, options, outputs));
  if (outputs.size() == ops.size()) return outputs;
  return absl::UnimplementedError("the daemon is too old to run a transaction, and ran nothing");
}

absl::StatusOr<Outputs> Client::Run(const Op& op, const CallOptions& options) const {
  TY_ASSIGN_OR_RETURN(std::vector<Outputs> outputs, Execute({&op, 1}, options));
  return std::move(outputs.at(0));
}

absl::StatusOr<std::vector<Outputs>> Client::Execute(absl::Span<const Op> ops,
                                                     const CallOptions& options) const {
  std::vector<Outputs> outputs;
  TY_RETURN_IF_ERROR(ExecuteInto(ops, outputs, options));
  return outputs;
}

absl::Status Client::ExecuteInto(absl::Span<const Op> ops, std::vector<Outputs>& outputs,
                                 const CallOptions& options) const {
  outputs.clear();
  TY_ASSIGN_OR_RETURN(const Connection::Traits traits, connection_->TraitsOf(ops, options));
  TY_ASSIGN_OR_RETURN(const uint64_t scope, traits.uses_scope ? connection_->OwnScope(options) : 0);
  return traits.waits ? connection_->ExecuteWaiting(ops, scope, options, outputs)
                      : connection_->Execute(ops, scope, options, outputs);
}

absl::StatusOr<ResourceInfo> Client::Describe(const Handle& handle,
                                              const CallOptions& options) const {
  return connection_->Describe(handle, options);
}

absl::Status Client::Delete(const Handle& handle, const CallOptions& options) const {
  return connection_->Delete(handle, options);
}

absl::StatusOr<std::vector<ContainerInfo>> Client::ListContainers(
    const CallOptions& options) const {
  std::vector<ContainerInfo> infos;
  v1::ListContainersRequest request;
  do {
    v1::ListContainersResponse page;
    TY_RETURN_IF_ERROR(connection_->Unary("ListContainers", request, page, options));
    for (const v1::ContainerInfo& info : page.containers()) infos.push_back(FromProto(info));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return infos;
}

absl::StatusOr<std::vector<ResourceInfo>> Client::ListResources(const CallOptions& options) const {
  return ListResourcesOf(*connection_, "", options);
}

absl::StatusOr<v1::ListOpsResponse> Client::ListOps(const CallOptions& options) const {
  v1::ListOpsResponse response;
  TY_RETURN_IF_ERROR(connection_->Unary("ListOps", v1::ListOpsRequest(), response, options));
  return response;
}

absl::StatusOr<ServerInfo> Client::GetServerInfo(const CallOptions& options) const {
  v1::GetServerInfoResponse info;
  TY_RETURN_IF_ERROR(
      connection_->Unary("GetServerInfo", v1::GetServerInfoRequest(), info, options));
  return ServerInfo{info.version(),
                    info.max_message_bytes(),
                    info.memory_limit_bytes(),
                    info.memory_used_bytes(),
                    info.cluster(),
                    info.recovering(),
                    static_cast<Durability>(std::max<int>(info.default_durability(), v1::MEMORY)),
                    info.disk_used_bytes(),
                    info.disk_problem(),
                    info.sync_count(),
                    info.checkpoint_count()};
}

absl::Status Client::Checkpoint(const CallOptions& options) const {
  v1::CheckpointResponse response;
  return connection_->Unary("Checkpoint", v1::CheckpointRequest(), response, options);
}

absl::StatusOr<v1::ClusterInfo> Client::DescribeCluster(const CallOptions& options) const {
  v1::DescribeClusterResponse response;
  TY_RETURN_IF_ERROR(
      connection_->Unary("DescribeCluster", v1::DescribeClusterRequest(), response, options));
  return response.info();
}

absl::StatusOr<v1::ClusterInfo> Client::Rebalance(const RebalanceOptions& options) const {
  v1::RebalanceRequest request;
  request.mutable_drain()->Assign(options.drain.begin(), options.drain.end());
  request.mutable_include()->Assign(options.include.begin(), options.include.end());
  v1::RebalanceResponse response;
  TY_RETURN_IF_ERROR(connection_->Unary("Rebalance", request, response, options.call));
  return response.info();
}

absl::Status Client::Promote(const std::string& address, const CallOptions& options,
                             const std::string& accept_loss) const {
  v1::PromoteRequest request;
  request.set_address(address);
  request.set_accept_loss(accept_loss);
  v1::PromoteResponse response;
  return connection_->Unary("Promote", request, response, options);
}

absl::Status Client::CheckHealth(const CallOptions& options) const {
  return connection_->CheckHealth(options);
}

}  // namespace tensoryard::client
