// Registering a dataset, here or at another server.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/log.h"
#include "base/text.h"
#include "kernels/dataset/engine.h"
#include "kernels/dataset/requested_name.h"
#include "kernels/op_context.h"
#include "wire/message_weight.h"

namespace tensoryard {
namespace {

enum StatePolicy { kWarn = 0, kIgnore = 1, kFail = 2 };

absl::StatusOr<absl::string_view> TextInput(const OpContext& ctx, absl::string_view name) {
  const Tensor& tensor = ctx.input(name);
  if (tensor.dtype() == DType::kString && tensor.rank() == 0)
    return tensor.values<absl::string_view>()[0];
  return Invalid("%s must be a string scalar, got %s", name, tensor.spec());
}

// Whether the result of `op` depends on state outside the graph, such as a variable or randomness.
bool HasExternalState(const std::string& op) {
  const bool is_random =
      absl::StartsWith(op, "Random") || op == "TruncatedNormal" || op == "Multinomial";
  return (is_random && !absl::StrContains(op, "Dataset")) || absl::StartsWith(op, "Resource") ||
         absl::EndsWith(op, "VariableOp") || absl::EndsWith(op, "PyFunc") || op == "Timestamp";
}

absl::Status ApplyStatePolicy(const graph::Graph& graph, int64_t policy) {
  for (const graph::Function& function : graph.library().functions()) {
    const auto node = std::ranges::find_if(function.nodes(), HasExternalState, &graph::Node::op);
    if (node == function.nodes().end() || policy == kIgnore) continue;
    if (policy == kFail) {
      return Error(
          absl::StatusCode::kFailedPrecondition,
          "the op %s depends on state outside the pipeline, which external_state_policy forbids",
          Quote(node->op()));
    }
    LogWarning("a pipeline's op %s depends on state that is not registered with it",
               Quote(node->op()));
    break;
  }
  return absl::OkStatus();
}

// Registers the dataset at another server. That server may support ops that this daemon lacks, so
// UNIMPLEMENTED from compiling the graph here is ignored.
absl::Status RegisterElsewhere(OpContext& ctx, DatasetEngine& engine,
                               RemoteRegistrar::Request request, graph::Graph& graph) {
  TensorList constants;
  if (ctx.optional_handle("draft") != nullptr) {
    TY_ASSIGN_OR_RETURN(const DatasetPtr draft, ctx.resource<Dataset>("draft"));
    constants = draft->constants();
  }
  const auto examined = engine.Examine(ctx.input("dataset").values<absl::string_view>()[0],
                                       constants, ctx.scratch(), request.cancellation.get());
  if (!examined.ok() && !absl::IsUnimplemented(examined.status())) return examined.status();
  request.metadata.set_cardinality(examined.ok() ? examined->second : Stage::kUnknown);
  if (request.metadata.compression() == 0) request.metadata.set_compression(1);

  constexpr int64_t kMaxSentBytes = 1 << 30;
  int64_t bytes = ctx.input("dataset").HeldBytes();
  std::vector<Reservation> room;  // Each constant is in the graph, its bytes and gRPC's copy.
  for (graph::Node& node : *graph.mutable_nodes()) {
    const auto place = node.attrs().find("_constant");
    if (place == node.attrs().end() ||
        static_cast<uint64_t>(place->second.int_value()) >= constants.size())
      continue;
    const Tensor& constant = constants[place->second.int_value()];
    bytes += constant.HeldBytes();
    if (bytes > kMaxSentBytes) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "a pipeline for another server may take at most %s", FormatBytes(kMaxSentBytes));
    }
    TY_ASSIGN_OR_RETURN(room.emplace_back(), ctx.scratch().Reserve(3 * constant.HeldBytes()));
    node.mutable_attrs()->erase("_constant");
    ToProto(constant, *(*node.mutable_attrs())["value"].mutable_tensor());
  }
  request.graph = graph.SerializeAsString();
  engine.registrar().Register(std::move(request), [&ctx](const absl::StatusOr<std::string>& id) {
    ctx.Finish(id.ok() ? OneOutput(TextScalar(*id, {})) : id.status());
  });
  return absl::OkStatus();
}

