#include "client/cpp/staging_map.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/renewer.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

constexpr char kOrderedKind[] = "ordered_map";
constexpr char kUnorderedKind[] = "unordered_map";

int64_t NumberIn(const Attrs& attrs, absl::string_view name) {
  return std::get<int64_t>(attrs.at(std::string(name)));
}

absl::StatusOr<StagedTuple> Only(absl::StatusOr<std::vector<StagedTuple>> tuples) {
  if (!tuples.ok()) return tuples.status();
  return std::move(tuples->at(0));
}

}  // namespace

absl::StatusOr<StagingMap> Container::OpenStagingMap(const std::string& name,
                                                     const CallOptions& options) const {
  const auto ordered = connection_->Describe({name_, name, kOrderedKind}, options);
  if (!ordered.ok() && !absl::IsNotFound(ordered.status())) return ordered.status();
  const auto unordered = connection_->Describe({name_, name, kUnorderedKind}, options);
  if (ordered.ok() && unordered.ok()) {
    return Invalid("%s and %s both exist; open one with its layout", ordered->handle.ToString(),
                   unordered->handle.ToString());
  }
  TY_ASSIGN_OR_RETURN(const ResourceInfo info,
                      absl::IsNotFound(unordered.status()) ? ordered : unordered);
  return StagingMap(connection_, info);
}

absl::StatusOr<StagingMap> Container::OpenOrCreateStagingMap(const std::string& name,
                                                             const StagingLayout& layout,
                                                             const CallOptions& options) const {
  const Op open = {"OpenStagingMap",
                   {},
                   {{"container", name_},
                    {"shared_name", name},
                    {"dtypes", layout.dtypes},
                    {"names", layout.names},
                    {"ordered", layout.ordered},
                    {"capacity", layout.capacity},
                    {"memory_limit", layout.memory_limit},
                    {"max_attempts", layout.max_attempts},
                    {"expire_after", absl::ToDoubleSeconds(layout.expire_after)},
                    {"group_size", layout.group_size}}};
  TY_ASSIGN_OR_RETURN(const Handle handle, connection_->RunFor<Handle>(open, options));
  TY_ASSIGN_OR_RETURN(const ResourceInfo info, connection_->Describe(handle, options));
  return StagingMap(connection_, info);
}

StagingMap::StagingMap(std::shared_ptr<Connection> connection, const ResourceInfo& info)
    : Resource(std::move(connection), info.handle),
      layout_{.dtypes = std::get<DTypeList>(info.spec.at("dtypes")),
              .names = std::get<StringList>(info.spec.at("names")),
              .ordered = info.handle.kind == kOrderedKind,
              .capacity = NumberIn(info.spec, "capacity"),
              .memory_limit = NumberIn(info.spec, "memory_limit"),
              .max_attempts = NumberIn(info.spec, "max_attempts"),
              .expire_after = absl::Seconds(std::get<double>(info.spec.at("expire_after"))),
              .group_size = NumberIn(info.spec, "group_size")} {}

Op StagingMap::MapOp(const std::string& verb, std::optional<int64_t> key) const {
  Op op = {"StagingMap" + verb, {{"map", handle()}}};
  if (key) op.inputs.emplace_back("key", Tensor::Scalar(*key));
  return op;
}

Op StagingMap::PutOp(int64_t key, const Components& components, bool exist_ok) const {
  StringList names;
  TensorList values;
  for (const auto& [name, value] : components) {
    names.push_back(name);
    values.push_back(value);
  }
  Op op = MapOp("Put", key);
  op.inputs.emplace_back("values", std::move(values));
  op.attrs = {{"names", std::move(names)}, {"exist_ok", exist_ok}};
  return op;
}

Op StagingMap::PutOp(int64_t key, const Components& components, const PutOptions& options) const {
  Op op = PutOp(key, components, options.exist_ok);
  if (options.group) op.inputs.emplace_back("group", Tensor::Scalar(*options.group));
  if (options.version) op.inputs.emplace_back("version", Tensor::Scalar(*options.version));
  return op;
}

Op StagingMap::FillOp(const StagedTuple& leased, const Components& components) const {
  Op op = PutOp(leased.key, components);
  // No lease has the id -1, so a tuple that was taken without one is refused.
  op.inputs.emplace_back("lease", Tensor::Scalar(leased.lease_id != 0 ? leased.lease_id : -1));
  return op;
}

