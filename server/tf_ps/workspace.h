// The state that eager contexts and sessions have in common.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/tf_ps/host.h"
#include "wire/graph_conversion.h"

namespace tensoryard::tf_ps {

// The state shared by the steps of one context or session: a device name, a scope that owns private
// resources, and how far each seeded random op has drawn. It tracks the running steps so that Close
// can abort them, and expires after `max_idle` without any. Thread-safe.
class Workspace {
 public:
  // The `shared_name` that asks for a new resource, which lasts as long as its handle.
  static constexpr absl::string_view kAnonymous = "cd2c89b7-88b7-44c8-ad83-06c2a9158347";
  // The limit on open contexts, and separately on open sessions.
  static constexpr size_t kMaxCount = 4096;
  static constexpr std::chrono::seconds kLongestIdle = std::chrono::hours(24);

  // Close must be called before destruction.
  Workspace(const Host& host, std::string device, std::chrono::seconds max_idle);

  const Host& host() const { return host_; }
  const std::string& device() const { return device_; }
  uint64_t scope() const { return scope_; }

  // Adjusts an op before it runs. A resource whose name TensorFlow generated becomes private, and a
  // seeded random op continues its sequence. `function` names the function that contains the op.
  void Prepare(OpCall& call, absl::string_view function);
  HandlePtr Hold(Handle handle) const;
  absl::StatusOr<GraphValue> Decode(const graph::Tensor& proto) const;

  // Bracket each step. Enter fails with ABORTED once the workspace is closed.
  absl::Status Enter(const std::shared_ptr<GraphRuntime>& step);
  void Leave(const GraphRuntime& step);

  void NoteUse() { last_use_ = Now(); }
  bool HasExpired() const;
  // Aborts the running steps, and frees the private resources and any sent values not yet received.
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
  absl::flat_hash_map<const GraphRuntime*, std::weak_ptr<GraphRuntime>> steps_ ABSL_GUARDED_BY(mu_);
  // How many numbers each seeded op has drawn, by a hash of its function, name and attributes.
  absl::flat_hash_map<size_t, uint64_t> drawn_ ABSL_GUARDED_BY(mu_);
  Reservation memory_ ABSL_GUARDED_BY(mu_){&host_.manager.budget()};
};
using WorkspacePtr = std::shared_ptr<Workspace>;

}  // namespace tensoryard::tf_ps
