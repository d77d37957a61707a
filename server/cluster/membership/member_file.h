#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace tensoryard::cluster {

// The file MEMBER, which gives a data folder its identity in a cluster. A daemon whose folder was
// lost or emptied gets a new id, so the cluster never assumes that it still has its old data.
struct MemberFile {
  // NOT_FOUND if the folder has no such file.
  static absl::StatusOr<MemberFile> Read(const std::string& data_dir);
  absl::Status Write(const std::string& data_dir) const;

  uint64_t id = 0;
  uint64_t cluster = 0;  // The cluster's state::Identity::id, or 0 before the first join.
  std::string shard;
};

}  // namespace tensoryard::cluster
