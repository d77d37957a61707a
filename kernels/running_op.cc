#include "kernels/running_op.h"

#include <utility>

#include "kernels/input_memory.h"
#include "kernels/op_access.h"

namespace tensoryard {

void RunningOp::Start() {
  if (absl::Status status = Begin(); !status.ok()) Finish(std::move(status));
}

absl::Status RunningOp::Begin() {
  if (list_.router == nullptr) TY_RETURN_IF_ERROR(CheckWanted());
  TY_RETURN_IF_ERROR(request_.reply.CheckMayStartOp());
  if (list_.access != Access::Unrestricted()) TY_RETURN_IF_ERROR(Authorize(*list_.access, call()));
  return list_.router != nullptr ? AskForPermit() : RunKernel();
}

absl::Status RunningOp::CheckWanted() const {
  // An op that an earlier attempt completed succeeds even after the deadline, because an error
  // would tell the client that the op had not run.
  return is_repeated() ? absl::OkStatus() : tensoryard::CheckWanted(list_.cancellation.get());
}

absl::Status RunningOp::RunKernel() {
  if (!is_repeated()) {
    const bool has_quotas = !budget_->quotas().empty();
    if (has_quotas) budget_ = &budget_->For(SubjectOf(call()).value_or(Handle()).container);
    TY_RETURN_IF_ERROR(
        ChargeInputs(absl::MakeSpan(list_.calls).subspan(index_), scratch(), has_quotas));
  }
  if (def().waits && !request_.waiting_room) {
    TY_ASSIGN_OR_RETURN(request_.waiting_room, scratch().Reserve(WaitingBytes(list_.calls)));
  }
  const Outputs* kept = earlier_result();
  if (kept != nullptr && kept->empty() && !def().runs_as_read()) {
    return Error(absl::StatusCode::kUnknown,
                 "it has run, but its reply was lost, and the daemon had no room to keep that "
                 "for a retry");
  }
  if (!is_repeated()) {
    std::optional<Wave::Work> work = request_.wave ? request_.wave->Take(index_) : std::nullopt;
    if (!work) return def().kernel(*this);
    Outputs outputs = std::exchange(work, {}).value().outputs.value();
    return Return(std::move(outputs));
  }
  if (def().outputs.empty()) return Return({});
  // The kernel rebuilds the outputs that were not kept whole.
  if (kept == nullptr || kept->size() != def().outputs.size()) return def().kernel(*this);
  for (size_t i = 0; i < kept->size(); ++i) {
    if (TypeOf((*kept)[i]) != def().outputs[i].type)
      return Invalid("request %d of this client had other ops", list_.id.sequence);
  }
  returns_kept_ = true;
  return Return(*kept);
}

absl::Status RunningOp::RunLong(std::function<absl::Status()> work) {
  // The pool shares its threads fairly among owners. An op that only computes has no container, so
  // its name is the owner, and it can delay only other calls of the same op.
  const std::optional<Handle> subject = SubjectOf(call());
  const std::string owner =
      subject ? std::string(ContainerOrDefault(subject->container)) : "op " + def().name;
  // The check does not capture `this`, because `work` may finish the op and so destroy it.
  CurrentWork::Check check = [cancellation = is_repeated() ? nullptr : list_.cancellation] {
    return tensoryard::CheckWanted(cancellation.get());
  };
  manager().pool().ScheduleLong(owner, [this, check = std::move(check), work = std::move(work)] {
    const CurrentWork current(&check);
    absl::Status status = check();
    if (status.ok()) status = work();
    if (!status.ok()) Finish(std::move(status));
  });
  return absl::OkStatus();
}

absl::Status RunningOp::LoadRows(const std::shared_ptr<Resource>& resource, const Tensor& keys,
                                 std::function<absl::Status()> rest) {
  auto on_loaded = [this, resource,
                    rest = std::move(rest)](absl::StatusOr<std::shared_ptr<void>> pin) {
    if (pin.ok()) pin_ = std::move(*pin);
    const auto resume = [this, rest, loaded = pin.status()] {
      absl::Status status = loaded.ok() ? rest() : loaded;
      if (!status.ok()) Finish(std::move(status));
    };
    if (!manager().committer().ParkIfBusy(*resource, resume)) manager().pool().Schedule(resume);
  };
  resource->StartLoad(keys, load_options(), std::move(on_loaded));
  return absl::OkStatus();
}

void RunningOp::Finish(absl::StatusOr<Outputs> outputs) {
  pin_ = nullptr;
  if (permit_ != nullptr) {
    absl::Status standing = HandBackPermit(outputs.status());
    if (!standing.ok() && !list_.routing.is_direct) return Forward();
    if (!standing.ok()) outputs = std::move(standing);
  }
  const absl::StatusOr<int64_t> copied =
      outputs.ok() ? request_.reply.Add(call(), *outputs, must_deliver_) : outputs.status();
  AddCost(copied.value_or(0));
  if (list_.observer != nullptr)
    list_.observer->OnOp(call(), sender(), copied.status(), Now() - started_);
  if (!copied.ok()) return request_.OnOpEnd(copied.status());

  for (size_t i = 0; i < outputs->size(); ++i) {
    auto* handle = std::get_if<Handle>(&(*outputs)[i]);
    if (handle != nullptr && !def().outputs[i].is_pinned) handle->incarnation = 0;
  }
  NoteForRetries(*outputs);
  if (index_ + 1 < request_.writes_end && !is_one_part() && !is_forwarded_)
    request_.retry.KeepResult(def(), number(), *outputs);
  if (def().waits) list_.waited = {};
  request_.OnOpEnd(std::move(outputs));
}

void RunningOp::NoteForRetries(const Outputs& outputs) {
  const bool was_applied =
      is_repeated() || is_repeated_elsewhere_ || (part_ && part_->has_other_keys);
  request_.is_at_repeated_write = was_applied && !def().runs_as_read();
  if (!def().runs_as_read()) return;
  const auto is_handle = [](const Value& value) { return std::holds_alternative<Handle>(value); };
  if (request_.first_fresh_read || returns_kept_ || index_ >= request_.writes_end ||
      std::ranges::all_of(outputs, is_handle))
    return;
  request_.first_fresh_read = index_;
}

const Outputs* RunningOp::earlier_result() const {
  return is_one_part() ? nullptr : request_.retry.EarlierResult(number());
}

Origin RunningOp::origin() const {
  Origin origin = {.cancellation = wait_ != nullptr ? wait_ : list_.cancellation,
                   .waited = list_.waited,
                   .share_of_spare = MayUseSpare(def()) && !def().mostly_reads ? 1.0 : 0.0};
  if (def().waits) {
    origin.on_wait = list_.on_wait;
    origin.sender = sender();
  }
  if (def().only_opens)
    origin.may_create = list_.access->Check(Right::kWrite, SubjectOf(call())->container);
  if (is_repeated() || def().runs_as_read()) return origin;
  if (is_one_part()) {
    origin.receipt = {.id = list_.id, .progress = {{number() + 1, *list_.routing.hash_slots}}};
  } else {
    origin.receipt = request_.retry.ReceiptFor(number());
  }
  return origin;
}

Allocator RunningRequest::AllocatorFor(const OpCall& call, MemoryBudget& budget) const {
  const bool is_sent = !call.discard_outputs && !list.keeps_outputs;
  const double share_of_spare = list.keeps_outputs ? 0.5 : 1;
  return {.budget = &budget,
          .max_reply_bytes = is_sent ? reply.limit() : INT64_MAX,
          .share_of_spare = MayUseSpare(*call.def) ? share_of_spare : 0,
          .reply_memory = is_sent ? list.reply_memory : nullptr};
}

}  // namespace tensoryard