absl::Status StagingMap::Fill(const StagedTuple& leased, const Components& components,
                              const CallOptions& options) const {
  return connection_->RunWaiting(FillOp(leased, components), options).status();
}

absl::Status StagingMap::Put(int64_t key, const Components& components,
                             const PutOptions& options) const {
  return connection_->RunWaiting(PutOp(key, components, options), options.call).status();
}

std::vector<StagedTuple> StagingMap::ToTuples(const Outputs& outputs) const {
  const auto numbers = [&](size_t index) {
    return std::get<Tensor>(outputs.at(index)).values<int64_t>();
  };
  const auto& values = std::get<TensorList>(outputs.at(1));
  const auto present = std::get<Tensor>(outputs.at(2)).values<bool>();
  std::vector<StagedTuple> tuples;
  size_t cell = 0;
  size_t used = 0;
  for (size_t row = 0; row < numbers(0).size(); ++row) {
    StagedTuple& tuple = tuples.emplace_back(
        StagedTuple{numbers(0)[row], {}, numbers(3).at(row), numbers(4).at(row)});
    for (const std::string& name : layout_.names) {
      if (present.at(cell++)) tuple.components.emplace(name, values.at(used++));
    }
  }
  for (size_t row = 0; used < values.size() && row < tuples.size(); ++row) {
    const auto tag = [row](const Tensor& column) {
      const int64_t number = column.values<int64_t>().at(row);
      return number != INT64_MIN ? std::optional(number) : std::nullopt;
    };
    tuples[row].group = tag(values[used]);
    tuples[row].version = tag(values.at(used + 1));
  }
  return tuples;
}

absl::StatusOr<std::vector<StagedTuple>> StagingMap::Fetch(Op take,
                                                           const TakeOptions& options) const {
  if (options.lease && *options.lease <= absl::ZeroDuration()) {
    return Invalid("%s: a lease must be positive, got %s", handle().ToString(),
                   absl::FormatDuration(*options.lease));
  }
  if (options.lease) take.attrs["lease"] = absl::ToDoubleSeconds(*options.lease);
  if (!options.having.empty()) take.attrs["having"] = options.having;
  if (!options.lacking.empty()) take.attrs["lacking"] = options.lacking;
  TY_ASSIGN_OR_RETURN(const Outputs outputs, connection_->RunWaiting(take, options.call));
  return ToTuples(outputs);
}

absl::StatusOr<StagedTuple> StagingMap::Take(const TakeOptions& options) const {
  return Only(Fetch(MapOp("Take"), options));
}

absl::StatusOr<StagedTuple> StagingMap::TakeKey(int64_t key, const TakeOptions& options) const {
  return Only(Fetch(MapOp("Take", key), options));
}

Op StagingMap::BatchOp(const BatchSize& size) const {
  Op take = MapOp("Take");
  take.attrs = {{"at_most", size.at_most}, {"at_least", size.at_least.value_or(size.at_most)}};
  if (size.within)
    take.attrs["within"] = absl::ToDoubleSeconds(std::max(*size.within, absl::ZeroDuration()));
  return take;
}

absl::StatusOr<std::vector<StagedTuple>> StagingMap::TakeBatch(const BatchSize& size,
                                                               const TakeOptions& options) const {
  return Fetch(BatchOp(size), options);
}

absl::StatusOr<std::vector<StagedTuple>> StagingMap::TakeGroups(const BatchSize& size,
                                                                const TakeOptions& options) const {
  Op take = BatchOp(size);
  take.attrs["groups"] = true;
  return Fetch(std::move(take), options);
}

absl::Status StagingMap::SetMinVersion(int64_t version, const CallOptions& options) const {
  Op op = MapOp("SetMinVersion");
  op.inputs.emplace_back("version", Tensor::Scalar(version));
  return connection_->Run(op, options).status();
}

absl::StatusOr<StagedTuple> StagingMap::Peek(std::optional<int64_t> key,
                                             const CallOptions& options) const {
  return Only(Fetch(MapOp("Peek", key), {.lease = std::nullopt, .call = options}));
}

