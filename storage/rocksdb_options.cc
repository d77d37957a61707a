#include "storage/rocksdb_options.h"

#include <algorithm>
#include <memory>
#include <utility>

#include <rocksdb/file_system.h>
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "base/thread_pool.h"
#include "rocksdb/cache.h"
#include "rocksdb/env.h"
#include "rocksdb/filter_policy.h"
#include "rocksdb/listener.h"
#include "rocksdb/table.h"

namespace tensoryard::storage {
namespace {

// RocksDB's own log would grow in the folder without bound, and its errors come back as statuses.
class SilentLogger final : public rocksdb::Logger {
 public:
  SilentLogger() : rocksdb::Logger(rocksdb::InfoLogLevel::NUM_INFO_LOG_LEVELS) {}
  using rocksdb::Logger::Logv;
  void Logv(const char*, va_list) override {}
};

// Debian's RocksDB reads the blocks of a MultiGet one after another. This has the kernel start all
// of them first, so the thread sleeps once and the disk works on them together.
class FileThatReadsTogether final : public rocksdb::FSRandomAccessFileOwnerWrapper {
 public:
  using FSRandomAccessFileOwnerWrapper::FSRandomAccessFileOwnerWrapper;

  rocksdb::IOStatus MultiRead(rocksdb::FSReadRequest* requests, size_t count,
                              const rocksdb::IOOptions& options,
                              rocksdb::IODebugContext* context) override {
    // The reads themselves find any error.
    for (size_t i = 0; count > 1 && i < count; ++i)
      Prefetch(requests[i].offset, requests[i].len, options, context).PermitUncheckedError();
    return target()->MultiRead(requests, count, options, context);
  }
};

class OwnFileSystem final : public rocksdb::FileSystemWrapper {
 public:
  OwnFileSystem() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}

  const char* Name() const override { return "OwnFileSystem"; }

  rocksdb::IOStatus NewRandomAccessFile(const std::string& path,
                                        const rocksdb::FileOptions& options,
                                        std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                                        rocksdb::IODebugContext* context) override {
    rocksdb::IOStatus status = target()->NewRandomAccessFile(path, options, file, context);
    if (status.ok()) *file = std::make_unique<FileThatReadsTogether>(std::move(*file));
    return status;
  }

  // RocksDB ingests a file by making a hard link and then removing the old name. Some file systems
  // have no hard links, so this renames the file instead.
  rocksdb::IOStatus LinkFile(const std::string& from, const std::string& to,
                             const rocksdb::IOOptions& options,
                             rocksdb::IODebugContext* context) override {
    return RenameFile(from, to, options, context);
  }
};

class ErrorListener final : public rocksdb::EventListener {
 public:
  explicit ErrorListener(std::function<void(absl::Status)> on_error)
      : on_error_(std::move(on_error)) {}

  void OnBackgroundError(rocksdb::BackgroundErrorReason, rocksdb::Status* error) override {
    on_error_(FromRocksDb(*error));
  }

  // Resuming in place can leave a failed change behind, so the database is reopened instead.
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason, rocksdb::Status,
                            bool* auto_recovery) override {
    *auto_recovery = false;
  }

 private:
  const std::function<void(absl::Status)> on_error_;
};

constexpr int64_t kWritebackBytes = 8 << 20;

rocksdb::BlockBasedTableOptions CommonTableOptions() {
  rocksdb::BlockBasedTableOptions table;
  table.format_version = 5;  // Fixed, so that a later RocksDB does not change the folder's format.
  table.checksum = rocksdb::kXXH3;
  return table;
}

