#include "kernels/executor.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "kernels/op_access.h"
#include "kernels/reply_account.h"

namespace tensoryard {
namespace {

// Of the outputs of one request's reads. They are journaled with the request's next write.
constexpr int64_t kMaxKeptReadBytes = 64 << 10;

// Roughly what one op of a request holds, tensors apart, while the request waits.
constexpr int64_t kWaitingOpBytes = 2048;

int64_t WaitingBytes(const std::vector<OpCall>& calls) {
  int64_t bytes = kWaitingOpBytes;
  for (const OpCall& call : calls) {
    bytes += kWaitingOpBytes + std::ssize(call.node_name);
    for (const auto& attr : call.attrs) {
      if (const auto* text = std::get_if<std::string>(&*attr)) bytes += std::ssize(*text);
      if (const auto* dtypes = std::get_if<DTypeList>(&*attr)) bytes += std::ssize(*dtypes);
      if (const auto* texts = std::get_if<StringList>(&*attr)) {
        for (const std::string& text : *texts) bytes += sizeof(std::string) + text.size();
      }
    }
    for (const OpCall::Input& input : call.inputs) {
      if (const auto* list = std::get_if<TensorList>(&input)) bytes += 256 * std::ssize(*list);
      if (const auto* handle = std::get_if<Handle>(&input)) bytes += KeptBytes({*handle});
    }
  }
  return bytes;
}

// Owns itself from Run until the last op has finished.
class Execution final : public OpContext {
 public:
  Execution(ResourceManager& manager, OpList list, Callback<OpListResult> done)
      : manager_(manager), list_(std::move(list)), done_(std::move(done)) {
    result_.outputs.reserve(list_.calls.size());
    for (size_t op = 0; op < list_.calls.size(); ++op) {
      if (!list_.calls[op].def->runs_as_read()) writes_end_ = op + 1;
      for (const OpCall::Input& input : list_.calls[op].inputs) {
        if (const auto* ref = std::get_if<OutputRef>(&input)) last_use_[ref->op] = op;
      }
    }
  }

  void Start() {
    if (writes_end_ == 0) list_.id = {};  // Reads can simply run again.
    if (list_.router != nullptr) {
      // A cluster sends an op again by itself.
      if (writes_end_ > 0 && list_.id.client.empty())
        list_.id = *(lent_id_ = list_.router->LendId());
      return Run();
    }
    is_in_ledger_ = true;
    manager_.ledger().Begin(list_.id, [this](absl::StatusOr<Receipt> earlier) {
      result_.status = earlier.status();
      if (earlier.ok()) {
        earlier_ = *std::move(earlier);
      } else {
        list_.id = {};
      }
      Run();
    });
  }

  // Runs ops until one is left to finish later, or none remain.
  void Run(bool has_own_thread = false) {
    const CurrentWork work(nullptr);  // This thread may be in the middle of another request's work.
    while (true) {
      if (held_bytes_ > kMaxInlineBytes) {
        held_bytes_ = 0;
        // Moving to another thread costs a wake-up and a warm cache, so it must help someone.
        if (!has_own_thread || manager_.pool().short_task_count() > 0) {
          return manager_.pool().Schedule([this] { Run(/*has_own_thread=*/true); });
        }
      }
      if (index() > 0) ReleaseValuesOf(index() - 1);
      if (!result_.status.ok() || index() == list_.calls.size()) break;
      if (WaitsForLongWrite()) return;
      parties_ = 2;
      if (absl::Status status = StartOp(); !status.ok()) Finish(std::move(status));
      if (!Arrive()) return;
    }
    for (size_t i = 0; i < result_.outputs.size(); ++i) {
      if (list_.calls[i].discard_outputs) result_.outputs[i].clear();
    }
    LeaveLedger();
    const Callback<OpListResult> done = std::move(done_);
    OpListResult result = std::move(result_);
    result.reply_room = reply_.TakeRoomForCopies();
    delete this;  // The inputs' memory is free by the time the client hears back.
    done(std::move(result));
  }

