#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace tensoryard::cluster {

// The file MEMBER, by which the cluster knows a data folder. One that has been lost or replaced
// comes back as a stranger, and so is never taken for a copy of what it had.
struct MemberFile {
  // NOT_FOUND if there is none.
  static absl::StatusOr<MemberFile> Read(const std::string& data_dir);
  absl::Status Write(const std::string& data_dir) const;

  uint64_t id = 0;
  uint64_t cluster = 0;  // As in state::Identity.
  std::string shard;
};

}  // namespace tensoryard::cluster
