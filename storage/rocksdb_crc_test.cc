#include <dlfcn.h>

#include <cstdint>
#include <random>
#include <string>

#include "gtest/gtest.h"
#include "rocksdb/version.h"

namespace tensoryard::storage {
namespace {

auto FindExtend(void* scope) {
  return reinterpret_cast<uint32_t (*)(uint32_t, const char*, size_t)>(
      dlsym(scope, "_ZN7rocksdb6crc32c6ExtendEjPKcm"));
}

TEST(RocksDbCrc, TakesThePlaceOfTheLibrarysAndAgreesWithIt) {
  SCOPED_TRACE(rocksdb::GetRocksVersionAsString());
  const auto in_use = FindExtend(RTLD_DEFAULT);
  const auto original = FindExtend(RTLD_NEXT);
  ASSERT_NE(original, nullptr);
  ASSERT_NE(in_use, original);

  std::mt19937 random(1);
  std::string bytes(40'000, 0);
  for (char& byte : bytes) byte = static_cast<char>(random());
  for (size_t i = 0; i < 2000; ++i) {
    const uint32_t before = i % 2 == 0 ? 0 : random();
    const char* data = bytes.data() + random() % 64;
    const size_t size = i < 1000 ? i : random() % 33'000;
    ASSERT_EQ(in_use(before, data, size), original(before, data, size)) << size;
  }
}

}  // namespace
}  // namespace tensoryard::storage
