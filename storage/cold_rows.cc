#include "storage/cold_rows.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <filesystem>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "base/text.h"
#include "rocksdb/db.h"
#include "rocksdb/sst_file_writer.h"
#include "storage/rocksdb_options.h"
#include "tensor/status.h"

namespace tensoryard::storage {
namespace {

// Every read has to ask each of the newest files, which overlap until RocksDB merges them.
constexpr int kMostUnmergedFiles = 12;
// What RocksDB adds to an entry: its lengths, its sequence number, and a share of the filter.
constexpr int64_t kEntryOverheadBytes = 13;

rocksdb::Slice ToSlice(absl::string_view bytes) { return {bytes.data(), bytes.size()}; }
absl::string_view ToView(const rocksdb::Slice& slice) { return {slice.data(), slice.size()}; }

}  // namespace

// The state of a ColdRows, which its background tasks share.
class ColdRows::Folder {
 public:
  Folder(DiskTier& tier, uint64_t id) : tier(tier), id(id), path(tier.PathOf(id)) {
    tier.NoteOpen(id);
  }
  Folder(const Folder&) = delete;
  ~Folder() {
    db_ = nullptr;
    tier.NoteClosed(id);
  }

  absl::Status Explain(const absl::Status& status) const {
    if (status.ok()) return status;
    return Annotate(status, absl::StrCat("its rows on disk, in ", Printable(path),
                                         absl::IsDataLoss(status) ? ", are damaged" : ""));
  }

  // Runs `use`, which gives a rocksdb::Status, while the database stays open. If it has no entries
  // yet, does nothing.
  template <typename Use>
  absl::Status With(Use use) const {
    const ReaderLock lock(mu_);
    if (db_ != nullptr) return Explain(FromRocksDb(use(*db_)));
    return exists ? Explain(open_error_) : absl::OkStatus();
  }

  int64_t Property(const std::string& name) const {
    std::string text;
    With([&](rocksdb::DB& db) {
      db.GetProperty(name, &text);
      return rocksdb::Status::OK();
    }).IgnoreError();
    int64_t number = 0;
    return absl::SimpleAtoi(text, &number) ? number : 0;
  }

  absl::Status OpenToRead() {
    const WriterLock lock(mu_);
    exists = true;
    return Explain(Open(/*writable=*/false));
  }

  // Opens the database again if it is read-only or has failed. If that does not work, it is left
  // open for reads.
  absl::Status OpenToWrite(Sizes sizes) {
    if (is_writable_ && background_error().ok()) return absl::OkStatus();
    stops_shrinking = true;
    const WriterLock lock(mu_);
    stops_shrinking = false;
    sizes_ = sizes;
    if (!exists) {
      // An earlier attempt may have left half a database.
      db_ = nullptr;
      std::error_code ignored;
      std::filesystem::remove_all(path, ignored);
      TY_RETURN_IF_ERROR(CreateFolderDurably(path));
    }
    const absl::Status opened = Open(/*writable=*/true);
    exists = exists || opened.ok();
    if (!opened.ok() && exists) Open(/*writable=*/false).IgnoreError();
    return Explain(opened);
  }

  absl::Status background_error() const {
    const MutexLock lock(error_mu_);
    return background_error_;
  }
  void NoteError(const absl::Status& error) {
    const MutexLock lock(error_mu_);
    background_error_.Update(error);
  }

  DiskTier& tier;
  const uint64_t id;
  const std::string path;
  std::atomic<bool> exists = false;
  std::atomic<bool> is_shrinking = false;
  std::atomic<bool> stops_shrinking = false;

 private:
  absl::Status Open(bool writable) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    db_ = nullptr;
    {
      const MutexLock lock(error_mu_);
      background_error_ = absl::OkStatus();
    }
    rocksdb::Options options = MakeColdRowsOptions(
        sizes_.entry, sizes_.write, [this](const absl::Status& error) { NoteError(error); });
    options.create_if_missing = !exists;
    rocksdb::DB* db = nullptr;
    open_error_ = FromRocksDb(writable ? rocksdb::DB::Open(options, path, &db)
                                       : rocksdb::DB::OpenForReadOnly(options, path, &db));
    db_.reset(db);
    is_writable_ = writable && open_error_.ok();
    return open_error_;
  }

  mutable Mutex error_mu_;
  absl::Status background_error_ ABSL_GUARDED_BY(error_mu_);
  std::atomic<bool> is_writable_ = false;
  mutable SharedMutex mu_;
  Sizes sizes_ ABSL_GUARDED_BY(mu_);
  absl::Status open_error_ ABSL_GUARDED_BY(mu_);
  std::unique_ptr<rocksdb::DB> db_ ABSL_GUARDED_BY(mu_);
};

ColdRows::ColdRows(DiskTier& tier, uint64_t id) : folder_(std::make_shared<Folder>(tier, id)) {}

