// How RocksDB is configured, and how its errors are read.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "rocksdb/env.h"
#include "rocksdb/options.h"

namespace tensoryard::storage {

// Returns the options for both column families of a Database. `on_error` is called with each
// failure in RocksDB's background threads.
rocksdb::Options MakeOptions(std::function<void(absl::Status)> on_error);
// The same for a ColdRows, given the usual sizes of its entries and its writes.
rocksdb::Options MakeColdRowsOptions(int64_t entry_bytes, int64_t write_bytes,
                                     std::function<void(absl::Status)> on_error);

// For writing a table file, so that its final sync has little to do and does not delay the
// journal's.
rocksdb::EnvOptions WritebackInSteps();
rocksdb::IngestExternalFileOptions IngestByMoving();

absl::Status FromRocksDb(const rocksdb::Status& status);

}  // namespace tensoryard::storage
