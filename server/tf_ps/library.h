#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "kernels/graph/compiler.h"
#include "server/tf_ps/host.h"

namespace tensoryard::tf_ps {

// The functions of a context or session, and what has been compiled of them. Thread-safe.
class Library {
 public:
  using Recipe = std::function<absl::StatusOr<FunctionPtr>(Compiler&)>;

  // It keeps `max_compiled` at most.
  Library(const Host& host, size_t max_compiled) : host_(host), max_compiled_(max_compiled) {}

  // Takes a serialized function, of which it checks only the name.
  absl::Status Define(const std::string& function);
  void Undefine(const std::string& name);

  // Follows `recipe` on this thread.
  absl::StatusOr<FunctionPtr> Compile(const Recipe& recipe) const;
  // Gives what it has kept under `key`, or else follows `recipe` on the pool. `done` must keep the
  // library alive.
  void CompileOnce(const std::string& key, Recipe recipe,
                   Callback<absl::StatusOr<FunctionPtr>> done);
  void CompileFunction(const std::string& name, Callback<absl::StatusOr<FunctionPtr>> done);

 private:
  struct Definition {
    std::string bytes;
    Reservation memory;
  };

  const Host& host_;
  const size_t max_compiled_;
  mutable Mutex mu_;
  absl::flat_hash_map<std::string, std::shared_ptr<const Definition>> definitions_
      ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<std::string, std::pair<FunctionPtr, Reservation>> compiled_
      ABSL_GUARDED_BY(mu_);
};

// For the op of that name, whether or not the daemon has it.
bool HasNoOutputs(absl::string_view op);

}  // namespace tensoryard::tf_ps
