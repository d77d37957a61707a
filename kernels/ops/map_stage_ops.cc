// The ops of TensorFlow's MapStagingArea and StagingArea. They have no handle: each names its map,
// and creates it.
#include <numeric>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "kernels/ops/staging_kernel.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

using MapUse = std::function<absl::Status(const Entry&)>;
// Checks the op's arguments against the spec of a map that is about to be created, so that a failed
// op does not create one.
using SpecCheck = std::function<absl::Status(const StagingSpec&)>;

absl::Status WithMap(OpContext& ctx, const SpecCheck& check, MapUse use) {
  const bool is_ordered = absl::StartsWith(ctx.call().def->name, "Ordered");
  const auto kind = is_ordered ? StagingMap::kOrderedKind : StagingMap::kUnorderedKind;
  TY_ASSIGN_OR_RETURN(Handle handle, ctx.NamedHandle(kind));
  if (handle.name.empty()) handle.name = ctx.call().node_name;
  TY_ASSIGN_OR_RETURN(handle, Canonical(std::move(handle), kind));
  if (const auto found = ctx.manager().FindEntry(handle); found.ok()) {
    TY_ASSIGN_OR_RETURN(const EntryPtr entry, ctx.Resolve(found, ""));
    return use(*entry);
  }

  if (absl::StartsWith(handle.name, "_")) {
    return Invalid("a map's name must not start with \"_\", got %s", Quote(handle.name));
  }
  StagingSpec spec = {.dtypes = ctx.attr<DTypeList>("dtypes"),
                      .capacity = ctx.attr<int64_t>("capacity"),
                      .memory_limit = ctx.attr<int64_t>("memory_limit")};
  absl::Status status = spec.Complete();
  if (status.ok() && check != nullptr) status = check(spec);
  TY_RETURN_IF_ERROR(Annotate(status, handle.ToString()));
  // Create the map without the op's receipt, or a retry would conclude that the whole op had run.
  const Origin origin = ctx.origin();
  ctx.manager().FindOrCreate(
      handle, MapFactory(std::move(spec)),
      {.cancellation = origin.cancellation, .may_create = origin.may_create},
      [&ctx, use = std::move(use)](const absl::StatusOr<ResourceManager::Opened>& opened) {
        const absl::Status used = opened.ok() ? use(*opened->entry) : opened.status();
        if (!used.ok()) ctx.Finish(used);
      });
  return absl::OkStatus();
}

OpDef NamingMap(OpDef def) {
  return def.Attr("dtypes", AttrType::kDTypeList)
      .AttrOr("capacity", int64_t{0})
      .AttrOr("memory_limit", int64_t{0})
      .NameAttrs()
      .NamedAfterNode()
      .MayWrite();
}

// Registers OrderedMap<verb> and Map<verb>.
bool RegisterMapOp(const std::string& verb, const std::string& doc, Kernel kernel,
                   const std::function<void(OpDef&)>& declare) {
  for (const bool is_ordered : {true, false}) {
    OpDef def(absl::StrCat(is_ordered ? "OrderedMap" : "Map", verb));
    declare(def);
    def.Doc(is_ordered ? doc : absl::StrCat("Like OrderedMap", verb, ", on an unordered map."));
    RegisterOp(NamingMap(std::move(def)), kernel);
  }
  return true;
}

OpDef& WithKey(OpDef& def) { return def.Input("key", DType::kInt64); }
OpDef& WithIndices(OpDef& def) { return def.Input("indices", DType::kInt32); }

// The input `indices` or, for an op without it, all components.
absl::StatusOr<std::vector<int64_t>> ComponentIndices(const OpContext& ctx) {
  if (ctx.call().FindTensor("indices") != nullptr)
    return ctx.IntegersInput("indices", StagingSpec::kMaxComponents);
  std::vector<int64_t> all(ctx.attr<DTypeList>("dtypes").size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

absl::Status PutTuple(OpContext& ctx) {
  StagingMap::PutRequest request = {.values = ctx.list_input("values"),
                                    .on_repeat = StagingMap::OnRepeat::kAsTensorFlow,
                                    .max_reply_bytes = ctx.max_message_bytes(),
                                    .picks_key = ctx.call().FindTensor("key") == nullptr};
  if (!request.picks_key) {
    TY_ASSIGN_OR_RETURN(request.key, KeyInput(ctx));
  }
  TY_ASSIGN_OR_RETURN(request.indices, ComponentIndices(ctx));
  const auto check = [&](const StagingSpec& spec) {
    TY_ASSIGN_OR_RETURN(const Tuple tuple,
                        MakeTuple(spec, request.key, request.indices, request.values));
    return CheckTupleFits(spec, tuple, request.max_reply_bytes);
  };
  return WithMap(ctx, check, [&ctx, request](const Entry& entry) {
    return CommitOrWait<StagingMap>(
        ctx, entry, [request](StagingMap& map, Outputs&) { return map.Put(request); });
  });
}

absl::Status Fetch(OpContext& ctx, StagingMap::TakeRequest request) {
  TY_ASSIGN_OR_RETURN(request.indices, ComponentIndices(ctx));
  request.reply_room = ctx.reply_room();
  if (!request.only_peek) ctx.MustDeliver();
  const auto check = [&ctx, indices = request.indices](const StagingSpec& spec) {
    return spec.CheckSelection(indices, ctx.attr<DTypeList>("dtypes"));
  };
  const bool gives_key = ctx.call().def->outputs.front().name == "key";
  auto make = [check, request, gives_key](StagingMap& map,
                                          Outputs& outputs) -> absl::StatusOr<Write> {
    TY_RETURN_IF_ERROR(map.Named(check(map.spec())));
    StagingMap::TakeRequest take = request;
    take.on_grant = [&outputs, indices = request.indices, gives_key](
                        absl::Span<const TuplePtr> tuples, WritePlan& plan) {
      const Tuple& tuple = *tuples.back();
      TensorList values;
      for (const int64_t index : indices) values.push_back(tuple.Find(index)->value);
      outputs.clear();
      if (gives_key) outputs.emplace_back(Tensor::Scalar(tuple.key));
      outputs.emplace_back(std::move(values));
      plan.SetResult(outputs);
    };
    return map.Take(std::move(take));
  };
  return WithMap(ctx, check, [&ctx, make](const Entry& entry) {
    return CommitOrWait<StagingMap>(ctx, entry, make);
  });
}

template <bool kOnlyPeek>
absl::Status FetchKey(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const int64_t key, KeyInput(ctx));
  return Fetch(ctx, {.key = key, .only_peek = kOnlyPeek});
}

absl::Status PeekAtPlace(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const int64_t index, ctx.IntegerInput("index"));
  if (index < 0 || index >= StagingMap::kMaxTensors)
    return Invalid("index must be from 0 to %d, got %d", StagingMap::kMaxTensors - 1, index);
  return Fetch(ctx, {.at_least = index + 1,
                     .at_most = index + 1,
                     .takes_fewer_if_closed = index == 0,
                     .only_peek = true});
}

