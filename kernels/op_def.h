// How an op is declared and registered.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/status.h"
#include "tensor/value.h"
#include "wire/hash_slots.h"

namespace tensoryard {

class OpContext;
class Resource;
struct OpCall;

// Runs one op. A kernel either returns an error, or returns OK and makes sure that
// OpContext::Finish is called exactly once, now or later and on any thread.
using Kernel = absl::Status (*)(OpContext&);

struct AttrDef {
  std::string name;
  AttrType type;
  std::optional<AttrValue> default_value;
  bool optional = false;  // It has no default, and a call may leave it out.
};

// The declaration of one input or output.
struct ArgDef {
  std::string name;
  ValueType type = ValueType::kTensor;
  std::string kind;  // The kind of resource that a handle names; empty for any kind.
  bool optional = false;
  std::string dtype_group;
  std::optional<DType> dtype;  // The dtype to which clients should convert plain numbers.
  bool is_pinned = false;      // For a resource output: the handle keeps its incarnation.
  bool is_written = false;     // For a resource input: the op changes the resource.
  Split split = Split::kWhole;
};

// What a cluster does with an op whose table is sharded.
enum class OnShards {
  kWhole,     // Runs the op on the shard that owns the hash slot of the table's name.
  kKeys,      // Divides its inputs as their ArgDef::split says. OpDef::SplitAs sets this.
  kEveryRow,  // Runs the op on every shard, and concatenates the outputs.
  kCount,     // Runs the op on every shard, and sums its single output.
  kTopK,      // Runs the op on every shard, and keeps the best of their keys and scores.
  kPage,      // Runs the op on the shard to which its `cursor` points.
  kFeed,      // Merges every shard's changes, whatever the container holds.
  // The remaining roles create, change or delete the table on all shards together.
  kOpen,
  kAlter,
  kRename,
  kStartDraft,
  kCommitDraft,
  kImport,
  kDelete,
};

// The one declaration of an op. It drives argument checks, ListOps, the clients' raw ops and the
// op reference. Inputs and outputs keep the order in which they are declared.
struct OpDef {
  explicit OpDef(std::string name) : name(std::move(name)) {}

  OpDef& Alias(std::string alias);
  OpDef& Doc(std::string text) { return Set(doc, std::move(text)); }

  OpDef& Attr(std::string attr, AttrType type);
  OpDef& AttrOr(std::string attr, AttrValue default_value);
  // For a kernel that must know whether the caller has given the attribute. See OpCall::FindAttr.
  OpDef& OptionalAttr(std::string attr, AttrType type);
  // The attributes `container` and `shared_name`, for OpContext::NamedHandle.
  OpDef& NameAttrs();

  // Tells clients the dtype to which they should convert an input's plain numbers: a fixed one, or
  // that of the other inputs in a named group. The kernel must still check the dtype.
  using DTypeHint = std::variant<absl::string_view, DType>;
  // Tensor inputs.
  OpDef& Input(std::string input, DTypeHint dtype = {});
  OpDef& OptionalInput(std::string input, DTypeHint dtype = {}) {
    return Input(std::move(input), dtype).Optional();
  }
  OpDef& ListInput(std::string input, DTypeHint dtype = {});
  // Makes the last input optional.
  OpDef& Optional() { return Set(inputs.back().optional, true); }
  // Resource inputs.
  OpDef& Reads(std::string input, absl::string_view kind);
  OpDef& Writes(std::string input, absl::string_view kind);

  OpDef& Output(std::string output);
  OpDef& ListOutput(std::string output);
  // Handle outputs. A ResourceOutput refers to whichever resource has the name, as TensorFlow's
  // handles do. A PinnedOutput keeps its incarnation, so it never refers to a later resource of the
  // same name.
  OpDef& ResourceOutput(std::string output, absl::string_view kind);
  OpDef& PinnedOutput(std::string output, absl::string_view kind);

