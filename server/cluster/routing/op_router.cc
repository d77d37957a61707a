#include "server/cluster/routing/op_router.h"

#include "absl/strings/strip.h"
#include "kernels/dataset/engine.h"
#include "kernels/executor.h"
#include "resources/table/table.h"

namespace tensoryard::cluster {
namespace {

using Kind = Placement::Kind;

// The permit for an op that touches nothing shared. It is always valid.
class FreePermit final : public Router::Permit {
 public:
  absl::Status Check(const absl::Status&) const override { return absl::OkStatus(); }
};

// For a request that names its hash slots: checks that the op is a valid part of a split op.
absl::Status CheckIsPart(const OpCall& call, const Placement& placement,
                         const HashSlotSet& hash_slots, const ResourceManager& manager) {
  if (placement.kind == Kind::kKeys && !IsPooled(call) &&
      !Includes(hash_slots, placement.hash_slots))
    return Invalid("%s: a key is not in the request's slots", placement.subject.ToString());
  // If the table is missing, let the kernel report that.
  const bool may_be_missing = placement.kind == Kind::kWhole && !call.def->inputs.empty() &&
                              call.def->inputs.front().kind == Table::kKind &&
                              !call.def->uses_scope &&
                              !manager.FindEntry(placement.subject, Table::kKind).ok();
  if (!may_be_missing && (placement.kind == Kind::kAnywhere || placement.kind == Kind::kWhole ||
                          placement.kind == Kind::kSwap)) {
    return Invalid("a request with slots is for the rows of sharded tables, got %s",
                   placement.subject.ToString());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Router::Permit>> OpRouter::Admit(
    const OpCall& call, const Routing& routing, std::shared_ptr<Cancellation> wait) {
  const uint64_t epoch = context_.admission.epoch();
  const Placement placement = Placement::Of(call, context_.manager);
  const Kind kind = placement.kind;
  if (kind == Kind::kAnywhere && !routing.hash_slots) {
    auto permit = std::make_unique<FreePermit>();
    permit->epoch = epoch;
    return permit;
  }
  const bool is_spread = kind == Kind::kKeys || kind == Kind::kEveryRow || kind == Kind::kPage;
  if (!routing.hash_slots && (kind == Kind::kFeed || kind == Kind::kSwap)) return nullptr;

  Admission::Claim claim = {.hash_slots = routing.hash_slots.value_or(placement.hash_slots),
                            .container = placement.subject.container,
                            .reads_feed = kind == Kind::kFeed,
                            .continues_request = routing.is_direct && routing.has_begun,
                            .takes_all_hash_slots = kind == Kind::kPage,
                            .epoch = epoch,
                            .wait = std::move(wait)};
  if (kind != Kind::kFeed) claim.name = placement.subject.name;
  if (kind == Kind::kPage) claim.hash_slots |= placement.hash_slots;
  absl::StatusOr<Admission::PermitPtr> permit = context_.admission.Enter(claim);
  if (!permit.ok()) {
    // A caller that does not know that the table is sharded sends the whole op to the shard of the
    // table's name. Split it here, even if the request is direct.
    const bool splits_here = is_spread && !routing.hash_slots && context_.admission.HasHashSlots();
    if (!routing.is_direct || splits_here) return nullptr;
    return permit;
  }
  if (routing.hash_slots)
    TY_RETURN_IF_ERROR(CheckIsPart(call, placement, *routing.hash_slots, context_.manager));
  if (is_spread && kind != Kind::kPage) (*permit)->hash_slots = claim.hash_slots;
  return permit;
}

void OpRouter::Dispatch(ForwardedOp forwarded, Callback<absl::StatusOr<Outputs>> done) {
  const bool knows_tables = context_.admission.HasHashSlots();
  Placement placement = Placement::Of(*forwarded.call, context_.manager);
  if (!context_.directory.view()->is_assigned())
    return DispatchFirst(forwarded, placement, std::move(done));
  if (placement.is_bound_here) {
    // The op cannot leave this daemon. If this shard owns its hash slots, the refusal may be
    // momentary, so relay the op to ourselves, which retries.
    if (!knows_tables ||
        !Includes(context_.directory.view()->HashSlotsOf(context_.shard()), placement.hash_slots))
      return done(SpansShardsError(*forwarded.call));
    return relay_.Forward(forwarded, placement, std::move(done));
  }
  if (placement.kind == Kind::kFeed) return relay_.ReadFeed(forwarded, std::move(done));
  // The sender has chosen this shard by the table's old name, and may know no other.
  const bool is_misdirected =
      placement.is_renamed &&
      !Includes(context_.directory.view()->HashSlotsOf(context_.shard()), placement.hash_slots);
  if (placement.kind == Kind::kSwap && forwarded.is_direct && !is_misdirected)
    return workers_.Run<absl::StatusOr<Outputs>>(
        [this, forwarded] { return swaps_.Run(forwarded); }, std::move(done));
  if (placement.row_shape && (!knows_tables || placement.hash_slots.none())) {
    if (forwarded.is_direct)
      return done(absl::UnavailableError("this daemon is not serving the table now"));
    placement = {Kind::kWhole, placement.subject, OneHashSlot(HashSlotOfName(placement.subject))};
  }
  if (placement.kind == Kind::kKeys || placement.kind == Kind::kEveryRow)
    return relay_.Split(forwarded, std::move(placement), std::move(done));
  if (placement.kind == Kind::kWhole && forwarded.is_direct)
    return done(absl::UnavailableError("the table has just changed"));

  // If the op's `address` input names this daemon, blank it. The daemon that runs the op would take
  // it for the address of another server.
  const Tensor* address = forwarded.call->FindTensor("address");
  if (address == nullptr || address->dtype() != DType::kString || address->size() != 1 ||
      !datasets_.registrar().IsOwnAddress(
          std::string(absl::StripPrefix(address->values<absl::string_view>()[0], "grpc://")))) {
    return relay_.Forward(forwarded, placement, std::move(done));
  }
  const auto call = std::make_shared<OpCall>(*forwarded.call);
  call->inputs[IndexOf(call->def->inputs, "address")] = Tensor::Scalar<absl::string_view>("");
  relay_.Forward(forwarded.With(*call), placement,
                 [call, done = std::move(done)](absl::StatusOr<Outputs> outputs) {
                   done(std::move(outputs));
                 });
}

void OpRouter::DispatchFirst(const ForwardedOp& forwarded, const Placement& placement,
                             Callback<absl::StatusOr<Outputs>> done) {
  const OpDef& def = *forwarded.call->def;
  const bool needs_owner = (def.writes && !def.frees) || def.waits || placement.kind == Kind::kFeed;
  const auto prepare = [=, this] {
    return needs_owner ? coordinator_.AssignHashSlots()
                       : context_.shards.AwaitLatestView().status();
  };
  auto dispatch = [=, this, done = std::move(done)](const absl::Status& status) {
    if (!status.ok()) return done(status);
    if (context_.directory.view()->is_assigned()) return Dispatch(forwarded, done);
    // No shard holds anything, so this daemon's answer is everyone's.
    OpList list = {.access = forwarded.access, .calls = {*forwarded.call}, .datasets = &datasets_};
    list.routing.is_relayed = true;
    list.calls.front().discard_outputs = false;
    Execute(context_.manager, std::move(list), [done](OpListResult result) {
      result.status.ok() ? done(std::move(result.outputs.front())) : done(result.status);
    });
  };
  workers_.Run<absl::Status>(prepare, std::move(dispatch));
}

std::shared_ptr<const RequestId> OpRouter::LendId() {
  auto id = std::make_unique<RequestId>();
  {
    const MutexLock lock(mu_);
    if (!idle_ids_.empty()) {
      *id = std::move(idle_ids_.back());
      idle_ids_.pop_back();
    }
  }
  // This is longer than any client id that a client can choose, unless a token's name is prefixed.
  if (id->client.empty())
    id->client = absl::StrFormat(":lent by a daemon:%016x%016x", NewId(), NewId());
  id->acknowledged = id->sequence++;
  return {id.release(), [this](const RequestId* used) {
            const MutexLock lock(mu_);
            idle_ids_.push_back(*std::unique_ptr<const RequestId>(used));
          }};
}

void OpRouter::ResetContainer(const std::string& container, const RequestId& id, Instant deadline,
                              Callback<absl::StatusOr<int64_t>> done) {
  auto reset = [=, this, lent = LendId()] {
    const auto check_wanted = [deadline] { return Cancellation(deadline).Check(); };
    return containers_.Reset(container, {id.client.empty() ? *lent : id, 0, check_wanted});
  };
  workers_.Run<absl::StatusOr<int64_t>>(std::move(reset), std::move(done));
}

}  // namespace tensoryard::cluster
