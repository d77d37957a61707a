// The ops on a staging map's handle, which add names, batches, leases and closing to TensorFlow's.
#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "base/text.h"
#include "kernels/ops/staging_kernel.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

absl::StatusOr<EntryPtr> MapInput(const OpContext& ctx) {
  return ctx.Resolve(FindMap(ctx.manager(), ctx.handle("map")), "map");
}

OpDef MapOp(const std::string& verb) { return OpDef("StagingMap" + verb).Writes("map", ""); }

OpDef& WithTupleOutputs(OpDef& def) {
  return def.Output("keys")
      .ListOutput("values")
      .Output("present")
      .Output("attempts")
      .Output("leases");
}

Outputs TupleOutputs(absl::Span<const TuplePtr> tuples, int64_t width) {
  const auto column = [&](int64_t Tuple::*field) {
    Tensor tensor = Tensor::Allocate(DType::kInt64, {std::ssize(tuples)}).value();
    std::ranges::transform(tuples, tensor.mutable_values<int64_t>().begin(),
                           [&](const TuplePtr& tuple) { return (*tuple).*field; });
    return tensor;
  };
  TensorList values;
  Tensor present = Tensor::Zeros(DType::kBool, {std::ssize(tuples), width}).value();
  for (size_t row = 0; row < tuples.size(); ++row) {
    for (const Component& component : tuples[row]->components) {
      values.push_back(component.value);
      present.mutable_values<bool>()[row * width + component.index] = true;
    }
  }
  if (std::ranges::any_of(tuples, &Tuple::has_tags))
    values.insert(values.end(), {column(&Tuple::group), column(&Tuple::version)});
  return {column(&Tuple::key), std::move(values), std::move(present), column(&Tuple::attempts),
          column(&Tuple::lease)};
}

absl::Status OpenStagingMap(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Handle handle,
                      ctx.NamedHandle(ctx.attr<bool>("ordered") ? StagingMap::kOrderedKind
                                                                : StagingMap::kUnorderedKind));
  if (handle.name.empty() || absl::StartsWith(handle.name, "_")) {
    return Invalid("a map needs a name that does not start with \"_\", got %s", Quote(handle.name));
  }
  StagingSpec spec = {.dtypes = ctx.attr<DTypeList>("dtypes"),
                      .names = ctx.attr<StringList>("names"),
                      .capacity = ctx.attr<int64_t>("capacity"),
                      .memory_limit = ctx.attr<int64_t>("memory_limit"),
                      .max_attempts = ctx.attr<int64_t>("max_attempts"),
                      .group_size = ctx.attr<int64_t>("group_size")};
  const auto expire_after = DurationFromSeconds("expire_after", ctx.attr<double>("expire_after"));
  TY_ASSIGN_OR_RETURN(spec.expire_after, Annotate(expire_after, handle.ToString()));
  TY_RETURN_IF_ERROR(Annotate(spec.Complete(), handle.ToString()));
  auto check = [wanted = spec.ToAttrs()](const Resource& map) {
    return map.Named(CheckSameSpec(map.Describe().spec, wanted));
  };
  // Refuse a name that a map of the other kind has, or producers and consumers could end up waiting
  // at different maps.
  auto create = [&manager = ctx.manager(), make = MapFactory(std::move(spec))](
                    const Handle& wanted,
                    WritePlan& plan) -> absl::StatusOr<std::shared_ptr<Resource>> {
    if (const auto twin = FindMap(manager, {wanted.container, wanted.name}); twin.ok()) {
      return (*twin)->resource->Reject("it exists, so its name cannot go to an %s", wanted.kind);
    }
    return make(wanted, plan);
  };
  ctx.manager().FindOrCreate(handle, std::move(create), ctx.origin(),
                             ctx.ReturnOpened(std::move(check)));
  return absl::OkStatus();
}
TY_REGISTER_OP(OpDef("OpenStagingMap")
                   .NameAttrs()
                   .Attr("dtypes", AttrType::kDTypeList)
                   .AttrOr("names", StringList())
                   .AttrOr("ordered", true)
                   .AttrOr("capacity", int64_t{0})
                   .AttrOr("memory_limit", int64_t{0})
                   .AttrOr("max_attempts", StagingSpec::kDefaultMaxAttempts)
                   .AttrOr("expire_after", 0.0)
                   .AttrOr("group_size", int64_t{0})
                   .PinnedOutput("map", "")
                   .Opens()
                   .Doc("Creates a staging map, or opens the one of that name if all attributes "
                        "match. Components without `names` are called 0, 1 and so on. A tuple "
                        "fails after `max_attempts` lost leases, and an incomplete one is dropped "
                        "after `expire_after` seconds. For each limit, 0 is none. With a "
                        "`group_size`, tuples are taken in whole groups."),
               OpenStagingMap);

