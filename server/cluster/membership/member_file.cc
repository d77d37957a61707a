#include "server/cluster/membership/member_file.h"

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/small_file.h"
#include "base/text.h"
#include "storage/file.h"
#include "tensor/status.h"

namespace tensoryard::cluster {

absl::StatusOr<MemberFile> MemberFile::Read(const std::string& data_dir) {
  const std::string path = data_dir + "/MEMBER";
  TY_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path));
  const std::vector<std::string> words =
      absl::StrSplit(text, absl::ByAnyChar(" \r\n"), absl::SkipEmpty());
  MemberFile file;
  if (words.size() != 6 || !absl::SimpleHexAtoi(words[1], &file.id) ||
      !absl::SimpleHexAtoi(words[3], &file.cluster)) {
    return Error(absl::StatusCode::kDataLoss, "%s must hold \"member HEX cluster HEX shard NAME\"",
                 Printable(path));
  }
  file.shard = words[5];
  return file;
}

absl::Status MemberFile::Write(const std::string& data_dir) const {
  return storage::ReplaceFile(
      data_dir + "/MEMBER",
      absl::StrFormat("member %016x cluster %016x shard %s\n", id, cluster, shard));
}

}  // namespace tensoryard::cluster
