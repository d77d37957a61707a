#include "storage/journal_files.h"

#include <fcntl.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <filesystem>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/text.h"
#include "tensor/status.h"

#define XXH_STATIC_LINKING_ONLY
#include "xxhash.h"

namespace tensoryard::storage {
namespace {

constexpr char kSegmentExtension[] = ".journal";
constexpr int64_t kSegmentBytes = 64 << 20;
// A chunk is still in the processor's cache when the kernel copies it, after its checksum.
constexpr size_t kMaxChunkBytes = 256 << 10;
constexpr int64_t kPaddingBytes = 64 << 10;

// Precedes each chunk of a record.
struct ChunkHeader {
  // Seeds the checksum, which so covers the other fields too.
  uint64_t Seed() const { return XXH3_64bits(this, offsetof(ChunkHeader, checksum)); }

  uint64_t position = 0;
  uint32_t bytes = 0;
  uint32_t is_last = 0;
  uint64_t checksum = 0;
};

absl::Status MissingRecord() { return absl::NotFoundError("a part of it is missing or damaged"); }

}  // namespace

// Cuts records into chunks, and writes several chunks with one system call. The bytes that it is
// given must stay valid until Flush.
class JournalFiles::Writer {
 public:
  explicit Writer(Segment& segment) : segment_(segment) {}

  // Adds `pieces` to the record at `position`. With `ends`, they are the record's last.
  absl::Status Add(uint64_t position, absl::Span<const absl::string_view> pieces, bool ends) {
    size_t left = 0;
    for (const absl::string_view piece : pieces) left += piece.size();
    absl::string_view piece;
    do {
      const auto bytes = static_cast<uint32_t>(std::min(left, kMaxChunkBytes));
      left -= bytes;
      ChunkHeader& header = headers_.emplace_back(ChunkHeader{position, bytes, ends && left == 0});
      parts_.push_back({&header, sizeof(header)});
      XXH3_state_t hash = {};
      XXH3_64bits_reset(&hash);
      for (size_t room = bytes; room > 0;) {
        for (; piece.empty(); pieces.remove_prefix(1)) piece = pieces.front();
        const absl::string_view taken = piece.substr(0, room);
        XXH3_64bits_update(&hash, taken.data(), taken.size());
        parts_.push_back({const_cast<char*>(taken.data()), taken.size()});
        piece.remove_prefix(taken.size());
        room -= taken.size();
      }
      header.checksum = XXH3_64bits_digest(&hash) ^ header.Seed();
      unwritten_bytes_ += sizeof(header) + bytes;
      if (unwritten_bytes_ >= kMaxChunkBytes) TY_RETURN_IF_ERROR(Flush());
    } while (left > 0);
    return absl::OkStatus();
  }

  absl::Status Flush() {
    TY_RETURN_IF_ERROR(segment_.file.Write(absl::MakeSpan(parts_), segment_.bytes));
    segment_.bytes += static_cast<int64_t>(std::exchange(unwritten_bytes_, 0));
    parts_.clear();
    headers_.clear();
    return absl::OkStatus();
  }