// Puts `values` in the order of the spec, and gives their indices.
absl::StatusOr<std::vector<int64_t>> SortByName(const StagingSpec& spec, const StringList& names,
                                                TensorList& values) {
  std::vector<int64_t> all(spec.width());
  std::iota(all.begin(), all.end(), 0);
  if (names.empty()) return all;
  TY_RETURN_IF_ERROR(CheckLabels("value", names, values.size()));
  absl::flat_hash_map<absl::string_view, Tensor> given;
  for (size_t i = 0; i < names.size(); ++i) given.emplace(names[i], std::move(values[i]));
  values.clear();
  std::vector<int64_t> indices;
  for (const int64_t index : all) {
    if (auto value = given.extract(spec.names[index])) {
      indices.push_back(index);
      values.push_back(std::move(value.mapped()));
    }
  }
  if (given.empty()) return indices;
  return Invalid("it has no component %s, only %s", Quote(given.begin()->first),
                 spec.ComponentNames(all));
}

// The input `name`, which is a group or a version, or kNoTag if it is left out.
absl::StatusOr<int64_t> TagInput(const OpContext& ctx, absl::string_view name) {
  if (!ctx.optional_input(name)) return kNoTag;
  TY_ASSIGN_OR_RETURN(const int64_t tag, ctx.IntegerInput(name));
  if (tag == kNoTag) return Invalid("%s must be above the smallest int64", name);
  return tag;
}

absl::Status Put(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry, MapInput(ctx));
  return CommitOrWait<StagingMap>(
      ctx, *entry, [&ctx](StagingMap& map, Outputs&) -> absl::StatusOr<Write> {
        using OnRepeat = StagingMap::OnRepeat;
        StagingMap::PutRequest request = {
            .values = ctx.list_input("values"),
            .on_repeat = ctx.attr<bool>("exist_ok") ? OnRepeat::kKeepOld : OnRepeat::kFail,
            .max_reply_bytes = ctx.max_message_bytes()};
        TY_ASSIGN_OR_RETURN(request.key, map.Named(KeyInput(ctx)));
        TY_ASSIGN_OR_RETURN(request.group, map.Named(TagInput(ctx, "group")));
        TY_ASSIGN_OR_RETURN(request.version, map.Named(TagInput(ctx, "version")));
        if (ctx.optional_input("lease")) {
          TY_ASSIGN_OR_RETURN(request.lease, map.Named(ctx.IntegerInput("lease")));
        }
        const auto& names = ctx.attr<StringList>("names");
        TY_ASSIGN_OR_RETURN(request.indices,
                            map.Named(SortByName(map.spec(), names, request.values)));
        return map.Put(std::move(request));
      });
}
TY_REGISTER_OP(
    MapOp("Put")
        .Input("key", DType::kInt64)
        .ListInput("values")
        .OptionalInput("group", DType::kInt64)
        .OptionalInput("version", DType::kInt64)
        .OptionalInput("lease", DType::kInt64)
        .AttrOr("names", StringList())
        .AttrOr("exist_ok", false)
        .Waits()
        .Doc("Puts the components `names`, or else all, of the tuple under `key`, and waits for "
             "room to do so. One that the key has already is ALREADY_EXISTS or, with `exist_ok`, "
             "stays as it is. FAILED_PRECONDITION if the map is closed, unless the tuple is leased "
             "to be filled. With that `lease`, the put also acknowledges it, and is ABORTED if it "
             "has been lost. A tuple keeps its first `group` and its oldest `version`."),
    Put);

absl::Status Answer(OpContext& ctx, const Entry& entry, StagingMap::TakeRequest request) {
  if (ctx.optional_input("key")) {
    TY_ASSIGN_OR_RETURN(request.key, entry.resource->Named(KeyInput(ctx)));
  }
  request.reply_room = ctx.reply_room();
  if (!request.only_peek && request.lease == Micros(0)) ctx.MustDeliver();
  return CommitOrWait<StagingMap>(
      ctx, entry, [request = std::move(request)](StagingMap& map, Outputs& outputs) {
        StagingMap::TakeRequest take = request;
        take.on_grant = [&outputs, width = map.spec().width(), is_leased = take.lease != Micros(0)](
                            absl::Span<const TuplePtr> tuples, WritePlan& plan) {
          outputs = TupleOutputs(tuples, width);
          // The map keeps leased tuples, so a retry needs only their leases.
          plan.SetResult(is_leased ? Outputs{outputs.back()} : outputs);
        };
        return map.Take(std::move(take));
      });
}