template <TupleState kState>
absl::Status Count(OpContext& ctx) {
  return WithMap(ctx, nullptr, [&ctx](const Entry& entry) {
    const int64_t count = std::min<int64_t>(MapOf(entry).totals().count(kState), INT32_MAX);
    return ctx.Return({Tensor::Scalar(static_cast<int32_t>(count))});
  });
}

absl::Status Clear(OpContext& ctx) {
  return WithMap(ctx, nullptr,
                 [&ctx](const Entry& entry) { return ctx.Commit(MapOf(entry).Clear()); });
}

[[maybe_unused]] const bool kRegistered =
    RegisterMapOp(
        "Stage",
        "Puts the components `indices` of the tuple under `key`, and waits for room to do so. If "
        "the key has a complete tuple, that stays and the new one is dropped. The first of these "
        "ops on a name creates the map, and fixes its `dtypes`, `capacity` and `memory_limit`.",
        PutTuple, [](OpDef& def) { WithIndices(WithKey(def)).ListInput("values").Waits(); }) &&
    RegisterMapOp("Peek",
                  "Waits for a complete tuple under `key`, and gives its components `indices`, "
                  "whose `dtypes` must be given.",
                  FetchKey<true>,
                  [](OpDef& def) {
                    WithIndices(WithKey(def)).ListOutput("values").Waits().Opens().Frees();
                  }) &&
    RegisterMapOp(
        "Unstage",
        "Like OrderedMapPeek, and takes those components out for good. The tuple goes with its "
        "last component.",
        FetchKey<false>,
        [](OpDef& def) { WithIndices(WithKey(def)).ListOutput("values").Waits().Frees(); }) &&
    RegisterMapOp(
        "UnstageNoKey",
        "Like OrderedMapUnstage, for the smallest key. An unordered map gives the tuple that "
        "became complete first.",
        [](OpContext& ctx) { return Fetch(ctx, {}); },
        [](OpDef& def) { WithIndices(def).Output("key").ListOutput("values").Waits().Frees(); }) &&
    RegisterMapOp("Size", "The number of ready tuples, as an int32.", Count<TupleState::kReady>,
                  [](OpDef& def) { def.Output("size").Opens(); }) &&
    RegisterMapOp("IncompleteSize", "The number of incomplete tuples, as an int32.",
                  Count<TupleState::kIncomplete>, [](OpDef& def) { def.Output("size").Opens(); }) &&
    RegisterMapOp("Clear", "Drops every tuple. Consumers go on waiting.", Clear,
                  [](OpDef& def) { def.Frees(); });

TY_REGISTER_OP(NamingMap(OpDef("Stage").ListInput("values").Waits())
                   .Doc("Like MapStage, for a whole tuple under a key that the map picks. So the "
                        "unordered map is a queue."),
               PutTuple);
TY_REGISTER_OP(NamingMap(OpDef("Unstage").ListOutput("values").Waits().Frees())
                   .Doc("Waits for the oldest tuple of an unordered map, and takes it for good."),
               [](OpContext& ctx) { return Fetch(ctx, {}); });
TY_REGISTER_OP(
    NamingMap(OpDef("StagePeek").Input("index", DType::kInt32).ListOutput("values").Waits())
        .Opens()
        .Frees()
        .Doc(
            "Waits until an unordered map has more than `index` tuples, and gives the one that has "
            "`index` older ones."),
    PeekAtPlace);
TY_REGISTER_OP(NamingMap(OpDef("StageSize").Output("size").Opens()).Doc("The same as MapSize."),
               Count<TupleState::kReady>);
TY_REGISTER_OP(NamingMap(OpDef("StageClear").Frees()).Doc("The same as MapClear."), Clear);

}  // namespace
}  // namespace tensoryard
