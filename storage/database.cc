#include "storage/database.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/mutex.h"
#include "base/text.h"
#include "rocksdb/convenience.h"
#include "rocksdb/db.h"
#include "rocksdb/sst_file_writer.h"
#include "storage/rocksdb_options.h"
#include "tensor/status.h"

namespace tensoryard::storage {
namespace {

namespace fs = std::filesystem;

constexpr std::array<const char*, 2> kFamilyNames = {"default", "snapshots"};  // By Set.
constexpr char kUnpublished[] = ".partial";

// A value is one of these bytes, then a chunk of the string.
constexpr char kLastChunk = 0;
constexpr char kMoreChunks = 1;

// A string's number, then a chunk's. Big-endian, so that keys sort as their numbers do.
class Key {
 public:
  static Key Last(uint64_t number) { return {number, UINT32_MAX}; }
  static uint64_t NumberOf(const std::string& key) {
    uint64_t number = 0;
    key.copy(reinterpret_cast<char*>(&number), sizeof(number));
    return be64toh(number);
  }

  Key(uint64_t number, uint32_t chunk) : number_(htobe64(number)), chunk_(htobe32(chunk)) {}

  rocksdb::Slice slice() const {
    return {reinterpret_cast<const char*>(this), sizeof(number_) + sizeof(chunk_)};
  }

