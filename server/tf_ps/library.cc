#include "server/tf_ps/library.h"

#include <algorithm>
#include <list>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "server/tf_ps/workspace.h"
#include "tensorflow/eager/service.pb.h"
#include "wire/message_weight.h"

namespace tensoryard::tf_ps {
namespace {

constexpr int64_t kEntryBytes = 256;

absl::string_view HintFor(absl::string_view op) {
  if (op == "VariableV2" || op == "Variable") return "use a resource variable (VarHandleOp)";
  return "move it out of the device scope, or out of the session's graph. If it is outside "
         "already, TensorFlow has placed it beside a variable, and it needs another form";
}

absl::StatusOr<Function::Action> CompileOp(const graph::Node& node, Compiler&) {
  absl::string_view op = node.op();
  // With oneDNN, a worker renames some of the ops in the functions that it sends.
  if (!absl::ConsumePrefix(&op, "_MklNative")) absl::ConsumePrefix(&op, "_Mkl");
  const bool is_anonymous =
      absl::StrContains(op, "HashTable") && absl::ConsumePrefix(&op, "Anonymous");
  const absl::StatusOr<const OpDef*> def = FindOp(op);
  if (!def.ok()) {
    return Error(absl::StatusCode::kUnimplemented, "tensoryard does not run the op %s; %s",
                 Quote(node.op()), HintFor(op));
  }
  TY_ASSIGN_OR_RETURN(OpCall call, Compiler::Bind(**def, node));
  if (is_anonymous)
    TY_RETURN_IF_ERROR(call.SetAttr("shared_name", std::string(Workspace::kAnonymous)));
  return call;
}

}  // namespace

bool HasNoOutputs(absl::string_view op) {
  if (const auto def = FindOp(op); def.ok()) return (*def)->outputs.empty();
  static constexpr std::array kStarts = {
      "Assert",       "Assign",        "Delete",          "Initialize",
      "MakeIterator", "NoOp",          "PrintV2",         "QueueClose",
      "QueueEnqueue", "ResourceApply", "ResourceScatter", "ResourceSparseApply",
      "Save",         "Write"};
  return std::ranges::any_of(kStarts, [&](auto start) { return absl::StartsWith(op, start); });
}

absl::Status Library::Define(const std::string& function) {
  tensorflow::eager::FunctionHead head;
  TY_RETURN_IF_ERROR(ParseWeighed("a function", function, host_.allocator(), head).status());
  const std::string& name = head.signature().name();
  TY_ASSIGN_OR_RETURN(Reservation memory,
                      host_.allocator().Reserve(kEntryBytes + name.size() + function.size()));
  auto definition = std::make_shared<const Definition>(Definition{function, std::move(memory)});
  const MutexLock lock(mu_);
  definitions_[name] = std::move(definition);
  compiled_.erase(name);
  return absl::OkStatus();
}

void Library::Undefine(const std::string& name) {
  const MutexLock lock(mu_);
  definitions_.erase(name);
  compiled_.erase(name);
}

absl::StatusOr<FunctionPtr> Library::Compile(const Recipe& recipe) const {
  std::list<std::pair<graph::Function, Reservation>> parsed;
  const auto find = [&](const std::string& name) -> absl::StatusOr<const graph::Function*> {
    std::shared_ptr<const Definition> definition;
    {
      const MutexLock lock(mu_);
      const auto found = definitions_.find(name);
      if (found == definitions_.end())
        return Error(absl::StatusCode::kNotFound, "function %s is not registered", Quote(name));
      definition = found->second;
    }
    auto& [function, room] = parsed.emplace_back();
    TY_ASSIGN_OR_RETURN(room,
                        ParseWeighed("a function", definition->bytes, host_.allocator(), function));
    return &function;
  };
  Compiler compiler({.is_program = true,
                     .find_function = find,
                     .compile_op = CompileOp,
                     .allocator = host_.allocator()});
  TY_ASSIGN_OR_RETURN(FunctionPtr function, recipe(compiler));
  TY_ASSIGN_OR_RETURN(Reservation memory, host_.allocator().Reserve(compiler.bytes()));
  const auto counted =
      std::make_shared<std::pair<FunctionPtr, Reservation>>(std::move(function), std::move(memory));
  return FunctionPtr(counted, counted->first.get());
}

void Library::CompileOnce(const std::string& key, Recipe recipe,
                          Callback<absl::StatusOr<FunctionPtr>> done) {
  FunctionPtr kept;
  {
    const MutexLock lock(mu_);
    if (const auto found = compiled_.find(key); found != compiled_.end())
      kept = found->second.first;
  }
  if (kept != nullptr) return done(std::move(kept));
  host_.manager.pool().ScheduleLong(
      "TensorFlow functions", [this, key, recipe = std::move(recipe), done = std::move(done)] {
        absl::StatusOr<FunctionPtr> function = Compile(recipe);
        if (auto room = host_.allocator().Reserve(kEntryBytes + key.size());
            room.ok() && function.ok()) {
          const MutexLock lock(mu_);
          if (compiled_.size() >= max_compiled_) compiled_.erase(compiled_.begin());
          compiled_[key] = {*function, *std::move(room)};
        }
        done(std::move(function));
      });
}

void Library::CompileFunction(const std::string& name, Callback<absl::StatusOr<FunctionPtr>> done) {
  CompileOnce(
      name, [name](Compiler& compiler) { return compiler.CompileFunction(name); }, std::move(done));
}

}  // namespace tensoryard::tf_ps
