// How an op is declared and registered.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/status.h"
#include "tensor/value.h"

namespace tensoryard {

class OpContext;
struct OpCall;

// Runs one op. It either returns an error, or returns OK and sees to it that the context is
// finished exactly once, now or later and on any thread.
using Kernel = absl::Status (*)(OpContext&);

struct AttrDef {
  std::string name;
  AttrType type;
  std::optional<AttrValue> default_value;
};

struct ArgDef {
  std::string name;
  ValueType type = ValueType::kTensor;
  std::string kind;  // Of a resource; empty for any.
  bool optional = false;
  std::string dtype_group;
  std::optional<DType> dtype;  // What clients should make of plain numbers.
  bool is_pinned = false;
  bool is_written = false;
};

// What a cluster does with an op whose table is sharded.
enum class OnShards {
  kWhole,     // Runs it on the piece in the slot of the table's name.
  kKeys,      // Divides its `keys`, and the inputs that have an entry for each.
  kEveryRow,  // Runs it on every shard, and joins the outputs.
  kCount,     // Likewise, and adds up the one output.
  kPage,      // Runs it where its `cursor` points.
  kFeed,      // Merges every shard's changes, whatever the container holds.
  // These change all shards at once.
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

  // Tensor inputs. Those in one `dtype_group` need one dtype, which lets clients type plain
  // numbers.
  OpDef& Input(std::string input, std::string dtype_group = "");
  OpDef& OptionalInput(std::string input, std::string dtype_group = "");
  OpDef& ListInput(std::string input);
  // Gives the last input a `dtype`. Checking it is still the kernel's job.
  OpDef& As(DType dtype);
  // Makes the last input optional.
  OpDef& Optional();
  // Resource inputs.
  OpDef& Reads(std::string input, absl::string_view kind);
  OpDef& Writes(std::string input, absl::string_view kind);

  OpDef& Output(std::string output);
  OpDef& ListOutput(std::string output);
  // A handle that spells only a name, as TensorFlow's do, and one that keeps its incarnation.
  OpDef& ResourceOutput(std::string output, absl::string_view kind);
  OpDef& PinnedOutput(std::string output, absl::string_view kind);

  // It can create a shared resource, or one that is private to the request's scope.
  OpDef& Creates();
  OpDef& UsesScope();
  // It changes nothing unless it has to create its resource, so until then a reader may run it.
  OpDef& Opens();
  // For an op whose container is not simply its attribute `container`.
  OpDef& NameFromAttrs(Handle (*name)(const OpCall&));
  // It writes, but only to remove or to consume, and so goes on at the memory limit as reads do.
  OpDef& Frees();
  // It writes only what a second run would find done. So it needs the right to write, but runs on
  // the terms of a read: it earns no receipt, and a retry runs it again.
  OpDef& MostlyReads();
  // It copies what it keeps of its inputs and reserves that itself, so they may lie above the
  // limit.
  OpDef& CopiesInputs();
  // Without a `shared_name`, its resource has the node's name.
  OpDef& NamedAfterNode();
  OpDef& Sharded(OnShards role);
  // It can wait for other ops.
  OpDef& Waits();
  // Its outputs follow from its arguments alone. It has no optional input, and one list at most.
  OpDef& Stateless();
  // For attributes with which it can never run, so that a graph is refused before it starts.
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

// By name or alias. UNIMPLEMENTED if there is no such op.
absl::StatusOr<const OpDef*> FindOp(absl::string_view name);

// Sorted by name.
std::vector<const OpDef*> AllOps();

}  // namespace tensoryard
