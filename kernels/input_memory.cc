#include "kernels/input_memory.h"

#include <algorithm>

#include "kernels/op_access.h"
#include "resources/commit/receipt.h"

namespace tensoryard {

absl::Status ChargeInputs(absl::Span<OpCall> calls, const Allocator& allocator, bool has_quotas) {
  const OpDef& def = *calls.front().def;
  if (!has_quotas && MayUseSpare(def) && !def.uses_scope) return absl::OkStatus();
  int64_t bytes = 0;
  absl::Status status;
  const auto charge = [&](Tensor& tensor) {
    if (has_quotas) status.Update(tensor.ChargeTo(allocator));
    bytes += tensor.HeldBytes();
  };
  // An op that waits also keeps the inputs of the later ops in memory.
  if (calls.front().transaction != nullptr) {
    calls = absl::MakeSpan(calls.front().transaction->calls);
  } else if (!def.waits) {
    calls = calls.first(1);
  }
  for (OpCall& call : calls) {
    for (OpCall::Input& input : call.inputs) {
      if (auto* tensor = std::get_if<Tensor>(&input)) charge(*tensor);
      if (auto* list = std::get_if<TensorList>(&input)) std::ranges::for_each(*list, charge);
    }
  }
  double share_of_spare = def.copies_inputs ? 0.5 : 0;
  // A read that creates a private resource keeps its inputs beyond the request, so it must leave
  // half of the spare room to other reads.
  if (MayUseSpare(def)) share_of_spare = def.uses_scope ? 0.5 : 1;
  if (bytes > 0) status.Update(allocator.budget->CheckHolds(bytes, share_of_spare));
  const std::optional<Handle> subject = status.ok() ? std::nullopt : SubjectOf(calls.front());
  return subject ? Annotate(status, subject->ToString()) : status;
}

int64_t WaitingBytes(const std::vector<OpCall>& calls) {
  constexpr int64_t kWaitingOpBytes = 2048;
  int64_t bytes = kWaitingOpBytes;
  for (const OpCall& call : calls) {
    bytes += kWaitingOpBytes + std::ssize(call.node_name);
    if (call.transaction != nullptr) bytes += WaitingBytes(call.transaction->calls);
    for (const auto& attr : call.attrs) {
      if (!attr) continue;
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

}  // namespace tensoryard
