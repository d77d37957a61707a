#include "client/cli/formats/files.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "tensor/status.h"
#include "tensor/text.h"

namespace tensoryard::cli {
namespace {

constexpr size_t kBlockBytes = 1 << 20;

absl::Status RefuseOtherFormats(absl::string_view start) {
  for (const auto& [magic, advice] :
       {std::pair{"\xff\xfe", "UTF-16; save it as UTF-8"},
        {"\xfe\xff", "UTF-16; save it as UTF-8"},
        {"\x1f\x8b", "compressed; unpack it first"},
        {"\x93NUMPY", "a NumPy file; save it as safetensors"},
        {"PK\x03\x04", "a workbook or zip archive; save it as CSV"}}) {
    if (absl::StartsWith(start, magic)) return Invalid("it is %s", advice);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<File> OpenForReading(const std::string& path) {
  File file(path == "-" ? stdin : std::fopen(path.c_str(), "rb"), std::fclose);
  if (file == nullptr) return absl::ErrnoToStatus(errno, "cannot open it");
  return file;
}

absl::Status LineReader::Fill() {
  if (!keep_) {
    buffer_.erase(0, position_);
    dropped_ += std::exchange(position_, 0);
  }
  const size_t old_size = buffer_.size();
  buffer_.resize(old_size + kBlockBytes);
  const size_t count = std::fread(&buffer_[old_size], 1, kBlockBytes, file_.get());
  buffer_.resize(old_size + count);
  at_end_ = count == 0;
  return std::ferror(file_.get()) != 0 ? absl::ErrnoToStatus(errno, "cannot read it")
                                       : absl::OkStatus();
}

absl::StatusOr<bool> LineReader::Next(Line& line) {
  size_t length = 0;
  while (true) {
    const auto end = std::find_if(buffer_.begin() + position_ + length, buffer_.end(),
                                  [](char c) { return c == '\n' || c == '\r'; });
    length = end - buffer_.begin() - position_;
    // One byte more must be in view, to tell CR from CRLF.
    if (at_end_ || position_ + length + 1 < buffer_.size()) break;
    if (length > kMaxLineBytes) {
      return Invalid("line %d: a line may be at most %s long", line_number_ + 1,
                     FormatBytes(kMaxLineBytes));
    }
    TY_RETURN_IF_ERROR(Fill());
  }
  const absl::string_view rest = absl::string_view(buffer_).substr(position_);
  if (rest.empty()) return false;
  line.text = rest.substr(0, length);
  line.ending = rest.substr(length, absl::StartsWith(rest.substr(length), "\r\n") ? 2 : 1);
  position_ += length + line.ending.size();
  if (++line_number_ == 1) {
    TY_RETURN_IF_ERROR(RefuseOtherFormats(line.text));
    absl::ConsumePrefix(&line.text, "\xef\xbb\xbf");
  }
  return true;
}

void LineReader::Rewind(bool keep) {
  position_ = 0;
  line_number_ = 0;
  keep_ = keep;
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path) {
  std::error_code error;
  const std::filesystem::path target = std::filesystem::weakly_canonical(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot write it");
  const std::filesystem::file_status old = std::filesystem::status(target, error);
  if (exists(old) && !is_regular_file(old)) {
    return Invalid("it exists, and is not a regular file");
  }
  absl::BitGen random;
  std::string temporary =
      absl::StrCat(target.string(), ".", absl::Hex(absl::Uniform<uint32_t>(random)), ".partial");
  File file(std::fopen(temporary.c_str(), "w+bx"), std::fclose);
  if (file == nullptr) return absl::ErrnoToStatus(errno, "cannot write it");
  if (exists(old)) std::filesystem::permissions(temporary, old.permissions(), error);
  return std::unique_ptr<OutputFile>(new OutputFile(target, std::move(temporary), std::move(file)));
}

OutputFile::~OutputFile() {
  if (!temporary_.empty()) std::remove(temporary_.c_str());
}

absl::Status OutputFile::Check(bool ok) const {
  return ok ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write it");
}

absl::Status OutputFile::Append(absl::string_view bytes) {
  return Check(std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
}

absl::Status OutputFile::Append(OutputFile& other) {
  FILE* source = other.file_.get();
  TY_RETURN_IF_ERROR(Check(std::fseek(source, 0, SEEK_SET) == 0));
  std::string block(kBlockBytes, '\0');
  while (const size_t count = std::fread(block.data(), 1, block.size(), source)) {
    TY_RETURN_IF_ERROR(Append({block.data(), count}));
  }
  return Check(std::ferror(source) == 0);
}

absl::Status OutputFile::OverwriteStart(absl::string_view bytes) {
  TY_RETURN_IF_ERROR(Check(std::fseek(file_.get(), 0, SEEK_SET) == 0));
  return Append(bytes);
}

absl::Status OutputFile::Commit() {
  TY_RETURN_IF_ERROR(Check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0 &&
                           std::rename(temporary_.c_str(), path_.c_str()) == 0));
  temporary_.clear();
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