 private:
  Segment& segment_;
  std::deque<ChunkHeader> headers_;
  std::vector<iovec> parts_;
  size_t unwritten_bytes_ = 0;
};

std::unique_ptr<ByteSource> JournalFiles::Reader::Next() {
  const uint64_t position = next_++;
  const std::optional<uint64_t> segment = files_.SegmentOf(position);
  if (!segment) return files_.database_.Read(Database::Set::kJournal, position);
  return std::make_unique<FunctionSource>(
      [=, this, has_ended = false]() mutable -> absl::StatusOr<absl::string_view> {
        if (has_ended) return "";
        TY_ASSIGN_OR_RETURN(const Chunk chunk, ReadChunkOf(position, *segment));
        has_ended = chunk.is_last;
        return chunk.bytes;
      });
}

absl::StatusOr<JournalFiles::Reader::Chunk> JournalFiles::Reader::ReadChunkOf(uint64_t position,
                                                                              uint64_t segment) {
  if (segment != segment_) {
    TY_ASSIGN_OR_RETURN(file_, File::Open(files_.PathOf(segment), O_RDONLY));
    segment_ = segment;
    offset_ = 0;
    buffered_ = {};
  }
  while (true) {
    TY_ASSIGN_OR_RETURN(const Chunk chunk, ReadChunk());
    if (chunk.position > position) return MissingRecord();
    if (chunk.position == position) return chunk;
  }
}

absl::StatusOr<JournalFiles::Reader::Chunk> JournalFiles::Reader::ReadChunk() {
  // The buffer may have padding where a record has been written since.
  if (const absl::StatusOr<Chunk> chunk = ParseChunk(); chunk.ok()) return chunk;
  buffered_ = {};
  return ParseChunk();
}

absl::StatusOr<JournalFiles::Reader::Chunk> JournalFiles::Reader::ParseChunk() {
  ChunkHeader header;
  TY_ASSIGN_OR_RETURN(absl::string_view bytes, Peek(sizeof(header)));
  std::memcpy(&header, bytes.data(), sizeof(header));
  if (header.bytes > kMaxChunkBytes) return MissingRecord();
  TY_ASSIGN_OR_RETURN(bytes, Peek(sizeof(header) + header.bytes));
  const absl::string_view contents = bytes.substr(sizeof(header));
  if ((XXH3_64bits(contents.data(), contents.size()) ^ header.Seed()) != header.checksum)
    return MissingRecord();
  buffered_.remove_prefix(bytes.size());
  offset_ += std::ssize(bytes);
  return Chunk{header.position, header.is_last != 0, contents};
}

absl::StatusOr<absl::string_view> JournalFiles::Reader::Peek(size_t count) {
  if (buffered_.size() < count) {
    // One more header fits, so that a run of whole chunks is read only once.
    buffer_.resize(kMaxChunkBytes + 2 * sizeof(ChunkHeader));
    TY_ASSIGN_OR_RETURN(buffered_, file_.Read(buffer_, offset_));
  }
  if (buffered_.size() < count) return MissingRecord();
  return buffered_.substr(0, count);
}

JournalFiles::JournalFiles(const DataFolder& folder, Database& database)
    : folder_(folder), database_(database) {
  std::error_code error;
  for (std::filesystem::directory_iterator file(folder.journal_path(), error);
       !error && file != std::filesystem::end(file); file.increment(error)) {
    uint64_t first = 0;
    if (file->path().extension() == kSegmentExtension &&
        absl::SimpleAtoi(file->path().stem().string(), &first))
      segments_.insert(first);
  }
}

std::string JournalFiles::PathOf(uint64_t segment) const {
  return absl::StrFormat("%s/%016d%s", folder_.journal_path(), segment, kSegmentExtension);
}

std::string JournalFiles::FileOf(uint64_t position) const {
  if (const std::optional<uint64_t> segment = SegmentOf(position))
    return Printable(PathOf(*segment));
  return Printable(PathOf(position)) + " or " + database_.FileOf(Database::Set::kJournal, position);
}

std::optional<uint64_t> JournalFiles::SegmentOf(uint64_t position) const {
  const MutexLock lock(mu_);
  const auto later = segments_.upper_bound(position);
  return later == segments_.begin() ? std::nullopt : std::optional(*std::prev(later));
}

absl::StatusOr<bool> JournalFiles::Restart(uint64_t first, uint64_t last,
                                           absl::Span<const uint64_t> failed) {
  TY_RETURN_IF_ERROR(CreateFolderDurably(folder_.journal_path()));
  bool is_whole = true;
  if (first <= last) {
    TY_ASSIGN_OR_RETURN(is_whole, Rewrite(first, last, failed));
  }
  // From the end, so that a crash leaves no later record without the earlier ones.
  for (std::optional<uint64_t> segment; (segment = SegmentOf(UINT64_MAX)) > std::min(first, last);)
    TY_RETURN_IF_ERROR(Remove(segment.value_or(0)));
  {
    const MutexLock lock(mu_);
    current_ = nullptr;
    ended_.clear();
  }
  TY_RETURN_IF_ERROR(StartSegment(last + 1));
  TY_RETURN_IF_ERROR(SyncFolder());
  return is_whole;
}

absl::StatusOr<bool> JournalFiles::Rewrite(uint64_t first, uint64_t last,
                                           absl::Span<const uint64_t> failed) {
  const std::string unfinished = folder_.journal_path() + "/rewritten.new";
  Segment copy = {.first = first};
  TY_ASSIGN_OR_RETURN(copy.file, File::Open(unfinished, O_WRONLY | O_CREAT | O_TRUNC));
  Writer writer(copy);
  Reader reader(*this, first);
  absl::Status status;
  for (uint64_t position = first; position <= last && status.ok(); ++position) {
    const std::unique_ptr<ByteSource> source = reader.Next();
    // Later records may have been acknowledged, so a failed one leaves an empty record and no gap.
    const bool has_failed = std::ranges::count(failed, position) > 0;
    for (bool has_ended = false; !has_ended;) {
      const absl::StatusOr<absl::string_view> bytes = has_failed ? "" : source->ReadSome();
      if (status = bytes.status(); !status.ok()) break;
      has_ended = bytes->empty();
      TY_RETURN_IF_ERROR(writer.Add(position, {*bytes}, has_ended));
      if (!has_ended) TY_RETURN_IF_ERROR(writer.Flush());
    }
  }
  if (!absl::IsNotFound(status)) TY_RETURN_IF_ERROR(status);
  TY_RETURN_IF_ERROR(writer.Flush());
  TY_RETURN_IF_ERROR(copy.file.Sync());
  TY_RETURN_IF_ERROR(RenameDurably(unfinished, PathOf(first)));
  const MutexLock lock(mu_);
  segments_.insert(first);
  return status.ok();
}

absl::Status JournalFiles::Append(absl::Span<const Record> records) {
  if (current_->bytes >= kSegmentBytes) TY_RETURN_IF_ERROR(StartSegment(records.front().position));
  Writer writer(*current_);
  for (const Record& record : records)
    TY_RETURN_IF_ERROR(writer.Add(record.position, record.pieces, /*ends=*/true));
  return writer.Flush();
}

void JournalFiles::Pad() {
  static constexpr char kZeros[kPaddingBytes] = {};
  if (current_->bytes < current_->padded_bytes) return;
  current_->padded_bytes = current_->bytes + kPaddingBytes;
  // If the disk fails, the next record or sync finds out.
  current_->file.Write({kZeros, kPaddingBytes}, current_->bytes).IgnoreError();
}

absl::Status JournalFiles::StartSegment(uint64_t position) {
  if (current_ != nullptr && current_->first == position) return absl::OkStatus();
  auto segment = std::make_shared<Segment>(Segment{.first = position});
  TY_ASSIGN_OR_RETURN(segment->file, File::Open(PathOf(position), O_WRONLY | O_CREAT | O_TRUNC));
  const MutexLock lock(mu_);
  segments_.insert(position);
  if (current_ != nullptr) ended_.push_back(std::move(current_));
  current_ = std::move(segment);
  return absl::OkStatus();
}

absl::Status JournalFiles::Sync() {
  std::vector<std::shared_ptr<Segment>> unsynced;
  {
    const MutexLock lock(mu_);
    unsynced.swap(ended_);
    unsynced.push_back(current_);
  }
  for (const auto& segment : unsynced) TY_RETURN_IF_ERROR(segment->file.SyncData());
  return unsynced.size() > 1 ? SyncFolder() : absl::OkStatus();
}

absl::Status JournalFiles::SyncEverySegment() const {
  for (auto segment = SegmentOf(UINT64_MAX); segment; segment = SegmentOf(*segment - 1)) {
    TY_ASSIGN_OR_RETURN(const File file, File::Open(PathOf(*segment), O_RDONLY));
    TY_RETURN_IF_ERROR(file.SyncData());
  }
  return SyncFolder();
}

absl::Status JournalFiles::SyncFolder() const {
  TY_ASSIGN_OR_RETURN(const File folder, File::Open(folder_.journal_path(), O_RDONLY));
  return folder.Sync();
}

absl::Status JournalFiles::Trim(uint64_t position) {
  const std::optional<uint64_t> needed = SegmentOf(position + 1);
  if (!needed) return absl::OkStatus();
  while (const std::optional<uint64_t> earlier = SegmentOf(*needed - 1))
    TY_RETURN_IF_ERROR(Remove(*earlier));
  return database_.DropJournal();
}

absl::Status JournalFiles::Remove(uint64_t segment) {
  if (std::error_code error; !std::filesystem::remove(PathOf(segment), error) && error)
    return absl::ErrnoToStatus(error.value(), "cannot remove " + Printable(PathOf(segment)));
  const MutexLock lock(mu_);
  segments_.erase(segment);
  return absl::OkStatus();
}

}  // namespace tensoryard::storage
