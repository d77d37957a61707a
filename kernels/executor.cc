#include "kernels/executor.h"

#include <atomic>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tensoryard {
namespace {

// Room that the reply must still have before an op starts. It holds any handle and any failure, so
// an op that has written never fails for the size of its outputs.
constexpr int64_t kReplyMargin = 8192;
constexpr int64_t kReplyBytesPerOp = 8;

// Owns itself from Run until the last op has finished.
class Execution final : public OpContext {
 public:
  Execution(ResourceManager& manager, OpList list, Callback<OpListResult> done)
      : manager_(manager), list_(std::move(list)), done_(std::move(done)) {
    result_.outputs.reserve(list_.calls.size());
  }

  // Runs ops until one is left to finish later, or none remain.
  void Run() {
    while (result_.status.ok() && index() < list_.calls.size()) {
      if (held_bytes_ > kMaxInlineBytes) {
        held_bytes_ = 0;
        return manager_.pool().Schedule([this] { Run(); });
      }
      parties_ = 2;
      if (absl::Status status = StartOp(); !status.ok()) Finish(std::move(status));
      if (!Arrive()) return;
    }
    for (size_t i = 0; i < result_.outputs.size(); ++i) {
      if (list_.calls[i].discard_outputs) result_.outputs[i].clear();
    }
    const Callback<OpListResult> done = std::move(done_);
    OpListResult result = std::move(result_);
    delete this;  // The inputs' memory is free by the time the client hears back.
    done(std::move(result));
  }

  const OpCall& call() const override { return list_.calls[index()]; }
  ResourceManager& manager() const override { return manager_; }
  int64_t max_message_bytes() const override { return list_.max_message_bytes; }

  Origin origin() const override {
    Origin origin = list_.origin;
    origin.id.op_index = index();
    return origin;
  }

  Allocator allocator() const override {
    return {.budget = &manager_.budget(),
            .max_reply_bytes = call().discard_outputs ? INT64_MAX : list_.max_message_bytes};
  }

  void Finish(absl::StatusOr<Outputs> outputs) override {
    absl::Status status = outputs.status();
    if (status.ok()) status = CountReplyBytes(*outputs);
    if (status.ok()) {
      result_.outputs.push_back(*std::move(outputs));
    } else {
      result_.status = BlameOp(status, call().def->name, index(), list_.calls.size());
      result_.failed_op = index();
    }
    if (Arrive()) Run();
  }

 private:
  uint64_t scope() const override { return list_.scope; }
  void AddCost(int64_t bytes) override { held_bytes_ += bytes; }

  size_t index() const { return result_.outputs.size(); }

  // The kernel's return and its Finish race. Whichever comes second carries on, so ops that finish
  // at once form a loop and not a recursion.
  bool Arrive() { return parties_.fetch_sub(1) == 1; }

  absl::Status StartOp() {
    if (list_.origin.cancellation != nullptr)
      TY_RETURN_IF_ERROR(list_.origin.cancellation->Check());
    TY_RETURN_IF_ERROR(CheckReplyFits(kReplyMargin));
    OpCall& call = list_.calls[index()];
    for (OpCall::Input& input : call.inputs) {
      if (const auto* ref = std::get_if<OutputRef>(&input)) {
        std::visit([&](const auto& value) { input = value; }, result_.outputs[ref->op][ref->index]);
      }
    }
    return call.def->kernel(*this);
  }

  absl::Status CountReplyBytes(const Outputs& outputs) {
    reply_bytes_ += kReplyBytesPerOp;
    if (call().discard_outputs || list_.reply_bytes == nullptr) return absl::OkStatus();
    for (const Value& value : outputs) reply_bytes_ += list_.reply_bytes(value);
    return CheckReplyFits(kReplyMargin / 2);
  }

  absl::Status CheckReplyFits(int64_t margin) const {
    if (reply_bytes_ <= list_.max_message_bytes - margin) return absl::OkStatus();
    return MessageTooLarge("reply", reply_bytes_ + margin, list_.max_message_bytes);
  }

  ResourceManager& manager_;
  OpList list_;
  Callback<OpListResult> done_;
  OpListResult result_;
  std::atomic<int> parties_ = 0;
  int64_t held_bytes_ = 0;  // Work done since this last came to a new thread.
  int64_t reply_bytes_ = 0;
};

}  // namespace

void Execute(ResourceManager& manager, OpList list, Callback<OpListResult> done) {
  (new Execution(manager, std::move(list), std::move(done)))->Run();
}

absl::Status BlameOp(const absl::Status& status, absl::string_view op, size_t index, size_t count) {
  return Annotate(status, count == 1 ? std::string(op) : absl::StrCat("op ", index, " (", op, ")"));
}

}  // namespace tensoryard
