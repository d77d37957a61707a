#include "server/access/watched_files.h"

#include "base/log.h"
#include "base/small_file.h"

namespace tensoryard {

absl::StatusOr<WatchedFiles::Contents> WatchedFiles::Read() const {
  Contents contents;
  for (const std::string& path : paths_) {
    TY_ASSIGN_OR_RETURN(contents.emplace_back(), ReadSmallFile(path));
  }
  return contents;
}

absl::Status WatchedFiles::Load() {
  judged_ = seen_ = Read();
  return Annotate(seen_.ok() ? Adopt(*seen_) : seen_.status(), what_);
}

bool WatchedFiles::Poll() {
  const absl::StatusOr<Contents> before = std::exchange(seen_, Read());
  if (seen_ != before || seen_ == judged_) return false;
  judged_ = seen_;
  const absl::Status status = seen_.ok() ? Adopt(*seen_) : seen_.status();
  is_stale_ = !status.ok();
  if (status.ok()) {
    LogInfo("reloaded %s", what_);
  } else {
    LogError("%s: %s; the last good version stays in force", what_, status.message());
  }
  return status.ok();
}

}  // namespace tensoryard