// The tuples that an earlier attempt at this op leased, and whose leases are still held.
std::vector<TuplePtr> LeasedEarlier(const OpContext& ctx, const StagingMap& map) {
  const Outputs* earlier = ctx.earlier_result();
  const Tensor* leases =
      earlier != nullptr && earlier->size() == 1 ? std::get_if<Tensor>(&earlier->front()) : nullptr;
  if (leases == nullptr || leases->dtype() != DType::kInt64) return {};
  return map.Leased(leases->values<int64_t>());
}

// The attributes `having` and `lacking`, or null if both are empty.
absl::StatusOr<std::shared_ptr<const Pattern>> PatternOf(const OpContext& ctx,
                                                         const StagingSpec& spec) {
  if (ctx.attr<StringList>("having").empty() && ctx.attr<StringList>("lacking").empty())
    return nullptr;
  auto pattern = std::make_shared<Pattern>();
  for (const auto& [attr, set] :
       {std::pair("having", &pattern->having), {"lacking", &pattern->lacking}}) {
    const auto& names = ctx.attr<StringList>(attr);
    if (names.empty()) continue;
    TensorList unused(names.size());
    TY_ASSIGN_OR_RETURN(const std::vector<int64_t> indices, SortByName(spec, names, unused));
    for (const int64_t index : indices) set->set(index);
  }
  return pattern;
}

absl::Status Take(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry, MapInput(ctx));
  const StagingMap& map = MapOf(*entry);
  if (const std::vector<TuplePtr> tuples = LeasedEarlier(ctx, map); !tuples.empty()) {
    return ctx.Return(TupleOutputs(tuples, map.spec().width()));
  }
  StagingMap::TakeRequest request = {.at_least = ctx.attr<int64_t>("at_least"),
                                     .at_most = ctx.attr<int64_t>("at_most"),
                                     .isolates = ctx.attr<bool>("isolates"),
                                     .takes_groups = ctx.attr<bool>("groups")};
  TY_ASSIGN_OR_RETURN(request.to_fill, map.Named(PatternOf(ctx, map.spec())));
  TY_ASSIGN_OR_RETURN(request.lease,
                      map.Named(DurationFromSeconds("lease", ctx.attr<double>("lease"))));
  if (const double within = ctx.attr<double>("within"); within != -1) {
    TY_ASSIGN_OR_RETURN(request.within, map.Named(DurationFromSeconds("within", within)));
  }
  return Answer(ctx, *entry, std::move(request));
}
TY_REGISTER_OP(
    WithTupleOutputs(MapOp("Take").Frees().OptionalInput("key", DType::kInt64))
        .AttrOr("at_least", int64_t{1})
        .AttrOr("at_most", int64_t{1})
        .AttrOr("within", -1.0)
        .AttrOr("lease", 0.0)
        .AttrOr("isolates", false)
        .AttrOr("groups", false)
        .AttrOr("having", StringList())
        .AttrOr("lacking", StringList())
        .Waits()
        .Doc("Waits for the tuple under `key`, or for `at_least` of any, and takes up to "
             "`at_most`. After `within` seconds, unless that is -1, it takes what is ready, even "
             "nothing. With a `lease` in seconds the tuples come back unless acknowledged by then. "
             "With `isolates`, a tuple on the last of several attempts comes alone. "
             "`values` has their components, tuple by tuple, and the bool matrix `present` says "
             "which those are. If any tuple has a group or a version, `values` ends with a vector "
             "of each, in which the smallest int64 stands for none. With `groups`, it takes and "
             "counts whole groups. With `having` and `lacking`, it leases incomplete tuples with "
             "and without those components, to be filled. OUT_OF_RANGE once the map is closed and "
             "drained."),
    Take);

absl::Status Peek(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry, MapInput(ctx));
  return Answer(ctx, *entry, {.only_peek = true});
}
TY_REGISTER_OP(
    WithTupleOutputs(OpDef("StagingMapPeek").Reads("map", "").OptionalInput("key", DType::kInt64))
        .Waits()
        .Doc("Like StagingMapTake for one tuple, which stays ready."),
    Peek);

absl::Status ScanTuples(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry, MapInput(ctx));
  const StagingMap& map = MapOf(*entry);
  TY_ASSIGN_OR_RETURN(const TupleState state,
                      map.Named(TupleStateFromName(ctx.attr<std::string>("state"))));
  std::optional<int64_t> after;
  if (ctx.optional_input("after")) {
    TY_ASSIGN_OR_RETURN(after, map.Named(ctx.IntegerInput("after")));
  }
  TY_ASSIGN_OR_RETURN(const int64_t page_bytes, ctx.PageBytes());
  TY_ASSIGN_OR_RETURN(const StagingMap::Page page,
                      map.Scan(state, after, ctx.reply_room(), page_bytes));
  Outputs outputs = TupleOutputs(page.tuples, map.spec().width());
  outputs.emplace_back(Tensor::Scalar(page.is_last));
  return ctx.Return(std::move(outputs));
}
TY_REGISTER_OP(
    WithTupleOutputs(OpDef("StagingMapScan").Reads("map", "").OptionalInput("after", DType::kInt64))
        .Attr("state", AttrType::kString)
        .AttrOr("max_bytes", int64_t{1 << 20})
        .Output("done")
        .Doc("A page of the tuples in `state` (incomplete, ready, leased or failed) with keys "
             "above `after`, by key. It takes nothing and never waits."),
    ScanTuples);

