// Sources that give a file's records as strings.
#include <algorithm>
#include <bit>
#include <cstring>

#include "absl/strings/match.h"
#include "base/text.h"
#include "files/crc32c.h"
#include "kernels/dataset/stage_arguments.h"

namespace tensoryard {
namespace {

constexpr auto kDataLoss = absl::StatusCode::kDataLoss;

using ReaderOrError = absl::StatusOr<std::unique_ptr<FileReader>>;
using Opener = std::function<ReaderOrError(RunContext&, absl::string_view path)>;
// A Splitter consumes the file's next record and returns it, valid until the next call. It returns
// nullopt at the end of the file.
using Record = absl::StatusOr<std::optional<absl::string_view>>;
using Splitter = std::function<Record(FileReader&)>;

Iterator Records(RunContext& run, Tensor paths, Opener open, Splitter next) {
  Element element;
  for (const absl::string_view path : paths.values<absl::string_view>()) {
    TY_ASSIGN_OR_FAIL(const auto file, open(run, path));
    while (true) {
      TY_ASSIGN_OR_FAIL(const auto record, next(*file));
      if (!record) break;
      TY_ASSIGN_OR_FAIL(element.emplace_back(), TextScalar(*record, run.allocator()));
      co_yield element;
    }
  }
}

// Binary records may start with any bytes, so those decide only if the file's name agrees.
std::optional<Compression> CompressionOfRecords(absl::string_view path, Compression told) {
  const auto is_extension = [&](const char* extension) { return absl::EndsWith(path, extension); };
  if (told != Compression::kNone ||
      std::ranges::none_of(std::array{".gz", ".zst", ".bz2", ".lz4"}, is_extension))
    return told;
  return std::nullopt;
}

ReaderOrError OpenRecords(Compression compression, RunContext& run, absl::string_view path) {
  TY_ASSIGN_OR_RETURN(auto file, run.OpenFile(path));
  return FileReader::Create(std::move(file), CompressionOfRecords(path, compression),
                            run.allocator());
}

template <typename T>
T Load(const char* bytes) {
  T number;
  std::memcpy(&number, bytes, sizeof(T));
  return number;
}

// Whether the four bytes after `data` are its masked CRC-32C.
bool IsIntact(absl::string_view data) {
  return Crc32c().Add(data).Masked() == Load<uint32_t>(data.data() + data.size());
}

Record NextTfRecord(FileReader& file) {
  constexpr int64_t kHead = 12;
  constexpr int64_t kTail = 4;
  TY_ASSIGN_OR_RETURN(const bool has_head, file.ExtendTo(kHead));
  if (file.window().empty()) return std::nullopt;
  if (!has_head) return file.Fail(kDataLoss, "a record is cut short in its header");
  if (!IsIntact(file.window().substr(0, 8))) {
    const absl::string_view compression = CompressionName(CompressionOf(file.window()));
    return file.Fail(kDataLoss, "a record's length fails its checksum%s%s",
                     compression.empty() ? "" : "; the file looks compressed with ", compression);
  }
  const auto length = Load<uint64_t>(file.window().data());
  if (length > FileReader::kMaxRecordBytes) return file.TooLong();
  TY_ASSIGN_OR_RETURN(const bool is_whole,
                      file.ExtendTo(kHead + static_cast<int64_t>(length) + kTail));
  if (!is_whole) return file.Fail(kDataLoss, "a record of %d bytes is cut short", length);
  const absl::string_view record = file.window().substr(kHead, length);
  if (!IsIntact(record))
    return file.Fail(kDataLoss, "a record of %d bytes fails its checksum", length);
  file.Consume(kHead + length + kTail);
  return record;
}

StagePtr BuildTfRecords(StageArguments& args) {
  const Tensor paths = args.Texts("filenames");
  const Opener open = std::bind_front(OpenRecords, args.CompressionType());
  return ReadingFiles(MakeStage(Stage::kUnknown, Records, paths, open, NextTfRecord), paths);
}
TY_REGISTER_STAGE({"TFRecordDataset"}, {.build = BuildTfRecords, .reads_files = true});

StagePtr BuildLines(StageArguments& args) {
  const Tensor paths = args.Texts("filenames");
  const Opener open = [compression = args.CompressionType()](RunContext& run,
                                                             absl::string_view path) {
    return run.OpenText(path, compression);
  };
  return ReadingFiles(
      MakeStage(Stage::kUnknown, Records, paths, open, Splitter(&FileReader::NextLine)), paths);
}
TY_REGISTER_STAGE({"TextLineDataset"}, {.build = BuildLines, .reads_files = true});

struct FixedLengthFormat {
  // With a wrong length every record is garbage, so this runs before the first is given.
  absl::Status CheckSize(absl::string_view path, int64_t size) const {
    const int64_t body = size - header - footer;
    if (body >= 0 && body % length == 0) return absl::OkStatus();
    return Error(
        kDataLoss,
        "file %s: its %d bytes do not make a header of %d, records of %d and a footer of %d",
        Quote(path), size, header, length, footer);
  }

