// Stores and compiles the functions that TensorFlow's programs send.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "kernels/graph/compiler.h"
#include "server/tf_ps/host.h"

namespace tensoryard::tf_ps {

// The function definitions of one context or session, and a cache of compiled functions. A Recipe
// says what to compile: a named function, a single op, or a part of a graph. Thread-safe.
class Library {
 public:
  using Recipe = std::function<absl::StatusOr<FunctionPtr>(Compiler&)>;

  // The cache holds at most `max_compiled` functions, and evicts an arbitrary one when it is full.
  Library(const Host& host, size_t max_compiled) : host_(host), max_compiled_(max_compiled) {}

  // Stores a serialized function under its name. The body is not checked until it is compiled.
  absl::Status Define(const std::string& function);
  void Undefine(const std::string& name);

  // Compiles `recipe` on this thread, without the cache.
  absl::StatusOr<FunctionPtr> Compile(const Recipe& recipe) const;
  // Passes the function cached under `key` to `done`, or else compiles `recipe` on the pool and
  // caches the result. `done` must keep the library alive.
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

// Whether the op named `op` has no outputs. For an op that the daemon lacks, guesses from the name.
bool HasNoOutputs(absl::string_view op);

}  // namespace tensoryard::tf_ps