  const OpCall& call() const override { return list_.calls[index()]; }
  ResourceManager& manager() const override { return manager_; }
  DatasetEngine* datasets() const override { return list_.datasets; }
  int64_t max_message_bytes() const override { return list_.max_message_bytes; }

  Origin origin() const override {
    Origin origin = {.cancellation = list_.cancellation,
                     .waited = list_.waited,
                     .share_of_spare = MayUseSpare() && !call().def->mostly_reads ? 1.0 : 0.0};
    if (call().def->waits) origin.on_wait = list_.on_wait;
    if (call().def->only_opens) {
      origin.may_create = list_.access->Check(Right::kWrite, SubjectOf(call())->container);
    }
    if (wait_ != nullptr) origin.cancellation = wait_;
    if (is_repeated() || call().def->runs_as_read()) return origin;
    if (is_one_part()) {
      origin.receipt = {.id = list_.id, .reaches = {{number() + 1, *list_.routing.slots}}};
    } else {
      origin.receipt = {list_.id, number() + 1, unlogged_results_};
    }
    return origin;
  }

  const Access& access() const override { return *list_.access; }
  const SlotPart* part() const override { return part_ ? &*part_ : nullptr; }

  const Outputs* earlier_result() const override {
    const auto kept =
        std::partition_point(earlier_.results.begin(), earlier_.results.end(),
                             [&](const Receipt::Result& result) { return result.op < number(); });
    const bool is_kept = kept != earlier_.results.end() && kept->op == number();
    return is_kept && !is_one_part() ? &kept->outputs : nullptr;
  }

  bool is_repeated() const override { return number() < earlier_.ops_done || is_part_done_; }

  ReplyRoom reply_room() const override { return reply_.RoomFor(call()); }
  void MustDeliver() override { must_deliver_ = true; }

  Allocator allocator() const override {
    const bool is_sent = !call().discard_outputs && !list_.keeps_outputs;
    const double share_of_spare = list_.keeps_outputs ? 0.5 : 1;
    return {.budget = budget_,
            .max_reply_bytes = is_sent ? reply_.limit() : INT64_MAX,
            .share_of_spare = MayUseSpare() ? share_of_spare : 0};
  }

  void Finish(absl::StatusOr<Outputs> outputs) override {
    if (pass_ != nullptr) {
      absl::Status standing = HandBackPass(outputs.status());
      if (!standing.ok() && !list_.routing.is_direct) return Relay();
      if (!standing.ok()) outputs = std::move(standing);
    }
    const absl::StatusOr<int64_t> copied =
        outputs.ok() ? reply_.Add(call(), *outputs, must_deliver_) : outputs.status();
    const absl::Status& status = copied.status();
    AddCost(copied.value_or(0));
    if (list_.observer != nullptr) list_.observer->OnOp(call(), status, Now() - started_);
    if (status.ok()) {
      for (size_t i = 0; i < outputs->size(); ++i) {
        auto* handle = std::get_if<Handle>(&(*outputs)[i]);
        if (handle != nullptr && !call().def->outputs[i].is_pinned) handle->incarnation = 0;
      }
      KeepForRetry(*outputs);
      if (call().def->waits) list_.waited = {};
      result_.outputs.push_back(*std::move(outputs));
    } else {
      result_.status = list_.routing.is_relayed
                           ? status
                           : BlameOp(status, call().def->name, index(), list_.calls.size());
      result_.failed_op = index();
    }
    if (Arrive()) Run();
  }

 private:
  uint64_t scope() const override { return list_.scope; }
  void AddCost(int64_t bytes) override { held_bytes_ += bytes; }