// For an op whose second input lists leases or keys.
template <Write (StagingMap::*kMethod)(std::vector<int64_t>)>
absl::Status ForEach(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry, MapInput(ctx));
  StagingMap& map = MapOf(*entry);
  TY_ASSIGN_OR_RETURN(auto ids, map.Named(ctx.IntegersInput(ctx.call().def->inputs[1].name,
                                                            StagingMap::kMaxTensors)));
  return ctx.Commit((map.*kMethod)(std::move(ids)));
}
TY_REGISTER_OP(MapOp("Ack")
                   .Frees()
                   .Input("leases", DType::kInt64)
                   .Doc("Removes leased tuples for good, or ends the lease of an incomplete one. "
                        "Acknowledging twice is harmless. If a "
                        "lease has been lost, it is ABORTED and none is acknowledged. In a "
                        "transaction, a second acknowledgement is ABORTED too."),
               ForEach<&StagingMap::Acknowledge>);
TY_REGISTER_OP(MapOp("Renew")
                   .Frees()
                   .Input("leases", DType::kInt64)
                   .Doc("Starts the terms of leases again. Fails as StagingMapAck does."),
               ForEach<&StagingMap::Renew>);

absl::Status ReleaseTuples(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry, MapInput(ctx));
  StagingMap& map = MapOf(*entry);
  TY_ASSIGN_OR_RETURN(auto leases, map.Named(ctx.IntegersInput("leases", StagingMap::kMaxTensors)));
  return ctx.Commit(map.Release(std::move(leases), ctx.attr<bool>("count_attempt")));
}
TY_REGISTER_OP(
    MapOp("Release")
        .Frees()
        .Input("leases", DType::kInt64)
        .AttrOr("count_attempt", true)
        .Doc("Ends leases as if they had run out. One that is not held is passed over. Without "
             "`count_attempt`, these leases do not count toward `max_attempts`."),
    ReleaseTuples);
TY_REGISTER_OP(
    MapOp("Discard")
        .Frees()
        .Input("keys", DType::kInt64)
        .Doc("Drops the failed and the incomplete tuples under `keys`, where there are any."),
    ForEach<&StagingMap::Discard>);

absl::Status Requeue(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry, MapInput(ctx));
  TY_ASSIGN_OR_RETURN(const int64_t key, entry->resource->Named(KeyInput(ctx)));
  return CommitOrWait<StagingMap>(ctx, *entry,
                                  [key](StagingMap& map, Outputs&) { return map.Requeue(key); });
}
TY_REGISTER_OP(MapOp("Requeue")
                   .Frees()
                   .Input("key", DType::kInt64)
                   .Waits()
                   .Doc("Makes the failed tuple under `key` ready, with no attempts, and waits for "
                        "room to do so. It works on a closed map too."),
               Requeue);

absl::Status SetMinVersion(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry, MapInput(ctx));
  TY_ASSIGN_OR_RETURN(const int64_t version, entry->resource->Named(TagInput(ctx, "version")));
  return ctx.Commit(MapOf(*entry).SetMinVersion(version));
}
TY_REGISTER_OP(
    MapOp("SetMinVersion")
        .Frees()
        .Input("version", DType::kInt64)
        .Doc("From now on, drops and counts each ready tuple whose version is below `version`. In "
             "a map with a `group_size`, it drops each whole group that has such a tuple."),
    SetMinVersion);

template <Write (StagingMap::*kMethod)()>
absl::Status ForAll(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const EntryPtr entry, MapInput(ctx));
  return ctx.Commit((MapOf(*entry).*kMethod)());
}
TY_REGISTER_OP(MapOp("Clear").Frees().Doc(
                   "Drops every tuple, and so ends every lease. A closed map stays closed."),
               ForAll<&StagingMap::Clear>);
TY_REGISTER_OP(MapOp("Close").Frees().Doc("From now on puts fail, waiting ones too. Consumers get "
                                          "what is left, and then OUT_OF_RANGE."),
               ForAll<&StagingMap::Close>);

}  // namespace
}  // namespace tensoryard
