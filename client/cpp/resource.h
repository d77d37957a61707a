// The base class of the client's tables, variables and other resources.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "client/cpp/op.h"

namespace tensoryard::client {

class Connection;

// Tensors by name.
using Components = std::map<std::string, Tensor, std::less<>>;

// A resource on the daemon. Cheap to copy, and thread-safe.
//
// It stays tied to the resource that was opened: once that is deleted, calls give NOT_FOUND, even
// if another takes its name. Tensors must have exactly the resource's dtypes.
class Resource {
 public:
  const Handle& handle() const { return handle_; }

  absl::StatusOr<ResourceInfo> Describe(const CallOptions& options = {}) const;
  absl::Status Delete(const CallOptions& options = {}) const;

 protected:
  Resource(std::shared_ptr<Connection> connection, Handle handle)
      : connection_(std::move(connection)), handle_(std::move(handle)) {}

  std::shared_ptr<Connection> connection_;

 private:
  Handle handle_;
};

}  // namespace tensoryard::client