ColdRows::~ColdRows() {
  folder_->stops_shrinking = true;
  DiskTier& tier = folder_->tier;
  if (folder_->exists) tier.ScheduleLong([last = std::move(folder_)] {});
}

uint64_t ColdRows::id() const { return folder_->id; }

bool ColdRows::has_folder() const { return folder_->exists; }

absl::Status ColdRows::OpenExisting() {
  TY_RETURN_IF_ERROR(folder_->OpenToRead());
  // Only a check of the whole data folder has a read-only tier.
  if (!folder_->tier.is_read_only()) return absl::OkStatus();
  return folder_->With([](rocksdb::DB& db) { return db.VerifyChecksum(); });
}

absl::Status ColdRows::Read(absl::Span<const absl::string_view> keys,
                            absl::FunctionRef<void(size_t, absl::string_view)> found) const {
  std::vector<rocksdb::Slice> slices;
  slices.reserve(keys.size());
  for (const absl::string_view key : keys) slices.push_back(ToSlice(key));
  return folder_->With([&](rocksdb::DB& db) {
    std::vector<rocksdb::PinnableSlice> values(keys.size());
    std::vector<rocksdb::Status> statuses(keys.size());
    db.MultiGet({}, db.DefaultColumnFamily(), keys.size(), slices.data(), values.data(),
                statuses.data(), /*sorted_input=*/true);
    for (size_t i = 0; i < keys.size(); ++i) {
      if (statuses[i].ok()) found(i, ToView(values[i]));
      if (!statuses[i].ok() && !statuses[i].IsNotFound()) return statuses[i];
    }
    return rocksdb::Status::OK();
  });
}

absl::Status ColdRows::Scan(
    absl::string_view begin, absl::string_view end,
    absl::FunctionRef<bool(absl::string_view, absl::string_view)> visit) const {
  return folder_->With([&](rocksdb::DB& db) {
    const rocksdb::Slice bound = ToSlice(end);
    rocksdb::ReadOptions options;
    options.iterate_upper_bound = &bound;
    const std::unique_ptr<rocksdb::Iterator> entry(db.NewIterator(options));
    entry->Seek(ToSlice(begin));
    while (entry->Valid() && visit(ToView(entry->key()), ToView(entry->value()))) entry->Next();
    return entry->status();
  });
}

absl::Status ColdRows::Write(absl::Span<const Entry> entries, Sizes sizes) {
  Folder& folder = *folder_;
  TY_RETURN_IF_ERROR(folder.OpenToWrite(sizes));
  while (folder.Property(rocksdb::DB::Properties::kNumFilesAtLevelPrefix + "0") >=
         kMostUnmergedFiles) {
    TY_RETURN_IF_ERROR(folder.Explain(folder.background_error()));
    if (folder.tier.is_stopping()) return absl::UnavailableError("the daemon is stopping");
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  const std::string path = folder.path + "/spill.partial";
  const absl::Cleanup remove = [&] { std::remove(path.c_str()); };
  absl::Status status = folder.With([&](rocksdb::DB& db) {
    rocksdb::SstFileWriter file(WritebackInSteps(), db.GetOptions(), nullptr,
                                /*invalidate_page_cache=*/false);
    rocksdb::Status written = file.Open(path);
    for (const auto& [key, value] : entries) {
      if (!written.ok()) break;
      written = value ? file.Put(ToSlice(key), ToSlice(*value)) : file.Delete(ToSlice(key));
    }
    if (written.ok()) written = file.Finish();
    return written.ok() ? db.IngestExternalFile({path}, IngestByMoving()) : written;
  });
  if (!status.ok()) folder.NoteError(status);
  return status;
}

void ColdRows::ShrinkTo(int64_t count, int64_t bytes) {
  constexpr int64_t kNegligibleBytes = 256 << 10;
  const int64_t needed = bytes + count * kEntryOverheadBytes;
  if (disk_bytes() <= needed + needed / 3 + kNegligibleBytes ||
      folder_->is_shrinking.exchange(true))
    return;
  folder_->tier.ScheduleLong([folder = folder_] {
    rocksdb::CompactRangeOptions options;
    options.exclusive_manual_compaction = false;
    options.allow_write_stall = true;
    options.canceled = &folder->stops_shrinking;
    // The next Write finds any error.
    folder->With([&](rocksdb::DB& db) { return db.CompactRange(options, nullptr, nullptr); })
        .IgnoreError();
    folder->is_shrinking = false;
  });
}

int64_t ColdRows::disk_bytes() const {
  return folder_->Property(rocksdb::DB::Properties::kLiveSstFilesSize);
}

int64_t ColdRows::memory_bytes() const {
  return folder_->Property(rocksdb::DB::Properties::kEstimateTableReadersMem);
}

}  // namespace tensoryard::storage
