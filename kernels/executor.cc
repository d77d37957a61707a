#include "kernels/executor.h"

#include <atomic>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "kernels/input_memory.h"
#include "kernels/op_access.h"
#include "kernels/running_op.h"
#include "kernels/transaction.h"

namespace tensoryard {
namespace {

// The context of the transaction that a wave of writes runs as. It owns itself until that has
// ended.
class WaveOfWrites final : public OpContext {
 public:
  // `last` is the index of the wave's last op in `request`.
  static void Start(RunningRequest& request, OpCall transaction, size_t last,
                    Callback<absl::Status> done) {
    auto* const context = new WaveOfWrites(request, std::move(transaction), last, std::move(done));
    if (absl::Status status = context->call_.def->kernel(*context); !status.ok())
      context->Finish(std::move(status));
  }

  const OpCall& call() const override { return call_; }
  ResourceManager& manager() const override { return request_.manager; }
  Origin origin() const override {
    return {.receipt = request_.retry.ReceiptFor(last_),
            .cancellation = request_.list.cancellation};
  }
  Allocator allocator() const override {
    return {.budget = &manager().budget().For(SubjectOf(call_).value().container)};
  }
  int64_t max_message_bytes() const override { return request_.list.max_message_bytes; }
  ReplyRoom reply_room() const override { return {}; }
  const Outputs* earlier_result() const override { return nullptr; }
  void MustDeliver() override {}
  void Finish(absl::StatusOr<Outputs> result) override {
    const Callback<absl::Status> done = std::move(done_);
    delete this;
    done(result.status());
  }

 private:
  WaveOfWrites(RunningRequest& request, OpCall call, size_t last, Callback<absl::Status> done)
      : request_(request), call_(std::move(call)), last_(last), done_(std::move(done)) {}

  uint64_t scope() const override { return 0; }
  void AddCost(int64_t /*bytes*/) override {}
  absl::Status RunLong(std::function<absl::Status()> work) override { return work(); }

  RunningRequest& request_;
  const OpCall call_;
  const size_t last_;
  Callback<absl::Status> done_;
};

// Runs a request's ops one after another, and passes each op's outputs to the ops that take them.
// It owns itself from Start until the last op has ended.
class Execution final : public RunningRequest {
 public:
  Execution(ResourceManager& resources, OpList ops, Callback<OpListResult> done)
      : RunningRequest(resources, std::move(ops)), done_(std::move(done)) {
    result_.outputs.reserve(list.calls.size());
    for (size_t op = 0; op < list.calls.size(); ++op) {
      if (!list.calls[op].def->runs_as_read()) writes_end = op + 1;
      for (const OpCall::Input& input : list.calls[op].inputs) {
        if (const auto* ref = std::get_if<OutputRef>(&input)) last_use_[ref->op] = op;
      }
    }
  }

  void Start() {
    if (writes_end == 0) list.id = {};  // Reads can simply run again.
    if (list.router != nullptr) {
      // A cluster may resend an op on its own, so a request that writes needs an id. Entering the
      // ledger is put off until an op has a permit to run here.
      if (writes_end > 0 && list.id.client.empty()) list.id = *(lent_id_ = list.router->LendId());
      return Run();
    }
    if (list.id.client.empty()) return Run();
    retry.EnterLedger([this](absl::Status status) {
      result_.status = std::move(status);
      Run();
    });
  }

  void OnOpEnd(absl::StatusOr<Outputs> outputs) override {
    if (outputs.ok() && is_at_repeated_write && first_fresh_read) {
      result_.outputs.resize(*first_fresh_read);
      outputs = absl::UnknownError(
          "an earlier attempt ran this read and a write after it, but its reply was lost, and the "
          "read's answer was not kept. Some or all of the later ops have been applied; a "
          "transaction would have kept its answers");
    }
    if (outputs.ok()) {
      result_.outputs.push_back(*std::move(outputs));
      list.routing.has_begun = true;
    } else {
      result_.status = list.routing.is_relayed ? outputs.status()
                                               : BlameOp(outputs.status(), call().def->name,
                                                         index(), list.calls.size());
      result_.failed_op = index();
    }
    if (Arrive()) Run();
  }

 private:
  // The op that is running, or is next.
  size_t index() const { return result_.outputs.size(); }
  OpCall& call() { return list.calls[index()]; }

  // Runs ops until one does not finish at once, or none remain.
  void Run(bool has_own_thread = false) {
    const CurrentWork work(nullptr);  // This thread may be in the middle of another request's work.
    while (true) {
      if (cost_bytes > kMaxInlineBytes) {
        cost_bytes = 0;
        // Changing threads costs a wake-up and a cold cache. So once the request is on a pool
        // thread, it yields only if other tasks are waiting.
        if (!has_own_thread || manager.pool().short_task_count() > 0)
          return manager.pool().Schedule([this] { Run(/*has_own_thread=*/true); });
      }
      if (index() > 0) {
        list.calls[index() - 1].inputs.clear();
        ReleaseIfUnneeded(index() - 1, index() - 1);
      }
      if (!result_.status.ok() || index() == list.calls.size()) return End();
      if (WaitsForLongWrite() || StartsWave()) return;
      ResolveInputs();
      parties_ = 2;
      op_.emplace(*this, index()).Start();
      if (!Arrive()) return;
    }
  }

  // The return of RunningOp::Start races with the op's OnOpEnd, and each calls this. Returns true
  // for the second caller, which runs the next op. So ops that finish at once form a loop and not a
  // recursion.
  bool Arrive() { return parties_.fetch_sub(1) == 1; }

