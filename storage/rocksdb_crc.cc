// Replaces RocksDB's CRC-32C with a fast one. Debian builds RocksDB without the processor's CRC
// instructions, so its log's checksums take a quarter of the time of a large write. The library
// calls this function through the dynamic linker, so this definition overrides the library's. With
// a RocksDB that binds the call internally, writes are slower but still correct.
#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>

#include "isa-l/crc.h"

namespace rocksdb::crc32c {

// Given `crc`, the CRC-32C of some bytes, returns the CRC-32C of those bytes followed by `data`.
uint32_t Extend(uint32_t crc, const char* data, size_t size) {
  auto* bytes = reinterpret_cast<unsigned char*>(const_cast<char*>(data));
  for (size_t part = 0; size > 0; bytes += part, size -= part) {
    part = std::min<size_t>(size, INT_MAX);
    crc = ~crc32_iscsi(bytes, static_cast<int>(part), ~crc);
  }
  return crc;
}

}  // namespace rocksdb::crc32c