// The folders that a new dataset may read: the caller's or, for an exact copy of the dataset
// `copy_of`, that dataset's. Whoever may read a dataset gets its elements anyway.
absl::StatusOr<Folders> FoldersOf(const OpContext& ctx) {
  const auto& id = ctx.attr<std::string>("copy_of");
  // In a cluster the original may be on another shard, and success must not depend on that.
  if (id.empty() || ctx.is_in_cluster()) return ctx.access().folders();
  const Handle name = DatasetEngine::NameOf(id);
  TY_RETURN_IF_ERROR(ctx.access().Check(Right::kRead, name.container));
  TY_ASSIGN_OR_RETURN(const DatasetPtr original, ctx.manager().Find<Dataset>(name));
  TY_ASSIGN_OR_RETURN(const Dataset::Definition definition, original->definition());
  TensorList constants;
  if (ctx.optional_handle("draft") != nullptr) {
    TY_ASSIGN_OR_RETURN(const DatasetPtr draft, ctx.resource<Dataset>("draft"));
    constants = draft->constants();
  }
  if (definition.graph == ctx.input("dataset") && original->constants() == constants)
    return definition.folders;
  return original->Reject("its graph or its constants differ from those of its copy");
}

absl::Status Register(OpContext& ctx, DatasetEngine& engine) {
  const Allocator allocator = ctx.scratch();
  TY_ASSIGN_OR_RETURN(const absl::string_view bytes, TextInput(ctx, "dataset"));
  TY_ASSIGN_OR_RETURN(absl::string_view address, TextInput(ctx, "address"));
  TY_ASSIGN_OR_RETURN(const absl::string_view protocol, TextInput(ctx, "protocol"));
  if (protocol.empty() && !address.empty()) return Invalid("protocol must not be empty");
  if (!protocol.empty() && protocol != "grpc")
    return Error(absl::StatusCode::kNotFound, "the only protocol is grpc, got %s", Quote(protocol));
  const int64_t policy = ctx.attr<int64_t>("external_state_policy");
  if (policy < kWarn || policy > kFail)
    return Invalid("external_state_policy must be 0 (warn), 1 (ignore) or 2 (fail), got %d",
                   policy);
  absl::ConsumePrefix(&address, "grpc://");
  const bool is_here = address.empty() || engine.registrar().IsOwnAddress(std::string(address));
  if (!is_here) TY_RETURN_IF_ERROR(engine.registrar().CheckAllowed(std::string(address)));

  graph::Metadata metadata;
  const auto& given = ctx.attr<Bytes>("metadata").data;
  TY_RETURN_IF_ERROR(ParseWeighed("metadata", given, allocator, metadata).status());
  const auto& element_spec = ctx.attr<Bytes>("element_spec").data;
  if (given.empty() && !element_spec.empty()) metadata.set_element_spec(element_spec);
  graph::Graph graph;
  TY_ASSIGN_OR_RETURN(const Reservation room, ParseWeighed("dataset", bytes, allocator, graph));
  TY_RETURN_IF_ERROR(ApplyStatePolicy(graph, policy));

  const Handle name = RequestedDatasetName(ctx.call());
  std::string id = ctx.attr<std::string>("requested_dataset_id");
  if (!id.empty() && !ctx.attr<std::string>("container").empty()) id = DatasetEngine::IdOf(name);
  if (!is_here)
    return RegisterElsewhere(
        ctx, engine, {std::string(address), "", metadata, id, ctx.origin().cancellation}, graph);
  DatasetEngine::Registration registration = {name, ctx.input("dataset"), metadata};
  if (const Handle* draft = ctx.optional_handle("draft")) registration.draft = *draft;
  registration.cancellation = ctx.origin().cancellation;
  TY_ASSIGN_OR_RETURN(registration.folders, FoldersOf(ctx));
  engine.Register(std::move(registration), [&ctx, id, name](const absl::StatusOr<Handle>& handle) {
    if (!handle.ok()) return ctx.Finish(handle.status());
    ctx.Finish(
        OneOutput(TextScalar(handle->name == name.name ? id : DatasetEngine::IdOf(*handle), {})));
  });
  return absl::OkStatus();
}