  void End() {
    for (size_t i = 0; i < result_.outputs.size(); ++i) {
      if (list.calls[i].discard_outputs) result_.outputs[i].clear();
    }
    retry.LeaveLedger();
    result_.is_repeated = list.routing.is_relayed && is_at_repeated_write;
    const Callback<OpListResult> done = std::move(done_);
    OpListResult result = std::move(result_);
    result.reply_room = reply.TakeRoomForCopies();
    delete this;  // The inputs' memory is free by the time the client hears back.
    done(std::move(result));
  }

  // If a wave that is worth sharing starts at the next op, starts it and returns true. The request
  // goes on when the wave has run.
  bool StartsWave() {
    // In a cluster, each op needs a permit of its own before it touches anything.
    if (index() + 1 == list.calls.size() || list.router != nullptr ||
        (wave && index() < wave->end()) || retry.IsDone(index()))
      return false;
    const bool reads = call().def->runs_as_read();
    const std::string container = SubjectOf(call()).value_or(Handle()).container;
    wave.emplace(manager, list.calls, index(), [&](const OpCall& each, Resource& resource) {
      return each.def->runs_as_read() == reads && (reads || resource.container() == container) &&
             Authorize(*list.access, each).ok();
    });
    if (!wave->is_worth_sharing() || manager.pool().idle_core_count() < 2) return false;
    if (!reads) return CommitWave(*wave);
    manager.pool().ScheduleLong(container, [this, &ahead = *wave] {
      const CurrentWork::Check check = [this] { return CheckWanted(list.cancellation.get()); };
      {
        const CurrentWork work(&check);
        ahead.Run(
            [this](const OpCall& each) {
              return AllocatorFor(each, manager.budget().For(SubjectOf(each).value().container));
            },
            /*plan=*/nullptr);
      }
      Run(/*has_own_thread=*/true);
    });
    return true;
  }

  // Tries a wave of writes as one transaction, which plans them on all cores, and whose receipt is
  // that of the last. If it fails, it has changed nothing, and the ops run one by one.
  bool CommitWave(const Wave& writes) {
    const auto ops = absl::MakeSpan(list.calls).subspan(index(), writes.size());
    if (!manager.budget().quotas().empty()) {
      MemoryBudget& budget = manager.budget().For(SubjectOf(call()).value().container);
      for (OpCall& op : ops)
        ChargeInputs({&op, 1}, {.budget = &budget}, /*has_quotas=*/true).IgnoreError();
    }
    absl::StatusOr<OpCall> whole = MakeTransaction({ops.begin(), ops.end()});
    if (!whole.ok()) return false;
    WaveOfWrites::Start(
        *this, *std::move(whole), writes.end() - 1,
        [this, ops, started = Now()](const absl::Status& status) {
          if (status.ok()) {
            for (OpCall& op : ops) {
              if (list.observer != nullptr)
                list.observer->OnOp(op, {}, status, (Now() - started) / ops.size());
              reply.Add(op, {}, /*must_deliver=*/true).IgnoreError();
              op.inputs.clear();
              result_.outputs.emplace_back();
            }
            retry.NoteLogged();
          } else if (absl::IsUnknown(status)) {  // The disk has failed, and may have its record.
            result_.status = BlameOp(status, call().def->name, index(), list.calls.size());
            result_.failed_op = index();
          }
          Run();
        });
    return true;
  }

  // Replaces the next op's references to earlier outputs by their values.
  void ResolveInputs() {
    absl::InlinedVector<uint32_t, 4> sources;
    for (OpCall::Input& input : call().inputs) {
      if (const auto* ref = std::get_if<OutputRef>(&input)) {
        sources.push_back(ref->op);
        std::visit([&](const auto& value) { input = value; }, result_.outputs[ref->op][ref->index]);
      }
    }
    for (const uint32_t source : sources) ReleaseIfUnneeded(source, index());
  }

  // Frees the outputs of `op` if neither the reply nor an op after `current_op` needs them.
  void ReleaseIfUnneeded(size_t op, size_t current_op) {
    const auto use = last_use_.find(op);
    const bool needed = use != last_use_.end() && use->second > current_op;
    if (list.calls[op].discard_outputs && !needed) result_.outputs[op].clear();
  }

  // If the next op is a read of a resource to which a long write is being applied, parks the
  // request and returns true. The read would otherwise block its thread on the resource's lock.
  bool WaitsForLongWrite() {
    if (!manager.committer().HasLongApply() || !call().def->runs_as_read()) return false;
    for (const OpCall::Input& input : call().inputs) {
      const auto* handle = std::get_if<Handle>(&input);
      if (handle == nullptr) continue;
      const size_t place = &input - call().inputs.data();
      const auto entry = manager.FindEntry(*handle, call().def->inputs[place].kind);
      if (entry.ok() && manager.committer().ParkIfBusy(*(*entry)->resource, [this] { Run(); }))
        return true;
    }
    return false;
  }

  Callback<OpListResult> done_;
  OpListResult result_;
  std::shared_ptr<const RequestId> lent_id_;
  absl::flat_hash_map<size_t, size_t> last_use_;  // The last op that takes each op's outputs.
  std::optional<RunningOp> op_;
  std::atomic<int> parties_ = 0;
};

}  // namespace

void Execute(ResourceManager& manager, OpList list, Callback<OpListResult> done) {
  (new Execution(manager, std::move(list), std::move(done)))->Start();
}

absl::Status BlameOp(const absl::Status& status, absl::string_view op, size_t index, size_t count) {
  return Annotate(status, count == 1 ? std::string(op) : absl::StrCat("op ", index, " (", op, ")"));
}

}  // namespace tensoryard
