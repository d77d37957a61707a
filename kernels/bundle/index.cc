#include "kernels/bundle/index.h"

#include "base/text.h"
#include "leveldb/env.h"
#include "leveldb/table.h"
#include "leveldb/table_builder.h"
#include "wire/graph_conversion.h"
#include "wire/message_weight.h"

namespace tensoryard::bundle {
namespace {

constexpr int kFormatVersion = 1;
constexpr int kMaxDataFiles = 99'999;
constexpr int64_t kEntryBytes = 256;

// LevelDB's tables read and write files through these two interfaces.
struct TableSource final : leveldb::RandomAccessFile {
  leveldb::Status Read(uint64_t offset, size_t count, leveldb::Slice* result,
                       char*) const override {
    const absl::string_view part = absl::ClippedSubstr(bytes, offset, count);
    *result = {part.data(), part.size()};
    return leveldb::Status::OK();
  }

  absl::string_view bytes;
};

struct TableSink final : leveldb::WritableFile {
  leveldb::Status Append(const leveldb::Slice& data) override {
    status.Update(file->Append({data.data(), data.size()}));
    return leveldb::Status::OK();
  }
  leveldb::Status Close() override { return leveldb::Status::OK(); }
  leveldb::Status Flush() override { return leveldb::Status::OK(); }
  leveldb::Status Sync() override { return leveldb::Status::OK(); }

  std::unique_ptr<FileRoot::NewFile> file;
  absl::Status status;
};

// A table's footer has no checksum, and LevelDB allocates whatever size it finds there.
bool HasPlausibleFooter(absl::string_view table) {
  constexpr size_t kFooterBytes = 48;
  if (table.size() < kFooterBytes) return false;
  auto footer = Reading(table.substr(table.size() - kFooterBytes));
  for (int i = 0; i < 4; ++i) {
    if (uint64_t number = 0; !footer.ReadVarint64(&number) || number > table.size()) return false;
  }
  return true;
}

absl::Status ReadEntries(absl::string_view bytes, const Allocator& allocator, Index& index) {
  if (!HasPlausibleFooter(bytes)) return absl::DataLossError("it is not a checkpoint's index");
  TableSource source;
  source.bytes = bytes;
  leveldb::Options options;
  options.paranoid_checks = true;
  leveldb::Table* opened = nullptr;
  const leveldb::Status status = leveldb::Table::Open(options, &source, bytes.size(), &opened);
  if (!status.ok()) return absl::DataLossError(status.ToString());
  const std::unique_ptr<leveldb::Table> table(opened);
  leveldb::ReadOptions reading;
  reading.verify_checksums = true;
  const std::unique_ptr<leveldb::Iterator> row(table->NewIterator(reading));
  tensorflow::bundle::Header header;
  for (row->SeekToFirst(); row->Valid(); row->Next()) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    const std::string key = row->key().ToString();
    TY_ASSIGN_OR_RETURN(index.memory.emplace_back(),
                        allocator.Reserve(kEntryBytes + std::ssize(key)));
    google::protobuf::Message* value = &header;
    if (!key.empty()) value = &index.entries[key];
    TY_ASSIGN_OR_RETURN(
        index.memory.emplace_back(),
        ParseWeighed("an entry", {row->value().data(), row->value().size()}, allocator, *value));
  }
  if (!row->status().ok()) return absl::DataLossError(row->status().ToString());
  index.file_count = header.file_count();
  if (!header.has_version() || index.file_count < 0 || index.file_count > kMaxDataFiles)
    return absl::DataLossError("it has no valid header");
  if (header.endianness() != 0 || header.version().min_consumer() > kFormatVersion)
    return absl::UnimplementedError("it is big-endian, or has a newer format than the daemon's");
  return absl::OkStatus();
}

}  // namespace

std::string IndexPath(const std::string& prefix) { return prefix + ".index"; }

std::string DataPath(const std::string& prefix, int file, int file_count) {
  return absl::StrFormat("%s.data-%05d-of-%05d", prefix, file, file_count);
}

absl::StatusOr<Index> Index::Read(const FileRoot& root, const std::string& prefix,
                                  const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(const auto file, root.Open(IndexPath(prefix)));
  Index index;
  const absl::Status status = [&] {
    TY_ASSIGN_OR_RETURN(Tensor bytes, Tensor::Allocate(DType::kUint8, {file->size()}, allocator));
    TY_RETURN_IF_ERROR(file->ReadAllAt(0, bytes.size(), bytes.mutable_data()));
    return ReadEntries(
        {reinterpret_cast<const char*>(bytes.data()), static_cast<size_t>(bytes.size())}, allocator,
        index);
  }();
  TY_RETURN_IF_ERROR(Annotate(status, "file " + Quote(IndexPath(prefix))));
  return index;
}

absl::Status Index::Write(const FileRoot& root, const std::string& prefix) const {
  if (file_count > kMaxDataFiles)
    return Invalid("a checkpoint may have at most %d data files", kMaxDataFiles);
  TableSink sink;
  TY_ASSIGN_OR_RETURN(sink.file, root.StartFile(IndexPath(prefix)));
  leveldb::Options options;
  options.compression = leveldb::kNoCompression;  // Some builds of TensorFlow have no Snappy.
  leveldb::TableBuilder table(options, &sink);
  tensorflow::bundle::Header header;
  header.set_file_count(file_count);
  header.mutable_version()->set_producer(kFormatVersion);
  table.Add("", header.SerializeAsString());
  for (const auto& [key, entry] : entries) table.Add(key, entry.SerializeAsString());
  table.Finish();
  return sink.status.ok() ? sink.file->Publish() : sink.status;
}

absl::Status Index::Add(const std::string& key, Entry entry) {
  if (key.empty()) return Invalid("a tensor's name must not be empty");
  const auto found = entries.find(key);
  if (found == entries.end()) {
    entries.emplace(key, std::move(entry));
    return absl::OkStatus();
  }
  Entry& known = found->second;
  if (known.slices().empty() || entry.slices().empty())
    return Invalid("the checkpoint would have the tensor %s twice", Quote(key));
  if (known.dtype() != entry.dtype() || FromProto(known.shape()) != FromProto(entry.shape()))
    return Invalid("the slices of the tensor %s disagree on its dtype or shape", Quote(key));
  known.mutable_slices()->MergeFrom(entry.slices());
  return absl::OkStatus();
}

}  // namespace tensoryard::bundle
