#include "wire/shared_memory/area.h"

#include <sys/mman.h>
#include <unistd.h>

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace tensoryard {

std::unique_ptr<AreaMapping> AreaMapping::Of(int file) {
  void* start =
      mmap(nullptr, kAreaHeaderBytes + kAreaDataBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (start == MAP_FAILED) return nullptr;
  return std::unique_ptr<AreaMapping>(new AreaMapping(static_cast<uint8_t*>(start)));
}

AreaMapping::~AreaMapping() { munmap(start_, kAreaHeaderBytes + kAreaDataBytes); }

void AreaMapping::FreeFrom(size_t offset) const {
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t first = (kAreaHeaderBytes + offset + page - 1) / page * page;
  madvise(start_ + first, kAreaHeaderBytes + kAreaDataBytes - first, MADV_REMOVE);
}

std::optional<AreaOffer> AreaOffer::Parse(absl::string_view text) {
  const std::vector<std::string> words = absl::StrSplit(text, ' ');
  int port = 0;
  if (words.size() != 4 || !absl::SimpleAtoi(words[0], &port) || words[3].size() != kSecretBytes)
    return std::nullopt;
  return AreaOffer{port, words[1], words[2], words[3]};
}

std::string AreaOffer::ToString() const {
  return absl::StrCat(port, " ", name, " ", ticket, " ", proof);
}

}  // namespace tensoryard