  absl::Status RunLong(std::function<absl::Status()> work) override {
    // An op that only computes has no container, and can hold up only others of its name.
    const std::optional<Handle> subject = SubjectOf(call());
    const std::string owner =
        subject ? std::string(ContainerOrDefault(subject->container)) : "op " + call().def->name;
    // It outlasts this object, which `work` may end.
    CurrentWork::Check check = [cancellation = is_repeated() ? nullptr : list_.cancellation] {
      return tensoryard::CheckWanted(cancellation.get());
    };
    manager_.pool().ScheduleLong(owner, [this, check = std::move(check), work = std::move(work)] {
      const CurrentWork current(&check);
      absl::Status status = check();
      if (status.ok()) status = work();
      if (!status.ok()) Finish(std::move(status));
    });
    return absl::OkStatus();
  }

  size_t index() const { return result_.outputs.size(); }
  // In the client's request.
  uint32_t number() const { return list_.routing.first_op + index(); }
  bool is_one_part() const { return list_.routing.slots.has_value(); }

  bool MayUseSpare() const { return call().def->runs_as_read() || call().def->frees; }

  // The kernel's return and its Finish race. Whichever comes second carries on, so ops that finish
  // at once form a loop and not a recursion.
  bool Arrive() { return parties_.fetch_sub(1) == 1; }

  void ReleaseValuesOf(size_t finished_op) {
    list_.calls[finished_op].inputs.clear();
    ReleaseIfUnneeded(finished_op, finished_op);
  }

  void ReleaseIfUnneeded(size_t op, size_t current_op) {
    const auto use = last_use_.find(op);
    const bool needed = use != last_use_.end() && use->second > current_op;
    if (list_.calls[op].discard_outputs && !needed) result_.outputs[op].clear();
  }

  // Parks a read that would otherwise block its thread on a resource's lock.
  bool WaitsForLongWrite() {
    if (!manager_.committer().HasLongApply()) return false;
    if (!call().def->runs_as_read() && !call().def->mostly_reads) return false;
    for (const OpCall::Input& input : call().inputs) {
      const auto* handle = std::get_if<Handle>(&input);
      if (handle == nullptr) continue;
      const size_t place = &input - call().inputs.data();
      const auto entry = manager_.FindEntry(*handle, call().def->inputs[place].kind);
      if (entry.ok() && manager_.committer().ParkIfBusy(*(*entry)->resource, [this] { Run(); })) {
        return true;
      }
    }
    return false;
  }

  // The request came in before it was known whose it is and what it does, on the terms of a read.
  absl::Status ChargeInputs(OpCall& call) {
    const bool has_quotas = !manager_.budget().quotas().empty();
    if (has_quotas) budget_ = &budget_->For(SubjectOf(call).value_or(Handle()).container);
    // What a read keeps in its scope must leave room for the reads that come and go.
    const bool stays = call.def->uses_scope;
    if (!has_quotas && MayUseSpare() && !stays) return absl::OkStatus();
    int64_t bytes = 0;
    absl::Status status;
    const auto charge = [&](Tensor& tensor) {
      if (has_quotas) status.Update(tensor.ChargeTo(scratch()));
      bytes += tensor.HeldBytes();
    };
    // While an op waits, it keeps the inputs of those after it too.
    for (OpCall& each :
         absl::MakeSpan(list_.calls).subspan(index(), call.def->waits ? SIZE_MAX : 1)) {
      for (OpCall::Input& input : each.inputs) {
        if (auto* tensor = std::get_if<Tensor>(&input)) charge(*tensor);
        if (auto* list = std::get_if<TensorList>(&input)) std::ranges::for_each(*list, charge);
      }
    }
    double share_of_spare = call.def->copies_inputs ? 0.5 : 0;
    if (MayUseSpare()) share_of_spare = stays ? 0.5 : 1;
    if (bytes > 0) status.Update(budget_->CheckHolds(bytes, share_of_spare));
    const std::optional<Handle> subject = status.ok() ? std::nullopt : SubjectOf(call);
    return subject ? Annotate(status, subject->ToString()) : status;
  }

  // What has been done is reported even late, since a failure would say that it has not.
  absl::Status CheckWanted() const {
    return is_repeated() ? absl::OkStatus() : tensoryard::CheckWanted(list_.cancellation.get());
  }

