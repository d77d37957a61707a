// Sources that give a file's records as strings.
#include <algorithm>
#include <bit>
#include <cstring>

#include "isa-l/crc.h"
#include "kernels/dataset/stage_arguments.h"

namespace tensoryard {
namespace {

constexpr auto kDataLoss = absl::StatusCode::kDataLoss;

// A Splitter consumes the file's next record and returns it, valid until the next call. It returns
// nullopt at the end of the file.
using Record = absl::StatusOr<std::optional<absl::string_view>>;
using Splitter = std::function<Record(FileReader&, bool is_first)>;

Iterator Records(RunContext& run, Tensor paths, Compression compression, Splitter next) {
  Element element;
  for (const absl::string_view path : paths.values<absl::string_view>()) {
    TY_ASSIGN_OR_FAIL(const auto file, run.OpenFile(path, compression));
    for (bool is_first = true;; is_first = false) {
      TY_ASSIGN_OR_FAIL(const auto record, next(*file, is_first));
      if (!record) break;
      TY_ASSIGN_OR_FAIL(element.emplace_back(), TextScalar(*record, run.allocator()));
      co_yield element;
    }
  }
}

template <typename T>
T Load(const char* bytes) {
  T number;
  std::memcpy(&number, bytes, sizeof(T));
  return number;
}

// Whether the four bytes after `data` are its masked CRC-32C.
bool IsIntact(absl::string_view data) {
  auto* const bytes = reinterpret_cast<unsigned char*>(const_cast<char*>(data.data()));
  const uint32_t checksum = ~crc32_iscsi(bytes, static_cast<int>(data.size()), ~0U);
  return std::rotr(checksum, 15) + 0xA282EAD8 == Load<uint32_t>(data.data() + data.size());
}

Record NextTfRecord(FileReader& file, bool) {
  constexpr int64_t kHead = 12;
  constexpr int64_t kTail = 4;
  TY_ASSIGN_OR_RETURN(const bool has_head, file.ExtendTo(kHead));
  if (file.window().empty()) return std::nullopt;
  if (!has_head) return file.Fail(kDataLoss, "a record is cut short in its header");
  if (!IsIntact(file.window().substr(0, 8)))
    return file.Fail(kDataLoss, "a record's length fails its checksum%s", file.CompressionHint());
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

Record NextLine(FileReader& file, bool) {
  size_t end = 0;
  for (bool has_more = true;
       (end = file.window().find('\n')) == absl::string_view::npos && has_more;) {
    TY_ASSIGN_OR_RETURN(has_more, file.Widen());
  }
  const absl::string_view line = file.window().substr(0, end);
  file.Consume(std::min(line.size() + 1, file.window().size()));
  // The window has passed these bytes, so they can be changed in place.
  char* const first = const_cast<char*>(line.data());
  const size_t length = std::remove(first, first + line.size(), '\r') - first;
  if (length == 0 && end == absl::string_view::npos) return std::nullopt;
  return line.substr(0, length);
}

template <Record (*kNext)(FileReader&, bool)>
StagePtr BuildReader(StageArguments& args) {
  const Tensor paths = args.Texts("filenames");
  return MakeStage(Stage::kUnknown, Records, paths, args.CompressionType(), kNext);
}
TY_REGISTER_STAGE({"TFRecordDataset"}, {.build = BuildReader<NextTfRecord>, .reads_files = true});
TY_REGISTER_STAGE({"TextLineDataset"}, {.build = BuildReader<NextLine>, .reads_files = true});

StagePtr BuildFixedLengthReader(StageArguments& args) {
  const Tensor paths = args.Texts("filenames");
  const int64_t header = args.Integer("header_bytes", 0, FileReader::kMaxRecordBytes);
  const int64_t length = args.Integer("record_bytes", 1, FileReader::kMaxRecordBytes);
  const int64_t footer = args.Integer("footer_bytes", 0, FileReader::kMaxRecordBytes);
  args.Integer("buffer_size");
  const Splitter next = [=](FileReader& file, bool is_first) -> Record {
    if (is_first) {
      TY_ASSIGN_OR_RETURN(const bool has_header, file.ExtendTo(header));
      if (!has_header) return file.Fail(kDataLoss, "the header of %d bytes is cut short", header);
      file.Consume(header);
    }
    TY_ASSIGN_OR_RETURN(const bool is_whole, file.ExtendTo(length + footer));
    if (std::ssize(file.window()) == footer) return std::nullopt;
    if (!is_whole) {
      return file.Fail(kDataLoss, "%d bytes are left, for a record of %d and a footer of %d",
                       file.window().size(), length, footer);
    }
    const absl::string_view record = file.window().substr(0, length);
    file.Consume(length);
    return record;
  };
  return MakeStage(Stage::kUnknown, Records, paths, args.CompressionType(), next);
}
TY_REGISTER_STAGE({"FixedLengthRecordDatasetV2"},
                  {.build = BuildFixedLengthReader, .reads_files = true});

}  // namespace
}  // namespace tensoryard
