// How an op is declared and registered.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/status.h"
#include "tensor/value.h"
#include "wire/hash_slots.h"

namespace tensoryard {

class OpContext;
struct OpCall;

// Runs one op. A kernel either returns an error, or returns OK and makes sure that
// OpContext::Finish is called exactly once, now or later and on any thread.
using Kernel = absl::Status (*)(OpContext&);

struct AttrDef {
  std::string name;
  AttrType type;
  std::optional<AttrValue> default_value;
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
  kPage,      // Runs the op on the shard to which its `cursor` points.
  kFeed,      // Merges every shard's changes, whatever the container holds.
  // The remaining roles create, replace or delete the table on all shards together.
  kOpen,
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
  OpDef& Doc(std::string text);

  OpDef& Attr(std::string attr, AttrType type);
  OpDef& AttrOr(std::string attr, AttrValue default_value);
  // The attributes `container` and `shared_name`, for OpContext::NamedHandle.
  OpDef& NameAttrs();

  // Tensor inputs. Inputs in the same `dtype_group` must have the same dtype, from which clients
  // infer the dtype of plain numbers.
  OpDef& Input(std::string input, std::string dtype_group = "");
  OpDef& OptionalInput(std::string input, std::string dtype_group = "");
  OpDef& ListInput(std::string input);
  // Tells clients the dtype of the last declared input. The kernel must still check it.
  OpDef& As(DType dtype);
  // Makes the last input optional.
  OpDef& Optional();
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

  // Creates: the op writes even without a Writes input, for example to create a shared resource.
  // UsesScope: the op can create a resource that is private to the request's scope.
  OpDef& Creates();
  OpDef& UsesScope();
  // The op writes only if it has to create its resource. Opening an existing one needs only the
  // right to read.
  OpDef& Opens();
  // Sets how to find the resource that the attributes name, for an op that does not simply use
  // `container` and `shared_name`.
  OpDef& NameFromAttrs(Handle (*name)(const OpCall&));
  // The op writes only to remove or consume data, so it may use the spare room as reads do.
  OpDef& Frees();
  // The op's writes are idempotent. It needs the right to write, but otherwise runs as a read: no
  // receipt is journaled for it, and a retry runs it again.
  OpDef& MostlyReads();
  // The op copies the inputs that it stores, and reserves memory for the copies. So the inputs
  // themselves may use half of the spare room.
  OpDef& CopiesInputs();
  // If `shared_name` is empty, the op's resource takes the node's name.
  OpDef& NamedAfterNode();
  OpDef& Sharded(OnShards role);
  // Says how the last input is divided among a sharded table's shards. Split::kKeys also implies
  // Sharded(OnShards::kKeys). The daemon and both clients split ops by these declarations alone.
  OpDef& SplitAs(Split rule);
  // Names the string attribute that, when it is not empty, makes the op pool rows. Each shard then
  // gets all inputs whole, and the outputs are summed.
  OpDef& PooledBy(std::string attr);
  // The op can park until another op lets it proceed.
  OpDef& Waits();
  // The op's outputs depend only on its arguments, so pipelines may use it. It must have no
  // optional input, and at most one list input.
  OpDef& Stateless();
  // Sets a check for attributes with which the op can never run, so that a graph is refused before
  // it starts.
  OpDef& CheckAttrs(absl::Status (*check)(const OpCall&));

  bool runs_as_read() const { return !writes || mostly_reads; }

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
  absl::Status (*check_attrs)(const OpCall&) = nullptr;
  Kernel kernel = nullptr;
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
