#include "client/cpp/resource.h"

#include "client/cpp/internal/connection.h"

namespace tensoryard::client {

absl::StatusOr<ResourceInfo> Resource::Describe(const CallOptions& options) const {
  return connection_->Describe(handle_, options);
}

absl::Status Resource::Delete(const CallOptions& options) const {
  return connection_->Delete(handle_, options);
}

}  // namespace tensoryard::client
