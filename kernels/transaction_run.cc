#include "kernels/transaction_run.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/ahead.h"
#include "kernels/executor.h"
#include "kernels/input_memory.h"

namespace tensoryard {
namespace {

// What each op adds to a transaction's cost and to its reply, beyond its tensors.
constexpr int64_t kOpCostBytes = 1024;
constexpr int64_t kOpReplyBytes = 8;
// Only the target at which a transaction is parked can wake it. It also runs again this often, to
// notice changes of its other targets, such as a lost lease or a deletion.
constexpr std::chrono::seconds kRecheckPeriod(5);

// Whether `resource` is the shared resource that a transaction's input `name` stands for.
bool IsNamedBy(const Handle& resource, const Handle& name) {
  return resource.scope == 0 && resource.container == name.container && resource.name == name.name;
}

// The keys whose rows an op uses, or null if it has none or they are not known yet.
const Tensor* KeysOf(const OpCall& call) {
  const std::vector<ArgDef>& inputs = call.def->inputs;
  const auto keys = std::ranges::find(inputs, Split::kKeys, &ArgDef::split);
  return keys != inputs.end() ? std::get_if<Tensor>(&call.inputs[keys - inputs.begin()]) : nullptr;
}

// The target of a transaction none of whose resources exists, since a Write needs one.
class NoTarget final : public EffectTarget {
  void Apply(Effect& /*effect*/) override {}
};

// One transaction, from its start to its outcome. The Write's callbacks own it.
//
// An *attempt* plans all the ops. The transaction is *resubmitted* as a new Write if the attempt
// meets a resource that has replaced one of its targets, or proves too long for a serving thread.
class TransactionRun final : public std::enable_shared_from_this<TransactionRun> {
 public:
  explicit TransactionRun(OpContext& ctx) : ctx_(ctx), transaction_(*ctx.call().transaction) {
    for (const OpCall& call : transaction_.calls) {
      cost_bytes_ += kOpCostBytes;
      for (const OpCall::Input& input : call.inputs) {
        if (const auto* tensor = std::get_if<Tensor>(&input)) cost_bytes_ += tensor->HeldBytes();
        if (const auto* list = std::get_if<TensorList>(&input)) cost_bytes_ += KeptBytes({*list});
      }
    }
  }

  void Submit();

 private:
  class Step;

  // The op that has parked the transaction.
  struct Blocked {
    size_t index = 0;
    decltype(Write::give_up) give_up;
    decltype(Write::awaited) awaited;
  };

  // Brings the ops' rows of tiered tables into memory, all at once, and then calls Submit. An op
  // whose load has failed meets the error again.
  void LoadRows();
  absl::Status Attempt(WritePlan& plan);
  Allocator AllocatorFor(const OpCall& call) const;
  // Returns the outputs of op `index` if a wave has planned it, and moves its effects into `plan`.
  // Starts the next `wave` when that is due.
  std::optional<Outputs> TakeFromWave(size_t index, std::optional<Wave>& wave, WritePlan& plan);
  // Ends the wait of the blocked op, if there is one, and returns that op's error for `cause`.
  absl::Status GiveUp(WritePlan& plan, absl::StatusCode cause);
  absl::Status CheckIsTarget(const EffectTarget& target);
  // Adds to the attempt's cost. Fails if the transaction must move to a thread for long work.
  absl::Status Spend(int64_t bytes);
  absl::Status Resubmit() {
    resubmits_ = true;
    return absl::AbortedError("it has to start again");
  }

  OpContext& ctx_;
  Transaction& transaction_;
  const Instant started_ = Now();
  std::vector<const EffectTarget*> targets_;  // Sorted. The Write keeps them alive.
  int64_t cost_bytes_ = 0;                    // Of the Write.
  std::vector<Handle> new_names_;             // Of the resources that pinned handles have followed.
  int64_t spent_bytes_ = 0;
  bool resubmits_ = false;
  std::optional<Blocked> blocked_;
  Outputs outputs_;
  std::optional<std::vector<std::shared_ptr<void>>> pins_;  // Set by LoadRows.
};

// The context of one op in one attempt. The op has finished by the time its kernel returns.
class TransactionRun::Step final : public OpContext {
 public:
  Step(TransactionRun& run, size_t index, const OpCall& call, const ReplyRoom& room,
       WritePlan& plan)
      : run_(run), outer_(run.ctx_), index_(index), call_(call), room_(room), plan_(plan) {}

  absl::StatusOr<Outputs> Run() {
    TY_RETURN_IF_ERROR(call_.def->kernel(*this));
    return std::move(result_);
  }