  // MayWrite: the op writes even without a Writes input, for example to create a shared resource.
  // UsesScope: the op can create a resource that is private to the request's scope.
  OpDef& MayWrite() { return Set(writes, true); }
  OpDef& UsesScope() { return Set(uses_scope, true); }
  // The op writes only if it has to create its resource. Opening an existing one needs only the
  // right to read.
  OpDef& Opens() { return MayWrite().Set(only_opens, true); }
  // Sets how to find the resource that the attributes name, for an op that does not simply use
  // `container` and `shared_name`.
  OpDef& NameFromAttrs(Handle (*name)(const OpCall&)) { return Set(name_from_attrs, name); }
  // The op writes only to remove or consume data, so it may use the spare room as reads do.
  OpDef& Frees() { return Set(frees, true); }
  // The op's writes are idempotent. It needs the right to write, but otherwise runs as a read: no
  // receipt is journaled for it, and a retry runs it again.
  OpDef& MostlyReads() { return Set(mostly_reads, true); }
  // The op copies the inputs that it stores, and reserves memory for the copies. So the inputs
  // themselves may use half of the spare room.
  OpDef& CopiesInputs() { return Set(copies_inputs, true); }
  // If `shared_name` is empty, the op's resource takes the node's name.
  OpDef& NamedAfterNode() { return Set(is_named_after_node, true); }
  OpDef& Sharded(OnShards role) { return Set(on_shards, role); }
  // Says how the last input is divided among a sharded table's shards. Split::kKeys also implies
  // Sharded(OnShards::kKeys). The daemon and both clients split ops by these declarations alone.
  OpDef& SplitAs(Split rule);
  // Names the string attribute that, when it is not empty, makes the op pool rows. Each shard then
  // gets all inputs whole, and the outputs are summed.
  OpDef& PooledBy(std::string attr) { return Set(pooled_by, std::move(attr)); }
  // The op can park until another op lets it proceed.
  OpDef& Waits() { return Set(waits, true); }
  // The op's outputs depend only on its arguments, so pipelines may use it. It must have no
  // optional input, and at most one list input.
  OpDef& Stateless() { return Set(is_stateless, true); }
  // A transaction cannot hold the op, because it deletes or replaces resources, finishes on another
  // thread without a Write, or changes state that cannot be undone. UsesScope without Opens implies
  // this.
  OpDef& RunsAlone() { return Set(runs_alone, true); }
  // In a transaction the op reads through OpContext::transaction, and so needs no preview.
  OpDef& ReadsPlan() { return Set(reads_plan, true); }
  // The op can run before its turn, beside other ops (see ahead.h). Its first input must be the
  // only resource that it uses. `cost` returns roughly the bytes that it will touch.
  using Cost = int64_t (*)(const OpCall&, const Resource&);
  OpDef& RunsAhead(Cost cost) { return Set(cost_ahead, cost); }
  // Sets a check for attributes with which the op can never run, so that a graph is refused before
  // it starts.
  OpDef& CheckAttrs(absl::Status (*check)(const OpCall&)) { return Set(check_attrs, check); }

  bool runs_as_read() const { return !writes || mostly_reads; }
  bool adds() const { return !runs_as_read() && !frees; }

  std::string name;
  std::vector<std::string> aliases;
  std::string doc;
  std::vector<AttrDef> attrs;
  std::vector<ArgDef> inputs;
  std::vector<ArgDef> outputs;
  bool writes = false;
  bool only_opens = false;
  bool frees = false;
  bool mostly_reads = false;
  bool copies_inputs = false;
  Handle (*name_from_attrs)(const OpCall&) = nullptr;
  bool is_named_after_node = false;
  OnShards on_shards = OnShards::kWhole;
  std::string pooled_by;
  bool uses_scope = false;
  bool waits = false;
  bool is_stateless = false;
  bool runs_alone = false;
  bool reads_plan = false;
  Cost cost_ahead = nullptr;
  absl::Status (*check_attrs)(const OpCall&) = nullptr;
  Kernel kernel = nullptr;

 private:
  template <typename Field, typename Given>
  OpDef& Set(Field& field, Given given) {
    field = std::move(given);
    return *this;
  }
};

// For TY_REGISTER_OP, which runs before main. Aborts if a name is taken.
bool RegisterOp(OpDef def, Kernel kernel);

#define TY_REGISTER_OP(def, ...)                                       \
  [[maybe_unused]] const bool TY_CONCAT(ty_registered_, __COUNTER__) = \
      ::tensoryard::RegisterOp(def, __VA_ARGS__)

// Finds an op by its name or an alias. UNIMPLEMENTED if there is no such op.
absl::StatusOr<const OpDef*> FindOp(absl::string_view name);

// Sorted by name.
std::vector<const OpDef*> AllOps();

}  // namespace tensoryard