  ReaderOrError Open(RunContext& run, absl::string_view path) const {
    TY_ASSIGN_OR_RETURN(const auto file, run.OpenFile(path));
    const auto reopen = [&] {
      return FileReader::Create(file, CompressionOfRecords(path, compression), run.allocator());
    };
    TY_ASSIGN_OR_RETURN(auto reader, reopen());
    int64_t size = file->size();
    if (reader->compression() != Compression::kNone) {
      size = 0;
      for (bool has_more = true; has_more; reader->Consume(reader->window().size())) {
        if (!run.MayGoOn()) return run.status();
        TY_ASSIGN_OR_RETURN(has_more, reader->ExtendTo(1));
        size += std::ssize(reader->window());
      }
      TY_ASSIGN_OR_RETURN(reader, reopen());
    }
    TY_RETURN_IF_ERROR(CheckSize(path, size));
    TY_RETURN_IF_ERROR(reader->ExtendTo(header).status());
    reader->Consume(std::min<size_t>(header, reader->window().size()));
    return reader;
  }

  Record Next(FileReader& file) const {
    TY_ASSIGN_OR_RETURN(const bool is_whole, file.ExtendTo(length + footer));
    if (!is_whole) return std::nullopt;
    const absl::string_view record = file.window().substr(0, length);
    file.Consume(length);
    return record;
  }

  int64_t header = 0;
  int64_t length = 0;
  int64_t footer = 0;
  Compression compression = Compression::kNone;
};

StagePtr BuildFixedLengthReader(StageArguments& args) {
  const Tensor paths = args.Texts("filenames");
  FixedLengthFormat format = {
      .header = args.Integer("header_bytes", 0, FileReader::kMaxRecordBytes),
      .length = args.Integer("record_bytes", 1, FileReader::kMaxRecordBytes),
      .footer = args.Integer("footer_bytes", 0, FileReader::kMaxRecordBytes)};
  args.Integer("buffer_size");
  format.compression = args.CompressionType();
  const Opener open = std::bind_front(&FixedLengthFormat::Open, format);
  const Splitter next = std::bind_front(&FixedLengthFormat::Next, format);
  return ReadingFiles(
      MakeStage(Stage::kUnknown, Records, paths, open, next), paths,
      [format](const InputFile& file) {
        const bool is_plain =
            CompressionOfRecords(file.path(), format.compression) == Compression::kNone;
        return is_plain ? format.CheckSize(file.path(), file.size()) : absl::OkStatus();
      });
}
TY_REGISTER_STAGE({"FixedLengthRecordDatasetV2"},
                  {.build = BuildFixedLengthReader, .reads_files = true});

}  // namespace
}  // namespace tensoryard