 private:
  uint64_t number_;
  uint32_t chunk_;
};

std::vector<std::string> FilesEndingIn(const std::string& folder, const std::string& extension) {
  std::vector<std::string> paths;
  std::error_code error;
  for (fs::directory_iterator file(folder, error); !error && file != end(file);
       file.increment(error)) {
    if (file->path().extension() == extension) paths.push_back(file->path());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

class SstDump final : public DumpFile {
 public:
  SstDump(uint64_t id, const std::string& folder, const rocksdb::Options& options)
      : id_(id),
        path_(absl::StrCat(folder, "/dump-", id, kUnpublished)),
        writer_(std::make_unique<rocksdb::SstFileWriter>(WritebackInSteps(), options, nullptr,
                                                         /*invalidate_page_cache=*/false)) {}
  ~SstDump() override { std::remove(path_.c_str()); }

  const std::string& path() const { return path_; }
  absl::Status Open() { return FromRocksDb(writer_->Open(path_)); }

 private:
  absl::Status WriteChunk(absl::string_view chunk, bool last) override {
    std::string value(1, last ? kLastChunk : kMoreChunks);
    absl::StrAppend(&value, chunk);
    TY_RETURN_IF_ERROR(FromRocksDb(writer_->Put(Key(id_, chunks_++).slice(), value)));
    if (last) return FromRocksDb(std::exchange(writer_, nullptr)->Finish());
    // Let a request that is waiting for this core run now, rather than after a whole time slice.
    std::this_thread::yield();
    return absl::OkStatus();
  }

  const uint64_t id_;
  const std::string path_;
  std::unique_ptr<rocksdb::SstFileWriter> writer_;
  uint32_t chunks_ = 0;
};

// An open RocksDB.
struct Instance {
  ~Instance() {
    for (rocksdb::ColumnFamilyHandle* handle : families) delete handle;
    delete db;
  }

  rocksdb::ColumnFamilyHandle* family(Database::Set set) const {
    return families.at(static_cast<size_t>(set));
  }
  rocksdb::ColumnFamilyHandle* journal() const { return family(Database::Set::kJournal); }
  rocksdb::ColumnFamilyHandle* dumps() const { return family(Database::Set::kDumps); }

  std::vector<rocksdb::SstFileMetaData> Files(Database::Set set) const {
    rocksdb::ColumnFamilyMetaData metadata;
    db->GetColumnFamilyMetaData(family(set), &metadata);
    std::vector<rocksdb::SstFileMetaData> files;
    for (const auto& level : metadata.levels) {
      files.insert(files.end(), level.files.begin(), level.files.end());
    }
    return files;
  }

  rocksdb::DB* db = nullptr;
  std::vector<rocksdb::ColumnFamilyHandle*> families;
};

}  // namespace

struct Database::State {
  explicit State(std::string path)
      : path(std::move(path)), options(MakeOptions([this](const absl::Status& error) {
          const MutexLock lock(error_mu);
          background_error.Update(error);
        })) {}

  absl::Status Open(bool writable) {
    const WriterLock reopening(mu);
    instance.reset();
    {
      const MutexLock lock(error_mu);
      background_error = absl::OkStatus();
    }
    std::vector<rocksdb::ColumnFamilyDescriptor> families;
    for (const char* name : kFamilyNames) families.emplace_back(name, options);
    auto opened = std::make_unique<Instance>();
    TY_RETURN_IF_ERROR(FromRocksDb(
        writable ? rocksdb::DB::Open(options, path, families, &opened->families, &opened->db)
                 : rocksdb::DB::OpenForReadOnly(options, path, families, &opened->families,
                                                &opened->db)));
    instance = std::move(opened);
    return absl::OkStatus();
  }

  // Runs `use`, which gives a rocksdb::Status, while the database stays open.
  template <typename Use>
  absl::Status With(Use use) const {
    const ReaderLock lock(mu);
    if (instance == nullptr) return absl::InternalError("the disk has failed");
    return FromRocksDb(use(*instance));
  }

  const std::string path;
  mutable Mutex error_mu;
  absl::Status background_error ABSL_GUARDED_BY(error_mu);
  rocksdb::Options options;
  mutable SharedMutex mu;
  std::unique_ptr<Instance> instance ABSL_GUARDED_BY(mu);
};

absl::Status Database::Create(const std::string& path) {
  State state(path);
  state.options.create_if_missing = state.options.create_missing_column_families = true;
  return state.Open(/*writable=*/true);
}

Database::Database(std::string path) : state_(std::make_unique<State>(std::move(path))) {}

Database::~Database() = default;

absl::Status Database::OpenToRead() { return state_->Open(/*writable=*/false); }

absl::Status Database::OpenToWrite() {
  for (const std::string& path : FilesEndingIn(state_->path, kUnpublished)) {
    std::remove(path.c_str());
  }
  return state_->Open(/*writable=*/true);
}

// The source holds nothing of the database between chunks, so a slow reader pins no file.
std::unique_ptr<ByteSource> Database::Read(Set set, uint64_t number) const {
  auto next = [=, this, value = std::string(),
               chunks = uint32_t{0}]() mutable -> absl::StatusOr<absl::string_view> {
    if (!value.empty() && value.front() == kLastChunk) return "";
    const Key key(number, chunks++);
    bool missing = false;
    const absl::Status status = state_->With([&](const Instance& open) {
      rocksdb::Status got = open.db->Get({}, open.family(set), key.slice(), &value);
      missing = got.IsNotFound();
      return got;
    });
    if (missing) return absl::NotFoundError("a part of it is missing");
    TY_RETURN_IF_ERROR(status);
    if (value.empty()) return absl::DataLossError("a chunk is empty");
    return absl::string_view(value).substr(1);
  };
  return std::make_unique<FunctionSource>(std::move(next));
}

absl::Status Database::VerifyChecksums() const {
  return state_->With([](const Instance& open) { return open.db->VerifyChecksum(); });
}

std::string Database::FileOf(Set set, uint64_t number) const {
  std::vector<std::string> paths = FilesEndingIn(state_->path, ".log");
  std::erase_if(paths, [](const std::string& path) {
    std::error_code error;
    return fs::is_empty(path, error);
  });
  if (set == Set::kDumps || paths.empty()) {
    paths = {state_->path + (set == Set::kDumps ? "/*.sst" : "/*.log")};
  }
  const auto find_file = [&](const Instance& open) {
    for (const rocksdb::SstFileMetaData& file : open.Files(set)) {
      if (Key::NumberOf(file.smallestkey) > number) continue;
      if (Key::NumberOf(file.largestkey) >= number) paths = {file.db_path + file.name};
    }
    return rocksdb::Status::OK();
  };
  state_->With(find_file).IgnoreError();
  return Printable(absl::StrJoin(paths, " or "));
}

absl::Status Database::DropJournal() {
  return state_->With([&](const Instance& open) {
    if (open.Files(Set::kJournal).empty()) return rocksdb::Status::OK();
    // Only files of the last level can be deleted, so move them there first.
    const rocksdb::Status status = open.db->CompactRange({}, open.journal(), nullptr, nullptr);
    return status.ok() ? rocksdb::DeleteFilesInRange(open.db, open.journal(), nullptr, nullptr)
                       : status;
  });
}

absl::Status Database::BackgroundError() const {
  const MutexLock lock(state_->error_mu);
  return state_->background_error;
}

std::string Database::LogPath(uint64_t number) const {
  return absl::StrFormat("%s/%06d.log", state_->path, number);
}

absl::StatusOr<std::map<uint64_t, int64_t>> Database::Dumps() const {
  std::map<uint64_t, int64_t> sizes;
  TY_RETURN_IF_ERROR(state_->With([&](const Instance& open) {
    for (const rocksdb::SstFileMetaData& file : open.Files(Set::kDumps)) {
      sizes[Key::NumberOf(file.smallestkey)] += static_cast<int64_t>(file.size);
    }
    return rocksdb::Status::OK();
  }));
  return sizes;
}

absl::StatusOr<std::unique_ptr<DumpFile>> Database::CreateDump(uint64_t id) const {
  auto file = std::make_unique<SstDump>(id, state_->path, state_->options);
  TY_RETURN_IF_ERROR(file->Open());
  return file;
}

absl::Status Database::Publish(absl::Span<const std::unique_ptr<DumpFile>> files) {
  std::vector<std::string> paths;
  for (const auto& file : files) paths.push_back(static_cast<const SstDump&>(*file).path());
  return state_->With([&](const Instance& open) {
    return open.db->IngestExternalFile(open.dumps(), paths, IngestByMoving());
  });
}

absl::Status Database::DeleteDumps(absl::Span<const uint64_t> ids) {
  std::vector<Key> keys;
  for (const uint64_t id : ids) keys.insert(keys.end(), {Key(id, 0), Key::Last(id)});
  std::vector<rocksdb::Slice> bounds;
  for (const Key& key : keys) bounds.push_back(key.slice());
  std::vector<rocksdb::RangePtr> ranges;
  for (size_t i = 0; i < bounds.size(); i += 2) ranges.emplace_back(&bounds[i], &bounds[i + 1]);
  return state_->With([&](const Instance& open) {
    return rocksdb::DeleteFilesInRanges(open.db, open.dumps(), ranges.data(), ranges.size());
  });
}

}  // namespace tensoryard::storage
