// Reads word2vec's binary format: the line "COUNT WIDTH", and then for each row a word, a space and
// WIDTH little-endian float32s.
#include <algorithm>
#include <cstring>
#include <deque>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/cli/formats/file_formats.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

class Word2VecReader final : public RowReader {
 public:
  explicit Word2VecReader(std::unique_ptr<FileReader> file) : file_(std::move(file)) {}

  absl::Status Open(const ReadOptions& options) {
    if (options.key_column || !options.value_columns.empty())
      return Invalid("it is a binary word2vec file, which has no columns to choose from");
    const absl::string_view line = file_->window().substr(0, file_->window().find('\n'));
    const std::pair<absl::string_view, absl::string_view> counts = absl::StrSplit(line, ' ');
    if (!absl::SimpleAtoi(counts.first, &row_count_) || !absl::SimpleAtoi(counts.second, &width_) ||
        width_ < 1 || width_ > FileReader::kMaxRecordBytes / 4) {
      return Invalid("its first line must give the count of rows, and 1 to %d numbers in each",
                     FileReader::kMaxRecordBytes / 4);
    }
    file_->Consume(line.size());
    if (!options.has_keys_elsewhere()) choice_.key = 0;
    return ChooseLayout({DType::kString, DType::kFloat32, {width_}}, options);
  }

  int64_t bytes_read() const override { return file_->bytes_read(); }

  absl::StatusOr<std::optional<Rows>> NextPage() override {
    const int64_t row_bytes = 4 * width_;
    const int64_t count =
        std::min(row_count_ - rows_read_, std::max<int64_t>(1, kPageBytes / (row_bytes + 16)));
    if (count == 0) {
      TY_ASSIGN_OR_RETURN(const bool has_more, file_->ExtendTo(3));
      if (!has_more) return std::nullopt;
      return Invalid("line 1 announces %d rows of %d float32s, but more bytes follow them",
                     row_count_, width_);
    }
    TY_ASSIGN_OR_RETURN(Tensor keys, Tensor::Allocate(DType::kString, {count}));
    TY_ASSIGN_OR_RETURN(Tensor values, Tensor::Allocate(DType::kFloat32, {count, width_}));
    std::deque<std::string> words;
    for (int64_t i = 0; i < count; ++i, ++rows_read_) {
      constexpr int64_t kMaxWordBytes = 16 << 10;
      TY_RETURN_IF_ERROR(file_->ExtendTo(kMaxWordBytes + row_bytes).status());
      // The original tool ends each row with a newline, and gensim does not.
      const absl::string_view row = absl::StripPrefix(file_->window(), "\n");
      const size_t space = row.substr(0, kMaxWordBytes - 2).find(' ');
      if (space == row.npos || row.size() < space + 1 + row_bytes) {
        return Error(absl::StatusCode::kDataLoss,
                     "line 1 announces %d rows, but row %d is cut short or has no word", row_count_,
                     rows_read_ + 1);
      }
      keys.mutable_values<absl::string_view>()[i] = words.emplace_back(row.substr(0, space));
      std::memcpy(values.mutable_data() + i * row_bytes, &row[space + 1], row_bytes);
      file_->Consume(file_->window().size() - row.size() + space + 1 + row_bytes);
    }
    TY_ASSIGN_OR_RETURN(keys, std::move(keys).OwnText());
    return Rows{{keys, values}};
  }

 private:
  const std::unique_ptr<FileReader> file_;
  int64_t row_count_ = 0;
  int64_t width_ = 0;
  int64_t rows_read_ = 0;
};

}  // namespace

ReaderOrError OpenWord2Vec(std::unique_ptr<FileReader> file, const ReadOptions& options) {
  auto reader = std::make_unique<Word2VecReader>(std::move(file));
  TY_RETURN_IF_ERROR(reader->Open(options));
  return reader;
}

}  // namespace tensoryard::cli
