#include "storage/journal_mark.h"

#include <cinttypes>
#include <cstdio>
#include <filesystem>

#include "base/log.h"
#include "base/small_file.h"
#include "base/text.h"
#include "tensor/status.h"
#include "xxhash.h"

namespace tensoryard::storage {
namespace {

// Changes when the machine restarts, which is the only way to lose what has reached the kernel.
uint64_t BootId() {
  static const std::string text = ReadSmallFile("/proc/sys/kernel/random/boot_id").value_or("");
  return XXH3_64bits(text.data(), text.size());
}

std::string EncodeWithBoot(const JournalMark& mark, uint64_t boot) {
  const std::string line = absl::StrFormat("%016x %016x %016x %016x %016x ", mark.written,
                                           mark.synced, mark.end.segment, mark.end.bytes, boot);
  return absl::StrFormat("%s%016x\n", line, XXH3_64bits(line.data(), line.size()));
}

}  // namespace

std::string JournalMark::Encode() const { return EncodeWithBoot(*this, BootId()); }

absl::StatusOr<uint64_t> CheckJournalEnd(const DataFolder& folder, const Database& database,
                                         const JournalFiles& files, uint64_t last) {
  const absl::StatusOr<std::string> text = ReadSmallFile(folder.mark_path());
  if (absl::IsNotFound(text.status())) {
    if (last > 0) {
      LogWarning("%s is missing, so the journal is taken to end where it can last be read",
                 Printable(folder.mark_path()));
    }
    return 0;
  }
  TY_RETURN_IF_ERROR(text.status());
  JournalMark mark;
  uint64_t end_bytes = 0;
  uint64_t boot = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): it is encoded again below.
  std::sscanf(text->c_str(), "%" SCNx64 "%" SCNx64 "%" SCNx64 "%" SCNx64 "%" SCNx64, &mark.written,
              &mark.synced, &mark.end.segment, &end_bytes, &boot);
  mark.end.bytes = static_cast<int64_t>(end_bytes);
  if (EncodeWithBoot(mark, boot) != *text) {
    return folder.Damaged(Printable(folder.mark_path()) +
                          " fails its checksum (it holds no data, and without it the daemon takes "
                          "the journal to end where it can last be read)");
  }
  if (last >= mark.written) return mark.synced;

  // The mark of a folder in format 1 or 2 names one of RocksDB's logs.
  std::error_code error;
  const std::string old_log = database.LogPath(mark.end.segment);
  const bool is_old = !std::filesystem::exists(folder.journal_path(), error) &&
                      std::filesystem::exists(old_log, error);
  const std::string path = is_old ? old_log : files.PathOf(mark.end.segment);
  const std::string lost = absl::StrFormat("journal records %d to %d", last + 1, mark.written);
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(path, error));
  const bool is_cut = !error && bytes < mark.end.bytes;
  if (last >= mark.synced && (is_cut || boot != BootId())) {
    LogWarning("a torn tail is left out: %s were not yet synced", lost);
    return mark.synced;
  }
  std::string file = files.FileOf(last + 1);
  if (is_cut && bytes == 0) file = Printable(path) + ", which is empty";
  if (error && mark.end.segment != 0) file = Printable(path) + ", which is missing";
  return folder.Damaged(
      absl::StrFormat("%s cannot be read from %s (to start without them, remove %s)", lost, file,
                      Printable(folder.mark_path())));
}

}  // namespace tensoryard::storage
