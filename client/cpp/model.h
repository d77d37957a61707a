// The client of a model's versions.
#pragma once

#include <memory>
#include <optional>

#include "client/cpp/resource.h"

namespace tensoryard::client {

// One version of a model.
struct Weights {
  int64_t version = 0;
  int64_t stamp =
      0;  // A random id. After a rollback a version's number is given again, but not this.
  Components tensors;
};

// The last few versions of a set of named tensors, which hold numbers and may be of any size. A
// reader never gets a mix of two versions. Container::OpenModel gives one.
class Model : public Resource {
 public:
  // Makes `tensors` the next version, and returns its number, from 1.
  absl::StatusOr<int64_t> Publish(const Components& tensors, const CallOptions& options = {}) const;
  // Sends `tensors`, and returns the op that publishes them, for Container::Transact. Run it within
  // 30 seconds.
  absl::StatusOr<Op> Upload(const Components& tensors, const CallOptions& options = {}) const;

  // These two do not wait, and are NOT_FOUND if there is no such version.
  absl::StatusOr<Weights> Latest(const CallOptions& options = {}) const;
  absl::StatusOr<Weights> Get(int64_t version, const CallOptions& options = {}) const;
  // Waits for a version other than `seen`, which is an earlier result or `{}`, and returns the
  // latest. Its number is higher, except after a rollback. There is no deadline unless `options`
  // has one.
  absl::StatusOr<Weights> Wait(const Weights& seen, const CallOptions& options = {}) const;

 private:
  friend class Container;

  Model(std::shared_ptr<Connection> connection, Handle handle)
      : Resource(std::move(connection), std::move(handle)) {}

  absl::StatusOr<Weights> Read(std::optional<int64_t> version, const CallOptions& options) const;
  absl::StatusOr<Weights> TryToRead(std::optional<int64_t> version,
                                    const CallOptions& options) const;
};

}  // namespace tensoryard::client