absl::Status StartRegistering(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(DatasetEngine* const engine, ctx.datasets());
  engine->helpers().ScheduleLong(RequestedDatasetName(ctx.call()).container, [&ctx, engine] {
    if (const absl::Status status = Register(ctx, *engine); !status.ok()) ctx.Finish(status);
  });
  return absl::OkStatus();
}
TY_REGISTER_OP(
    OpDef("RegisterDatasetV2")
        .Input("dataset")
        .Input("address")
        .Input("protocol")
        .Writes("draft", Dataset::kKind)
        .Optional()
        .AttrOr("external_state_policy", int64_t{kWarn})
        .AttrOr("element_spec", Bytes())
        .AttrOr("requested_dataset_id", std::string())
        .AttrOr("metadata", Bytes())
        .AttrOr("container", std::string())
        .AttrOr("copy_of", std::string())
        .Output("dataset_id")
        .RunsAlone()
        .MayWrite()
        .NameFromAttrs(RequestedDatasetName)
        .Doc("Registers `dataset`, a serialized graph, at `address`, which is this daemon if it is "
             "empty or its own. `requested_dataset_id` is a name in `container` or, without that, "
             "`CONTAINER/NAME`. If it is empty, one is generated and the dataset expires. An id "
             "that has other content is INVALID_ARGUMENT. `element_spec` counts only without "
             "`metadata`, whose cardinality is replaced. For a function that depends on outside "
             "state, `external_state_policy` is 0 to log a warning, 1 to ignore it, or 2 to fail. "
             "Outside a cluster, an exact copy of the dataset with the id `copy_of` may read the "
             "same files."),
    StartRegistering);

absl::Status Draft(OpContext& ctx) {
  Handle name = RequestedDatasetName(ctx.call());
  if (name.name.empty()) name.name = DatasetEngine::GenerateName(name.container);
  TY_ASSIGN_OR_RETURN(const uint64_t scope, ctx.RequireScope());
  const auto create = [](const Handle& handle, WritePlan& plan) {
    return Dataset::Create(handle, plan.allocator());
  };
  ctx.manager().CreateDraft(name, scope, create, ctx.origin(), ctx.ReturnOpened());
  return absl::OkStatus();
}
TY_REGISTER_OP(
    OpDef("DatasetDraft")
        .AttrOr("requested_dataset_id", std::string())
        .AttrOr("container", std::string())
        .PinnedOutput("draft", Dataset::kKind)
        .MayWrite()
        .NameFromAttrs(RequestedDatasetName)
        .UsesScope()
        .Doc("For a pipeline whose arrays do not fit one message: a hidden dataset to fill with "
             "DatasetDraftAppend, and to pass to RegisterDatasetV2 with the same attributes."),
    Draft);

absl::Status Append(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const DatasetPtr draft, ctx.resource<Dataset>("draft"));
  return ctx.Commit(draft->AddConstants(ctx.list_input("constants")));
}
TY_REGISTER_OP(OpDef("DatasetDraftAppend")
                   .Writes("draft", Dataset::kKind)
                   .ListInput("constants")
                   .Doc("Adds tensors, which are numbered from 0. A Const node names one in its "
                        "integer attribute `_constant`."),
               Append);

absl::Status Metadata(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const DatasetPtr dataset, ctx.resource<Dataset>("dataset"));
  TY_ASSIGN_OR_RETURN(const Dataset::Definition definition, dataset->definition());
  dataset->NoteUse();
  return ctx.Return({definition.metadata});
}
TY_REGISTER_OP(
    OpDef("DatasetMetadata")
        .Reads("dataset", Dataset::kKind)
        .Output("metadata")
        .Doc("A serialized `tensoryard.v1.graph.Metadata`, with its structure and cardinality."),
    Metadata);

absl::Status ReadDefinition(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const DatasetPtr dataset, ctx.resource<Dataset>("dataset"));
  TY_ASSIGN_OR_RETURN(const Dataset::Definition definition, dataset->definition());
  const TensorList constants = dataset->constants();
  const int64_t number = ctx.attr<int64_t>("constant");
  if (number < -1 || number >= std::ssize(constants))
    return dataset->Reject("it has %d constants, and none numbered %d", constants.size(), number);
  return ctx.Return(
      {number < 0 ? definition.graph : constants[number], Tensor::Scalar(std::ssize(constants))});
}
TY_REGISTER_OP(OpDef("DatasetDefinition")
                   .Reads("dataset", Dataset::kKind)
                   .AttrOr("constant", int64_t{-1})
                   .Output("value")
                   .Output("constant_count")
                   .Doc("For registering a copy: the dataset's serialized graph or, unless that is "
                        "-1, the tensor numbered `constant`."),
               ReadDefinition);

}  // namespace
}  // namespace tensoryard