  absl::Status StartOp() {
    started_ = Now();
    if (list_.router == nullptr) TY_RETURN_IF_ERROR(CheckWanted());
    TY_RETURN_IF_ERROR(reply_.CheckMayStartOp());
    OpCall& call = list_.calls[index()];
    absl::InlinedVector<uint32_t, 4> sources;
    for (OpCall::Input& input : call.inputs) {
      if (const auto* ref = std::get_if<OutputRef>(&input)) {
        sources.push_back(ref->op);
        std::visit([&](const auto& value) { input = value; }, result_.outputs[ref->op][ref->index]);
      }
    }
    for (const uint32_t source : sources) ReleaseIfUnneeded(source, index());
    if (list_.access != Access::Unrestricted()) TY_RETURN_IF_ERROR(Authorize(*list_.access, call));
    return list_.router != nullptr ? Route() : RunKernel();
  }

  absl::Status Route() {
    part_.reset();
    is_part_done_ = is_elsewhere_ = false;
    wait_ = nullptr;
    if (call().def->waits) {
      wait_ = std::make_shared<Cancellation>(list_.cancellation ? list_.cancellation->deadline()
                                                                : kNever);
    }
    TY_ASSIGN_OR_RETURN(pass_, list_.router->Admit(call(), list_.routing, wait_));
    if (pass_ == nullptr) {
      Relay();
      return absl::OkStatus();
    }
    // Slots bring their receipts with them.
    if (std::exchange(ledger_epoch_, pass_->epoch) != pass_->epoch) LeaveLedger();
    if (is_in_ledger_ || list_.id.client.empty()) return RunAdmitted();
    manager_.ledger().Begin(list_.id, [this](absl::StatusOr<Receipt> earlier) {
      is_in_ledger_ = earlier.ok();
      if (!earlier.ok()) return Finish(earlier.status());
      earlier_ = *std::move(earlier);
      if (absl::Status status = RunAdmitted(); !status.ok()) Finish(std::move(status));
    });
    return absl::OkStatus();
  }

  absl::Status RunAdmitted() {
    if (pass_->slots) {
      const SlotSet done =
          call().def->runs_as_read() ? SlotSet() : earlier_.SlotsDoneWith(number()) & *pass_->slots;
      part_ = {*pass_->slots & ~done, done.any()};
      is_part_done_ = done.any() && part_->slots.none();
    }
    if (wait_ != nullptr && list_.cancellation != nullptr)
      list_.cancellation->Watch([wait = wait_] { wait->Cancel(); });
    TY_RETURN_IF_ERROR(CheckWanted());
    return RunKernel();
  }

  // UNAVAILABLE if the op's outcome does not count, and it must be tried again.
  absl::Status HandBackPass(const absl::Status& outcome) {
    absl::Status standing = std::exchange(pass_, nullptr)->Check(outcome);
    if (wait_ != nullptr && list_.cancellation != nullptr) list_.cancellation->Watch(nullptr);
    return standing;
  }

  void Relay() {
    // The attempt that it waits for elsewhere may be waiting for this one here.
    LeaveLedger();
    is_elsewhere_ = true;
    must_deliver_ = !call().def->runs_as_read();
    const auto spent = std::chrono::floor<std::chrono::microseconds>(Now() - started_);
    list_.router->Dispatch(
        {.call = &call(),
         .is_direct = list_.routing.is_direct,
         .access = list_.access,
         .id = call().def->runs_as_read() ? RequestId() : list_.id,
         .number = number(),
         .scope = list_.scope,
         .cancellation = list_.cancellation,
         .waited = list_.waited + spent,
         .on_wait = list_.on_wait,
         .reply_bytes =
             list_.keeps_outputs || call().discard_outputs ? INT64_MAX : reply_.bytes_left(),
         .reply_encoding = list_.routing.reply_encoding},
        [this](absl::StatusOr<Outputs> outputs) { Finish(std::move(outputs)); });
  }

  void LeaveLedger() {
    if (std::exchange(is_in_ledger_, false)) manager_.ledger().End(list_.id);
  }

