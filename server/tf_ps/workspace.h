#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/tf_ps/host.h"
#include "wire/graph_conversion.h"

namespace tensoryard::tf_ps {

// What the steps of one context or session share: a device, private resources, and the state of
// seeded random ops. Thread-safe.
class Workspace {
 public:
  // The `shared_name` that asks for a new resource, which lasts as long as its handle.
  static constexpr absl::string_view kAnonymous = "cd2c89b7-88b7-44c8-ad83-06c2a9158347";
  // Of contexts, and of sessions.
  static constexpr size_t kMaxCount = 4096;
  static constexpr std::chrono::seconds kLongestIdle = std::chrono::hours(24);

  // It must be closed before it is destroyed.
  Workspace(const Host& host, std::string device, std::chrono::seconds max_idle);

  const Host& host() const { return host_; }
  const std::string& device() const { return device_; }
  uint64_t scope() const { return scope_; }

  // Makes TensorFlow's generated names private, and has a seeded op go on where it was. `function`
  // is what the op is part of.
  void Prepare(OpCall& call, absl::string_view function);
  HandlePtr Hold(Handle handle) const;
  absl::StatusOr<GraphValue> Decode(const graph::Tensor& proto) const;

  // Around each step. Entering fails once it is closed.
  absl::Status Enter(const std::shared_ptr<GraphEffects>& step);
  void Leave(const GraphEffects& step);

  void NoteUse() { last_use_ = Now(); }
  bool HasExpired() const;
  // Aborts its steps, and frees its resources and what it has sent.
  void Close();

 private:
  void ContinueSequence(OpCall& call, absl::string_view function);

  const Host& host_;
  const std::string device_;
  const std::chrono::seconds max_idle_;
  const uint64_t scope_ = host_.manager.OpenScope();
  std::atomic<Instant> last_use_ = Now();

  mutable Mutex mu_;
  bool is_closed_ ABSL_GUARDED_BY(mu_) = false;
  absl::flat_hash_map<const GraphEffects*, std::weak_ptr<GraphEffects>> steps_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<size_t, uint64_t> drawn_ ABSL_GUARDED_BY(mu_);  // By a hash of the op.
  Reservation memory_ ABSL_GUARDED_BY(mu_){&host_.manager.budget()};
};
using WorkspacePtr = std::shared_ptr<Workspace>;

}  // namespace tensoryard::tf_ps