absl::Status StagingMap::Consume(const std::function<absl::Status(const StagedTuple&)>& work,
                                 const TakeOptions& options) const {
  std::atomic<int64_t> held = 0;
  const std::jthread keeper = StartRenewing(options.lease.value_or(absl::InfiniteDuration()), [&] {
    // Ack reports a loss.
    if (const int64_t lease = held; lease != 0) Renew({lease}).IgnoreError();
  });
  while (true) {
    const absl::StatusOr<StagedTuple> tuple = Take(options);
    if (absl::IsOutOfRange(tuple.status()))
      return options.allow_failed ? absl::OkStatus() : CheckNoneFailed();
    if (!tuple.ok()) return tuple.status();
    held = tuple->lease_id;
    absl::Status worked = work(*tuple);
    held = 0;
    if (!worked.ok()) {
      Op release = ReleaseOp({tuple->lease_id});
      release.attrs["count_attempt"] = !absl::IsCancelled(worked);
      connection_->Run(release, {}).IgnoreError();  // The lease runs out in any case.
      return worked;
    }
    absl::Status acknowledged = tuple->lease_id != 0 ? Ack({tuple->lease_id}) : absl::OkStatus();
    if (!acknowledged.ok() && !absl::IsAborted(acknowledged)) return acknowledged;
  }
}

absl::Status StagingMap::CheckNoneFailed() const {
  const absl::StatusOr<StagingStats> stats = Stats();
  // Another client may delete the map as soon as it is drained.
  if (!stats.ok()) return absl::IsNotFound(stats.status()) ? absl::OkStatus() : stats.status();
  if (stats->failed == 0) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "%s is drained, but %d of its tuples have failed and are not done; requeue or "
               "discard them, or set allow_failed",
               handle().ToString(), stats->failed);
}

Op StagingMap::ListOp(const std::string& verb, const std::string& input,
                      absl::Span<const int64_t> ids) const {
  Op op = MapOp(verb);
  op.inputs.emplace_back(input, Tensor::Vector(ids));
  return op;
}

absl::Status StagingMap::Ack(absl::Span<const int64_t> leases, const CallOptions& options) const {
  return connection_->Run(AckOp(leases), options).status();
}

absl::Status StagingMap::Renew(absl::Span<const int64_t> leases, const CallOptions& options) const {
  return connection_->Run(ListOp("Renew", "leases", leases), options).status();
}

absl::Status StagingMap::Release(absl::Span<const int64_t> leases,
                                 const CallOptions& options) const {
  return connection_->Run(ReleaseOp(leases), options).status();
}

absl::Status StagingMap::Discard(absl::Span<const int64_t> keys, const CallOptions& options) const {
  return connection_->Run(ListOp("Discard", "keys", keys), options).status();
}

absl::Status StagingMap::Scan(const std::string& state,
                              const std::function<absl::Status(StagedTuple)>& visit,
                              const CallOptions& options) const {
  Op scan = MapOp("Scan");
  scan.attrs["state"] = state;
  while (true) {
    TY_ASSIGN_OR_RETURN(const Outputs page, connection_->Run(scan, options));
    for (StagedTuple& tuple : ToTuples(page)) TY_RETURN_IF_ERROR(visit(std::move(tuple)));
    if (std::get<Tensor>(page.at(5)).values<bool>()[0]) return absl::OkStatus();
    const int64_t last = std::get<Tensor>(page[0]).values<int64_t>().back();
    scan.inputs = {{"map", handle()}, {"after", Tensor::Scalar(last)}};
  }
}

absl::Status StagingMap::Requeue(int64_t key, const CallOptions& options) const {
  return connection_->RunWaiting(MapOp("Requeue", key), options).status();
}

absl::Status StagingMap::Clear(const CallOptions& options) const {
  return connection_->Run(MapOp("Clear"), options).status();
}

absl::Status StagingMap::Close(const CallOptions& options) const {
  return connection_->Run(MapOp("Close"), options).status();
}

absl::StatusOr<StagingStats> StagingMap::Stats(const CallOptions& options) const {
  TY_ASSIGN_OR_RETURN(const ResourceInfo info, Describe(options));
  const Attrs& state = info.state;
  return StagingStats{
      .ready = NumberIn(state, "ready"),
      .leased = NumberIn(state, "leased"),
      .incomplete = NumberIn(state, "incomplete"),
      .failed = NumberIn(state, "failed"),
      .expired = NumberIn(state, "expired"),
      .waiting = NumberIn(state, "waiting"),
      .tuple_bytes = NumberIn(state, "tuple_bytes"),
      .failed_bytes = NumberIn(state, "failed_bytes"),
      .closed = std::get<bool>(state.at("closed")),
      .stale = state.contains("stale") ? NumberIn(state, "stale") : 0,
      .in_short_groups = layout_.group_size != 0 ? NumberIn(state, "in_short_groups") : 0};
}

}  // namespace tensoryard::client
