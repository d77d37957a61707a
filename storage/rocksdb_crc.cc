// Debian builds RocksDB without the processor's CRC instructions, and its log's checksums then take
// a quarter of a large write. The library calls this function through the dynamic linker, so the
// program's definition takes the place of its own. A RocksDB that does not is only slower.
#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>

#include "isa-l/crc.h"

namespace rocksdb::crc32c {

// The CRC-32C of some bytes whose own is `crc`, followed by `data`.
uint32_t Extend(uint32_t crc, const char* data, size_t size) {
  auto* bytes = reinterpret_cast<unsigned char*>(const_cast<char*>(data));
  for (size_t part = 0; size > 0; bytes += part, size -= part) {
    part = std::min<size_t>(size, INT_MAX);
    crc = ~crc32_iscsi(bytes, static_cast<int>(part), ~crc);
  }
  return crc;
}

}  // namespace rocksdb::crc32c
