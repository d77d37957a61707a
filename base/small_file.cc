#include "base/small_file.h"

#include <cerrno>
#include <cstdio>
#include <memory>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace tensoryard {

absl::StatusOr<std::string> ReadSmallFile(const std::string& path) {
  constexpr size_t kMaxBytes = 1 << 20;
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  std::string text;
  for (char block[4096]; file != nullptr && text.size() <= kMaxBytes;) {
    text.append(block, std::fread(block, 1, sizeof(block), file.get()));
    if (std::ferror(file.get()) != 0) break;
    if (std::feof(file.get()) != 0 && text.size() <= kMaxBytes) return text;
  }
  if (text.size() > kMaxBytes)
    return absl::InvalidArgumentError(
        absl::StrCat(Printable(path), " is over ", FormatBytes(kMaxBytes)));
  return absl::ErrnoToStatus(errno, "cannot read " + Printable(path));
}

}  // namespace tensoryard
