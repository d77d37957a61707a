#include "kernels/transaction.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/op_access.h"
#include "kernels/transaction_run.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxResources = 1024;

// The resources that `call` names, without their kinds. It may use others only if an earlier op has
// named them.
absl::StatusOr<std::vector<Handle>> NamesIn(const OpCall& call) {
  std::vector<Handle> names;
  for (const OpCall::Input& input : call.inputs) {
    if (const auto* handle = std::get_if<Handle>(&input)) names.push_back(*handle);
  }
  if (std::optional<Handle> subject = names.empty() ? SubjectOf(call) : std::nullopt) {
    if (subject->name.empty() && call.def->is_named_after_node) subject->name = call.node_name;
    names.push_back(*std::move(subject));
  }
  for (Handle& name : names) {
    if (name.name.empty() || name.scope != 0)
      return Invalid("a transaction can use only resources that have a shared name");
    TY_ASSIGN_OR_RETURN(name, Canonical({name.container, name.name}, ""));
  }
  return names;
}

// Gathers the declaration and the inputs of a transaction from its ops.
class Declaration {
 public:
  absl::Status Add(const OpCall& call) {
    const OpDef& op = *call.def;
    if (op.runs_alone || (op.uses_scope && !op.only_opens))
      return Invalid("it cannot be part of a transaction; run it on its own");
    TY_ASSIGN_OR_RETURN(const std::vector<Handle> names, NamesIn(call));
    for (const Handle& name : names) TY_RETURN_IF_ERROR(AddName(name));
    // A transaction creates nothing, so an op that only opens does not write.
    const bool writes = op.writes && !op.only_opens;
    def.writes |= writes;
    def.mostly_reads &= !writes || op.mostly_reads;
    def.frees &= !writes || op.frees;
    def.copies_inputs |= op.copies_inputs;
    def.waits |= op.waits;
    if (!call.discard_outputs)
      def.outputs.insert(def.outputs.end(), op.outputs.begin(), op.outputs.end());
    return absl::OkStatus();
  }

  OpDef def = OpDef(TransactionDef().name).Frees().MostlyReads();
  std::vector<Handle> handles;

 private:
  absl::Status AddName(const Handle& name) {
    if (!handles.empty() && name.container != handles.front().container) {
      return Invalid("a transaction stays in one container, but this one uses %s and %s",
                     handles.front().ToString(), name.ToString());
    }
    if (seen_.insert(name.name).second) handles.push_back(name);
    if (handles.size() <= kMaxResources) return absl::OkStatus();
    return Invalid("a transaction may use at most %d resources", kMaxResources);
  }

  std::set<std::string> seen_;
};

}  // namespace

const OpDef& TransactionDef() {
  static const auto& def = *new OpDef(OpDef("Transaction").Waits());
  return def;
}

absl::StatusOr<OpCall> MakeTransaction(std::vector<OpCall> calls) {
  Declaration declaration;
  for (size_t i = 0; i < calls.size(); ++i)
    TY_RETURN_IF_ERROR(BlameOpOfTransaction(declaration.Add(calls[i]), calls[i], i));
  OpDef& def = declaration.def;
  def.mostly_reads &= def.writes;
  def.inputs.resize(declaration.handles.size(),
                    {.name = "resource", .type = ValueType::kResource, .is_written = def.writes});
  def.kernel = RunTransaction;
  auto transaction = std::make_shared<Transaction>(Transaction{std::move(def), std::move(calls)});
  OpCall call(transaction->def, "");
  std::ranges::move(declaration.handles, call.inputs.begin());
  call.transaction = std::move(transaction);
  return call;
}

std::vector<size_t> OutputCounts(const Transaction& transaction) {
  std::vector<size_t> counts;
  for (const OpCall& call : transaction.calls)
    counts.push_back(call.discard_outputs ? 0 : call.def->outputs.size());
  return counts;
}

std::optional<size_t> BlamedOp(const absl::Status& status) {
  absl::string_view rest = absl::StripPrefix(status.message(), "Transaction: ");
  size_t index = 0;
  if (!absl::ConsumePrefix(&rest, "op ") ||
      !absl::SimpleAtoi(rest.substr(0, rest.find(' ')), &index))
    return std::nullopt;
  return index;
}

}  // namespace tensoryard