  const OpCall& call() const override { return call_; }
  ResourceManager& manager() const override { return outer_.manager(); }
  absl::StatusOr<DatasetEngine*> datasets() const override { return outer_.datasets(); }
  const Access& access() const override { return outer_.access(); }
  int64_t max_message_bytes() const override { return outer_.max_message_bytes(); }
  ReplyRoom reply_room() const override { return call_.discard_outputs ? ReplyRoom() : room_; }
  const Outputs* earlier_result() const override { return nullptr; }
  WritePlan* transaction() const override { return &plan_; }
  void MustDeliver() override {}  // The whole transaction must, if it changes anything.
  void Finish(absl::StatusOr<Outputs> result) override { result_ = std::move(result); }

  Origin origin() const override {
    return {.may_create = absl::NotFoundError("a transaction cannot create it")};
  }

  Allocator allocator() const override { return run_.AllocatorFor(call_); }

  bool is_in_cluster() const override { return run_.ctx_.is_in_cluster(); }

  absl::StatusOr<EntryPtr> Resolve(absl::StatusOr<EntryPtr> found,
                                   absl::string_view input) const override {
    if (!found.ok()) return found;
    Resource& resource = *(*found)->resource;
    if (is_in_cluster() && resource.sharded() != nullptr) {
      return resource.Fail(absl::StatusCode::kFailedPrecondition,
                           "a transaction stays on one shard, so it cannot use a sharded table");
    }
    TY_RETURN_IF_ERROR(run_.CheckIsTarget(resource));
    if (plan_.pending(resource).empty() || !NeedsPreview(input)) return found;
    TY_ASSIGN_OR_RETURN(preview_, resource.Preview(KeysOf(call_), plan_));
    return std::make_shared<const Entry>(Entry{(*found)->handle, preview_});
  }

  void Submit(Write write, Origin /*origin*/, Callback<absl::Status> done) override {
    done(Plan(write));
  }

 private:
  uint64_t scope() const override { return 0; }
  void AddCost(int64_t bytes) override { run_.spent_bytes_ += bytes; }
  absl::Status RunLong(std::function<absl::Status()> work) override {
    TY_RETURN_IF_ERROR(run_.Spend(kMaxInlineBytes + 1));
    return work();
  }

  // Whether the op reads the resource outside a planner. An op that waits always reads in one.
  bool NeedsPreview(absl::string_view input) const {
    const OpDef& def = *call_.def;
    if (def.waits || def.reads_plan) return false;
    if (!def.writes || def.only_opens) return true;
    const size_t index = IndexOf(def.inputs, input);
    return index < def.inputs.size() && !def.inputs[index].is_written &&
           std::ranges::any_of(def.inputs, &ArgDef::is_written);
  }

  absl::Status Plan(const Write& write) {
    for (const auto& target : write.targets) {
      if (target == preview_) return plan_.Postpone();
      TY_RETURN_IF_ERROR(run_.CheckIsTarget(*target));
    }
    TY_RETURN_IF_ERROR(run_.Spend(write.cost_bytes > kMaxInlineBytes ? write.cost_bytes : 0));
    absl::Status status = write.plan(plan_);
    if (plan_.is_parking()) {
      plan_.ParkAt(write.targets.front(),
                   run_.targets_.size() > 1 ? Now() + kRecheckPeriod : kNever);
      run_.blocked_ = {index_, write.give_up, write.awaited};
      run_.pins_.emplace();  // The wait may be long.
    }
    return status;
  }

