// Times RocksDB's own MultiGet, with no daemon and no cache, on a copy of a tiered table's folder.
//
// For each line of input, which is a number of keys, it reads so many random rows and prints the
// microseconds that this took.
#include <chrono>
#include <iostream>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "rocksdb/db.h"
#include "storage/rocksdb_options.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  rocksdb::Options options = tensoryard::storage::MakeColdRowsOptions(
      /*entry_bytes=*/256, /*write_bytes=*/0, [](const absl::Status&) {});
  options.env = rocksdb::Env::Default();
  rocksdb::DB* opened = nullptr;
  if (const auto status = rocksdb::DB::OpenForReadOnly(options, argv[1], &opened); !status.ok()) {
    std::cerr << status.ToString() << "\n";
    return 1;
  }
  const std::unique_ptr<rocksdb::DB> db(opened);
  std::vector<std::string> all;
  {
    const std::unique_ptr<rocksdb::Iterator> entry(db->NewIterator({}));
    for (entry->SeekToFirst(); entry->Valid(); entry->Next())
      all.push_back(entry->key().ToString());
  }
  std::cout << all.size() << '\n' << std::flush;
  std::mt19937_64 random(std::random_device{}());
  for (size_t count = 0; std::cin >> count;) {
    std::vector<rocksdb::Slice> keys(count);
    for (rocksdb::Slice& key : keys) key = all[random() % all.size()];
    std::vector<rocksdb::PinnableSlice> values(count);
    std::vector<rocksdb::Status> statuses(count);
    const auto start = std::chrono::steady_clock::now();
    db->MultiGet({}, db->DefaultColumnFamily(), count, keys.data(), values.data(), statuses.data());
    const std::chrono::duration<double, std::micro> taken =
        std::chrono::steady_clock::now() - start;
    for (const rocksdb::Status& status : statuses) {
      if (!status.ok()) return 1;
    }
    std::cout << taken.count() << '\n' << std::flush;
  }
  return 0;
}
