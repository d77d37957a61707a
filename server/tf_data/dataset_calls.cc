// The dispatcher's calls that register a dataset or ask about one.
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "kernels/dataset/graph_survey.h"
#include "server/tf_data/dispatcher.h"
#include "server/tf_data/graphs.h"
#include "wire/framing.h"
#include "wire/message_weight.h"

namespace tensoryard::tf_data {
namespace {

// TensorFlow's client refuses any version other than its own.
constexpr int64_t kProtocolVersion = 9;
constexpr int kCompressionOff = 1;

// Why the daemon cannot run a pipeline that has the ops `missing`, if workers could.
std::optional<std::string> WhatWorkersWouldMend(const absl::Status& refusal,
                                                const std::set<std::string>& missing) {
  const bool is_lacking = absl::IsUnimplemented(refusal);
  if (missing.empty())
    return is_lacking ? std::optional(std::string(refusal.message())) : std::nullopt;
  if (!is_lacking && !absl::IsInvalidArgument(refusal)) return std::nullopt;
  return "the daemon cannot run these ops in a pipeline: " +
         Printable(Truncate(absl::StrJoin(missing, ", "), 2000));
}

}  // namespace

absl::Status Dispatcher::GetVersion(UnaryCall&, const tf::Nothing&, tf::Version& reply) {
  reply.set_version(kProtocolVersion);
  return absl::OkStatus();
}

absl::Status Dispatcher::GetDataServiceConfig(UnaryCall&, const tf::Nothing&, tf::Nothing&) {
  return absl::OkStatus();
}

absl::Status Dispatcher::AfterProbe(UnaryCall& call, const std::string& dataset_id,
                                    std::function<absl::Status()> rest) {
  jobs_.Refresh();
  workers_.Probe([this, &call, container = DatasetEngine::NameOf(dataset_id).container,
                  rest = std::move(rest)] {
    host_.engine.helpers().ScheduleLong(container, [&call, rest] {
      if (const absl::Status status = rest(); !status.ok()) call.End(status);
    });
  });
  return call.Later();
}

absl::Status Dispatcher::GetOrRegisterDataset(UnaryCall& call, const tf::Registration& request,
                                              tf::DatasetId& reply) {
  const auto cancellation = std::make_shared<Cancellation>();
  TY_RETURN_IF_ERROR(call.Open(cancellation, /*waits=*/true));
  return AfterProbe(call, request.id(), [this, &call, &request, &reply, cancellation] {
    return Register(call, request, reply, cancellation);
  });
}

absl::Status Dispatcher::Register(UnaryCall& call, const tf::Registration& request,
                                  tf::DatasetId& reply,
                                  std::shared_ptr<const Cancellation> cancellation) {
  DatasetEngine::Registration registration = {.name = DatasetEngine::NameOf(request.id()),
                                              .knows_cardinality = true,
                                              .cancellation = std::move(cancellation),
                                              .folders = host_.access->folders(),
                                              .runner = Dataset::Runner::kEither,
                                              .has_workers = !workers_.Attached().empty()};
  const Allocator allocator = {.budget = &params().budget.For(registration.name.container)};
  TY_RETURN_IF_ERROR(
      ParseWeighed("metadata", request.metadata(), allocator, registration.metadata).status());
  std::set<std::string> missing;
  {
    const std::string& bytes = request.dataset().graph();
    graph::Graph graph;
    TY_ASSIGN_OR_RETURN(const Reservation room,
                        ParseWeighed("a pipeline's graph", bytes, allocator, graph));
    if (!registration.has_workers) missing = MissingOps(graph);
    TY_ASSIGN_OR_RETURN(registration.graph, PrepareForWorkers(graph)
                                                ? TextScalar(graph.SerializeAsString(), allocator)
                                                : TextScalar(bytes, allocator));
  }
  host_.engine.Register(std::move(registration), [this, &call, &request, &reply,
                                                  missing](const absl::StatusOr<Handle>& name) {
    if (name.ok()) reply.set_id(request.id().empty() ? DatasetEngine::IdOf(*name) : request.id());
    const std::optional<std::string> reason = WhatWorkersWouldMend(name.status(), missing);
    call.End(reason ? workers_.Needed(absl::StatusCode::kUnimplemented, *reason) : name.status());
  });
  return absl::OkStatus();
}

absl::StatusOr<std::pair<DatasetPtr, Dataset::Definition>> Dispatcher::FindDataset(
    const std::string& id) {
  TY_ASSIGN_OR_RETURN(const DatasetPtr dataset,
                      host_.engine.manager().Find<Dataset>(DatasetEngine::NameOf(id)));
  TY_ASSIGN_OR_RETURN(const Dataset::Definition definition, dataset->definition());
  dataset->NoteUse();
  return std::pair(dataset, definition);
}

absl::Status Dispatcher::GetDataServiceMetadata(UnaryCall&, const tf::DatasetId& request,
                                                tf::MetadataReply& reply) {
  TY_ASSIGN_OR_RETURN(const auto found, FindDataset(request.id()));
  reply.set_metadata(std::string(found.second.metadata.values<absl::string_view>()[0]));
  return absl::OkStatus();
}

// Clients and workers must get the same answer, and it must never change. The daemon drops the map
// that compresses when it compiles a graph, and workers can do so too, except for ragged elements.
absl::Status Dispatcher::DisableCompressionAtRuntime(UnaryCall&, const tf::DatasetId& request,
                                                     tf::CompressionReply& reply) {
  TY_ASSIGN_OR_RETURN(const auto found, FindDataset(request.id()));
  graph::Metadata metadata;
  metadata.ParseFromString(std::string(found.second.metadata.values<absl::string_view>()[0]));
  metadata.compression() == kCompressionOff
      ? reply.set_nothing_to_disable(true)
      : reply.set_disabled(found.second.runner != Dataset::Runner::kWorkers);
  return absl::OkStatus();
}

absl::Status Dispatcher::GetDatasetDef(UnaryCall& call, const tf::DatasetId& request,
                                       tf::DatasetReply& reply) {
  TY_ASSIGN_OR_RETURN(const auto found, FindDataset(request.id()));
  host_.engine.helpers().ScheduleLong(found.first->container(), [this, &call, &reply, found] {
    const absl::string_view graph = found.second.graph.values<absl::string_view>()[0];
    const auto room = ForRequests(params().budget).Reserve(2 * std::ssize(graph));
    if (room.ok()) reply.mutable_dataset()->set_graph(std::string(graph));
    // A worker asks again after UNAVAILABLE, and any other error would end the epoch.
    call.End(room.ok() ? absl::OkStatus() : absl::UnavailableError(room.status().message()));
  });
  return call.Later();
}

}  // namespace tensoryard::tf_data