  TransactionRun& run_;
  OpContext& outer_;
  const size_t index_;
  const OpCall& call_;
  const ReplyRoom& room_;
  WritePlan& plan_;
  mutable std::shared_ptr<Resource> preview_;
  absl::StatusOr<Outputs> result_;
};

void TransactionRun::Submit() {
  // An op that finds its rows on disk makes the transaction long work.
  Write write = {.cost_bytes = cost_bytes_, .is_transaction = true, .has_rows = true};
  bool has_tiered = false;
  const auto add_targets = [&](const Handle& name) {
    ctx_.manager().catalog().Visit(name, [&](const EntryPtr& entry) {
      if (!IsNamedBy(entry->handle, name)) return false;
      write.targets.push_back(entry->resource);
      has_tiered |= entry->resource->is_tiered();
      return true;
    });
  };
  for (const OpCall::Input& input : ctx_.call().inputs) add_targets(std::get<Handle>(input));
  std::ranges::for_each(new_names_, add_targets);
  if (has_tiered && !pins_) return LoadRows();
  // A rename between two of the visits can show one resource under both of its names.
  std::ranges::sort(write.targets);
  write.targets.erase(std::unique(write.targets.begin(), write.targets.end()), write.targets.end());
  if (write.targets.empty()) write.targets.push_back(std::make_shared<NoTarget>());
  targets_.clear();
  for (const auto& target : write.targets) targets_.push_back(target.get());
  std::ranges::sort(targets_);

  write.plan = [this](WritePlan& plan) { return Attempt(plan); };
  if (ctx_.call().def->waits) {
    write.give_up = [this](WritePlan& plan, absl::StatusCode cause) {
      absl::Status status = GiveUp(plan, cause);
      return cause == absl::StatusCode::kAborted ? Resubmit() : status;
    };
    write.awaited = [this](WritePlan& plan) {
      return blocked_ && blocked_->awaited != nullptr ? blocked_->awaited(plan) : "";
    };
  }
  Origin origin = ctx_.origin();
  // A resubmitted transaction keeps its place among the waiters.
  origin.waited += std::chrono::floor<std::chrono::microseconds>(Now() - started_);
  ctx_.Submit(std::move(write), std::move(origin),
              [self = shared_from_this()](absl::Status status) {
                if (std::exchange(self->resubmits_, false)) return self->Submit();
                self->pins_.reset();
                self->ctx_.Finish(status.ok() ? absl::StatusOr<Outputs>(std::move(self->outputs_))
                                              : std::move(status));
              });
}

void TransactionRun::LoadRows() {
  pins_.emplace(transaction_.calls.size());
  const auto unfinished = std::make_shared<std::atomic<int>>(1);
  const auto end_one = [self = shared_from_this(), unfinished] {
    if (--*unfinished == 0) self->ctx_.manager().pool().Schedule([self] { self->Submit(); });
  };
  for (size_t i = 0; i < transaction_.calls.size(); ++i) {
    const OpCall& call = transaction_.calls[i];
    const Tensor* keys = KeysOf(call);
    const Handle* name = keys != nullptr ? std::get_if<Handle>(&call.inputs.front()) : nullptr;
    if (name == nullptr) continue;
    const absl::StatusOr<EntryPtr> found =
        ctx_.manager().FindEntry(*name, call.def->inputs.front().kind);
    if (!found.ok() || !(*found)->resource->is_tiered()) continue;
    ++*unfinished;
    (*found)->resource->StartLoad(
        *keys,
        {.adds = call.def->adds(),
         .allocator = AllocatorFor(call),
         .cancellation = ctx_.origin().cancellation},
        [&pin = pins_->at(i), end_one](absl::StatusOr<std::shared_ptr<void>> loaded) {
          if (loaded.ok()) pin = *std::move(loaded);
          end_one();
        });
  }
  end_one();
}

absl::Status TransactionRun::Attempt(WritePlan& plan) {
  // The blocked op may not be reached this time, and must not stay among its target's waiters.
  GiveUp(plan, absl::StatusCode::kCancelled).IgnoreError();
  spent_bytes_ = 0;
  plan.OnSpend([this](int64_t bytes) { return Spend(bytes); });
  ReplyRoom room = ctx_.reply_room();
  const int64_t whole_room = room.bytes;
  std::vector<Outputs> results;
  std::optional<Wave> wave;
  const auto run = [&](OpCall& given) -> absl::Status {
    TY_RETURN_IF_ERROR(Spend(kOpCostBytes));
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    std::optional<OpCall> resolved;
    for (size_t i = 0; i < given.inputs.size(); ++i) {
      const auto* ref = std::get_if<OutputRef>(&given.inputs[i]);
      if (ref == nullptr) continue;
      OpCall::Input& input = (resolved ? *resolved : resolved.emplace(given)).inputs[i];
      std::visit([&](const auto& value) { input = value; }, results[ref->op][ref->index]);
    }
    OpCall& call = resolved ? *resolved : given;
    // The op may store its inputs as they are, so they must fit what this op may use.
    TY_RETURN_IF_ERROR(ChargeInputs({&call, 1}, ctx_.scratch(), /*has_quotas=*/false));
    std::optional<Outputs> planned = TakeFromWave(results.size(), wave, plan);
    TY_ASSIGN_OR_RETURN(Outputs outputs, planned
                                             ? absl::StatusOr<Outputs>(*std::move(planned))
                                             : Step(*this, results.size(), call, room, plan).Run());
    room.bytes -= kOpReplyBytes;
    for (const Value& value : outputs)
      room.bytes -= given.discard_outputs ? 0 : room.bytes_of(value);
    if (room.bytes < 0) return MessageTooLarge("reply", whole_room - room.bytes, whole_room);
    results.push_back(std::move(outputs));
    return absl::OkStatus();
  };
  for (OpCall& call : transaction_.calls) {
    const absl::Status status = run(call);
    if (resubmits_) return Resubmit();  // Even if the kernel has swallowed that error.
    if (!status.ok()) return BlameOpOfTransaction(status, call, results.size());
  }
  outputs_.clear();
  for (size_t i = 0; i < results.size(); ++i) {
    if (!transaction_.calls[i].discard_outputs)
      std::ranges::move(results[i], std::back_inserter(outputs_));
  }
  if (!plan.changes().empty()) ctx_.MustDeliver();
  plan.SetResult(outputs_);
  return absl::OkStatus();
}

Allocator TransactionRun::AllocatorFor(const OpCall& call) const {
  Allocator allocator = ctx_.allocator();
  if (call.discard_outputs) allocator.max_reply_bytes = INT64_MAX;
  if (MayUseSpare(*call.def)) allocator.share_of_spare = 1;
  return allocator;
}

std::optional<Outputs> TransactionRun::TakeFromWave(size_t index, std::optional<Wave>& wave,
                                                    WritePlan& plan) {
  if (cost_bytes_ <= kMaxInlineBytes) return std::nullopt;
  if (!wave || index >= wave->end()) {
    const auto is_untouched = [&](const OpCall&, Resource& resource) {
      return std::ranges::binary_search(targets_, &resource) && plan.pending(resource).empty() &&
             !(ctx_.is_in_cluster() && resource.sharded() != nullptr);
    };
    wave.emplace(ctx_.manager(), transaction_.calls, index, is_untouched);
    if (wave->is_worth_sharing())
      wave->Run([this](const OpCall& call) { return AllocatorFor(call); }, &plan);
  }
  std::optional<Wave::Work> work = wave->Take(index);
  if (!work || !work->plan) return std::nullopt;
  plan.Adopt(*std::move(work->plan));
  return std::move(work->outputs);
}

absl::Status TransactionRun::GiveUp(WritePlan& plan, absl::StatusCode cause) {
  const std::optional<Blocked> blocked = std::exchange(blocked_, std::nullopt);
  if (!blocked) return {cause, "it was given up"};
  return BlameOpOfTransaction(blocked->give_up(plan, cause), transaction_.calls[blocked->index],
                              blocked->index);
}

absl::Status TransactionRun::CheckIsTarget(const EffectTarget& target) {
  if (std::ranges::binary_search(targets_, &target)) return absl::OkStatus();
  const Handle handle = static_cast<const Resource&>(target).handle();
  const auto is_it = [&](const OpCall::Input& input) {
    return IsNamedBy(handle, std::get<Handle>(input));
  };
  if (std::ranges::any_of(ctx_.call().inputs, is_it)) return Resubmit();
  const auto follows_it = [&](const OpCall::Input& input) {
    const auto* given = std::get_if<Handle>(&input);
    if (given == nullptr) return false;
    const absl::StatusOr<EntryPtr> found = ctx_.manager().FindEntry(*given, handle.kind);
    return found.ok() && (*found)->resource.get() == &target;
  };
  for (const OpCall& call : transaction_.calls) {
    if (std::ranges::none_of(call.inputs, follows_it)) continue;
    new_names_.push_back({handle.container, handle.name});
    return Resubmit();
  }
  return Invalid("a transaction cannot use %s, which none of its ops names", handle.ToString());
}

absl::Status TransactionRun::Spend(int64_t bytes) {
  spent_bytes_ += std::min(bytes, INT64_MAX / 2 - spent_bytes_);
  if (spent_bytes_ <= kMaxInlineBytes || cost_bytes_ > kMaxInlineBytes) return absl::OkStatus();
  cost_bytes_ = spent_bytes_;
  return Resubmit();
}

}  // namespace

absl::Status RunTransaction(OpContext& ctx) {
  if (ctx.is_repeated()) {
    return absl::UnknownError("it has been applied, but its reply was lost and was not kept");
  }
  std::make_shared<TransactionRun>(ctx)->Submit();
  return absl::OkStatus();
}

absl::Status BlameOpOfTransaction(const absl::Status& status, const OpCall& call, size_t index) {
  if (status.ok()) return status;
  // Even a transaction's only op is named with its index, as if it were one of many.
  return BlameOp(status, call.def->name, index, /*count=*/kMaxOpsPerRequest);
}

}  // namespace tensoryard
