// How RocksDB is configured, and how its errors are read.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "rocksdb/options.h"

namespace tensoryard::storage {

// Returns the options for both column families. `on_error` is called with each failure in RocksDB's
// background threads.
rocksdb::Options MakeOptions(std::function<void(absl::Status)> on_error);

absl::Status FromRocksDb(const rocksdb::Status& status);

}  // namespace tensoryard::storage
