#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "resources/effect.h"
#include "tensor/status.h"
#include "tensor/value.h"

namespace tensoryard {

// One generation of a named piece of state: an import puts a new object under the old name.
// Thread-safe. Whoever holds the pointer can go on using it after it is deleted or replaced.
//
// A subclass declares `static constexpr absl::string_view kKind`. It reads under `mu_`, and offers
// each way of changing it as a method that returns a Write.
class Resource : public EffectTarget, public std::enable_shared_from_this<Resource> {
 public:
  // The name that it has or, for a draft, will have. Never pins an incarnation.
  const Handle& handle() const { return handle_; }

  // All but the handle, which the manager fills in.
  virtual ResourceInfo Describe() const = 0;

  // Whether `draft`, which is of the same kind, may take this resource's place.
  virtual absl::Status CheckReplacement(const Resource& draft) const = 0;

  // An error that names this resource.
  template <typename... Args>
  absl::Status Fail(absl::StatusCode code, const absl::FormatSpec<Args...>& format,
                    const Args&... args) const {
    return Named(Error(code, format, args...));
  }
  template <typename... Args>
  absl::Status Reject(const absl::FormatSpec<Args...>& format, const Args&... args) const {
    return Named(Invalid(format, args...));
  }
  // Puts this resource's name before an error, in a Status or a StatusOr.
  template <typename Result>
  Result Named(Result result) const {
    if (result.ok()) return result;
    return Annotate(std::move(result), handle_.ToString());
  }

 protected:
  explicit Resource(Handle handle) : handle_(std::move(handle)) { handle_.incarnation = 0; }

  // A write to this resource alone, which it keeps alive.
  Write MakeWrite(int64_t cost_bytes, std::function<absl::Status(WritePlan&)> plan) {
    return {.targets = {shared_from_this()}, .cost_bytes = cost_bytes, .plan = std::move(plan)};
  }

 private:
  Handle handle_;
};

}  // namespace tensoryard