  absl::Status RunKernel() {
    OpCall& call = list_.calls[index()];
    if (!is_repeated()) TY_RETURN_IF_ERROR(ChargeInputs(call));
    if (call.def->waits && !waiting_room_) {
      TY_ASSIGN_OR_RETURN(waiting_room_, scratch().Reserve(WaitingBytes(list_.calls)));
    }
    if (const Outputs* kept = earlier_result();
        kept != nullptr && kept->empty() && !call.def->runs_as_read()) {
      return Error(absl::StatusCode::kUnknown,
                   "it has run, but its reply was lost, and the daemon had no room to keep that "
                   "for a retry");
    }
    must_deliver_ = false;
    std::optional<Outputs> outputs = EarlierOutputs();
    if (!outputs) return call.def->kernel(*this);
    for (size_t i = 0; i < outputs->size(); ++i) {
      if (TypeOf((*outputs)[i]) != call.def->outputs[i].type) {
        return Invalid("request %d of this client had other ops", list_.id.sequence);
      }
    }
    return Return(*std::move(outputs));
  }

  // What the op gave in an earlier attempt. None if it is to run.
  std::optional<Outputs> EarlierOutputs() const {
    if (!is_repeated()) return std::nullopt;
    const size_t count = call().def->outputs.size();
    if (count == 0) return Outputs{};
    const Outputs* kept = earlier_result();
    return kept != nullptr && kept->size() == count ? std::optional(*kept) : std::nullopt;
  }

  void KeepForRetry(const Outputs& outputs) {
    if (list_.id.client.empty() || number() + 1 < earlier_.ops_done || index() + 1 >= writes_end_ ||
        is_one_part() || is_elsewhere_) {
      return;
    }
    if (call().def->writes && !unlogged_results_.empty() &&
        manager_.ledger().OpsDone(list_.id) > number()) {
      unlogged_results_.clear();  // They went with this op's receipt.
    }
    if (outputs.empty()) return;
    if (call().def->runs_as_read()) {
      if (KeptBytes(outputs) > kMaxKeptReadBytes - kept_read_bytes_) return;
      kept_read_bytes_ += KeptBytes(outputs);
    }
    unlogged_results_.push_back({number(), outputs});
  }

  ResourceManager& manager_;
  OpList list_;
  Callback<OpListResult> done_;
  OpListResult result_;
  ReplyAccount reply_{list_, manager_.budget()};
  // Of the op that is running.
  MemoryBudget* budget_ = &manager_.budget();
  Instant started_;
  std::optional<Reservation> waiting_room_;
  // Likewise, in a cluster.
  std::unique_ptr<Router::Pass> pass_;
  std::shared_ptr<Cancellation> wait_;  // Ends its wait if its slot leaves, too.
  std::optional<SlotPart> part_;
  bool is_part_done_ = false;
  bool is_elsewhere_ = false;

  std::shared_ptr<const RequestId> lent_id_;
  bool is_in_ledger_ = false;
  uint64_t ledger_epoch_ = 0;
  size_t writes_end_ = 0;  // One past the last op that writes.
  Receipt earlier_;        // Of earlier attempts at this request.
  std::vector<Receipt::Result> unlogged_results_;
  int64_t kept_read_bytes_ = 0;
  absl::flat_hash_map<size_t, size_t> last_use_;  // The last op that takes each op's outputs.
  std::atomic<int> parties_ = 0;
  int64_t held_bytes_ = 0;  // Work done since this last came to a new thread.
  bool must_deliver_ = false;
};

}  // namespace

void Execute(ResourceManager& manager, OpList list, Callback<OpListResult> done) {
  (new Execution(manager, std::move(list), std::move(done)))->Start();
}

absl::Status BlameOp(const absl::Status& status, absl::string_view op, size_t index, size_t count) {
  return Annotate(status, count == 1 ? std::string(op) : absl::StrCat("op ", index, " (", op, ")"));
}

}  // namespace tensoryard
