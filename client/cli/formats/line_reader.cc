#include "client/cli/formats/line_reader.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "tensor/status.h"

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
    // The byte after the line ending must be in the buffer too, to tell CR from CRLF.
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

}  // namespace tensoryard::cli
