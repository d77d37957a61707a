// The registry of eager contexts.
#pragma once

#include "server/tf_ps/context.h"

namespace tensoryard::tf_ps {

// The open contexts, by the ids that their clients chose. Thread-safe.
class Contexts {
 public:
  explicit Contexts(const Host& host) : host_(host) {}
  ~Contexts() {
    CloseIf([](const Context&) { return true; });
  }

  const Host& host() const { return host_; }

  // Closes and replaces any context with the requested id.
  absl::StatusOr<ContextPtr> Create(const eager::ContextRequest& request, const Caller& caller);
  absl::StatusOr<ContextPtr> Update(const eager::ContextUpdate& request, const Caller& caller);
  // Returns the context and resets its idle time. An unknown id gives ABORTED, which tells the
  // client to reconnect.
  absl::StatusOr<ContextPtr> Find(uint64_t id) const;
  void Close(const eager::ContextId& request);
  void CloseExpired();

 private:
  void CloseIf(const std::function<bool(const Context&)>& matches);

  const Host& host_;
  mutable Mutex mu_;
  absl::flat_hash_map<uint64_t, ContextPtr> contexts_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::tf_ps