rocksdb::Options CommonOptions(std::function<void(absl::Status)> on_error) {
  rocksdb::Options options;
  static rocksdb::Env* const env =
      rocksdb::NewCompositeEnv(std::make_shared<OwnFileSystem>()).release();
  options.env = env;
  options.info_log = std::make_shared<SilentLogger>();
  options.db_host_id.clear();
  options.stats_dump_period_sec = options.stats_persist_period_sec = 0;
  options.listeners.push_back(std::make_shared<ErrorListener>(std::move(on_error)));
  options.max_bgerror_resume_count = 0;
  // The stricter modes refuse what a power cut can leave, and miss a log that is gone. The
  // journal's mark tells a torn tail from damage instead.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kPointInTimeRecovery;

  options.allow_fallocate = false;
  options.max_manifest_file_size = 1 << 20;
  options.max_file_opening_threads = 1;
  options.soft_pending_compaction_bytes_limit = options.hard_pending_compaction_bytes_limit = 0;
  options.ttl = 0;
  options.compression = rocksdb::kNoCompression;  // Weights barely compress.
  return options;
}

}  // namespace

rocksdb::Options MakeOptions(std::function<void(absl::Status)> on_error) {
  rocksdb::Options options = CommonOptions(std::move(on_error));
  options.max_open_files = 128;
  options.advise_random_on_open = false;  // Everything is read in order.

  // A new file moves to the last level at once, without being rewritten, and stays there.
  options.num_levels = 2;
  options.level0_file_num_compaction_trigger = 1;

  rocksdb::BlockBasedTableOptions table = CommonTableOptions();
  table.block_size = 16 << 10;
  table.block_cache = rocksdb::NewLRUCache(1 << 20, /*num_shard_bits=*/0);
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  return options;
}

rocksdb::Options MakeColdRowsOptions(int64_t entry_bytes, int64_t write_bytes,
                                     std::function<void(absl::Status)> on_error) {
  rocksdb::Options options = CommonOptions(std::move(on_error));
  // With any finite limit, a file is opened when it is first read, so a restart reads almost none.
  options.max_open_files = 1 << 20;
  options.skip_stats_update_on_db_open = true;
  options.bytes_per_sync = kWritebackBytes;
  options.compaction_readahead_size = 2 << 20;
  options.max_background_jobs = std::max(MachineThreadCount() / 2, 2);
  options.write_buffer_size = 64 << 10;  // It stays empty.

  // The last level then has about nine tenths of the bytes.
  options.level_compaction_dynamic_level_bytes = true;
  options.max_bytes_for_level_base = std::max<int64_t>(8 * write_bytes, 4 << 20);
  options.target_file_size_base = options.max_bytes_for_level_base / 8;
  // RocksDB's own fields, which do compress, would more than double a short entry.
  if (entry_bytes < 48) options.compression = rocksdb::kZSTD;
  options.compression_opts.level = 1;

  rocksdb::BlockBasedTableOptions table = CommonTableOptions();
  table.no_block_cache =
      true;  // The table caches rows, which wastes no memory on their neighbours.
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  return options;
}

rocksdb::EnvOptions WritebackInSteps() {
  rocksdb::EnvOptions options;
  options.bytes_per_sync = kWritebackBytes;
  options.allow_fallocate = false;
  return options;
}

rocksdb::IngestExternalFileOptions IngestByMoving() {
  rocksdb::IngestExternalFileOptions options;
  options.move_files = true;
  options.write_global_seqno = false;
  return options;
}

absl::Status FromRocksDb(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  absl::StatusCode code = absl::StatusCode::kInternal;
  if (status.IsNoSpace()) code = absl::StatusCode::kResourceExhausted;
  if (status.IsCorruption() || status.IsPathNotFound() || status.IsNotFound() ||
      status.IsInvalidArgument() || status.IsNotSupported()) {
    code = absl::StatusCode::kDataLoss;  // Our arguments are fixed, so the files are to blame.
  }
  // For a missing table file, RocksDB reports the last name that it tried, which is LevelDB's.
  return {code, Printable(absl::StrReplaceAll(status.ToString(), {{".ldb", ".sst"}}))};
}

}  // namespace tensoryard::storage
