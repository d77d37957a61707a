#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "client/cli/formats/file_formats.h"
#include "client/cli/formats/records.h"
#include "client/cli/formats/typed_header.h"
#include "client/cpp/internal/files.h"
#include "files/number_text.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

// word2vec's first line is padded to this length, so that Finish can fill in the row count.
constexpr int kCountLineBytes = 24;

class TextWriter final : public RowWriter {
 public:
  TextWriter(std::unique_ptr<client::OutputFile> file, char separator, int64_t width)
      : file_(std::move(file)), separator_(separator), width_(width) {}

  std::string CountLine() const {
    return absl::StrFormat("%-*s", kCountLineBytes, absl::StrCat(row_count_, " ", width_));
  }

  absl::Status Write(const Rows& page) override {
    std::string text;
    for (int64_t row = 0; row < page.keys.size(); ++row, ++row_count_) {
      if (page.keys.dtype() == DType::kString) {
        TY_RETURN_IF_ERROR(AppendKey(page.keys.values<absl::string_view>()[row], text));
      } else {
        AppendElement(page.keys, row, text);
      }
      for (int64_t column = 0; column < width_; ++column) {
        text += separator_;
        AppendElement(page.values, row * width_ + column, text);
      }
      text += '\n';
    }
    return file_->Append(text);
  }

  absl::Status Finish() override {
    if (separator_ == ' ') TY_RETURN_IF_ERROR(file_->OverwriteStart(CountLine()));
    return file_->Commit();
  }

 private:
  absl::Status AppendKey(absl::string_view key, std::string& text) const {
    if (separator_ == ' ') {
      if (key.empty() || key.find_first_of(" \t\r\n") != key.npos) {
        return Invalid("the key %s is empty or has blanks, which .vec cannot hold; use .csv",
                       Quote(key));
      }
      absl::StrAppend(&text, key);
      return absl::OkStatus();
    }
    const char* guard = !key.empty() && absl::StrContains(kEscapedKeyStarts, key[0]) ? "'" : "";
    if (key.empty() || key != absl::StripAsciiWhitespace(key) ||
        key.find_first_of("\",;\t\r\n") != key.npos) {
      absl::StrAppend(&text, "\"", guard, absl::StrReplaceAll(key, {{"\"", "\"\""}}), "\"");
    } else {
      absl::StrAppend(&text, guard, key);
    }
    return absl::OkStatus();
  }

  const std::unique_ptr<client::OutputFile> file_;
  const char separator_;
  const int64_t width_;
  int64_t row_count_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowWriter>> CreateText(const std::string& path, char separator,
                                                      const TableLayout& layout) {
  const int64_t width = NumElements(layout.value_shape);
  // A number and its header cell each take under 64 bytes.
  const auto max_width = static_cast<int64_t>(kMaxLineBytes / 64);
  if (!layout.key_shape.empty() || layout.value_dtype == DType::kString ||
      IsComplex(layout.value_dtype) || width == 0 || width > max_width) {
    return Invalid(
        "text holds scalar keys with 1 to %d real numbers, not %s with %s; use .safetensors",
        max_width, SpecString(layout.key_dtype, layout.key_shape),
        SpecString(layout.value_dtype, layout.value_shape));
  }
  if (separator == ' ' && layout != TableLayout{DType::kString, DType::kFloat32, {width}}) {
    return Invalid(".vec holds string keys with float32 vectors, not %s keys with %s; use .csv",
                   DTypeName(layout.key_dtype), SpecString(layout.value_dtype, layout.value_shape));
  }
  TY_ASSIGN_OR_RETURN(std::unique_ptr<client::OutputFile> file, client::OutputFile::Create(path));
  TY_RETURN_IF_ERROR(file->Append(
      (separator == ' ' ? std::string(kCountLineBytes, ' ') : TypedHeader(layout, separator)) +
      "\n"));
  return std::make_unique<TextWriter>(std::move(file), separator, width);
}

}  // namespace tensoryard::cli
