// Reads JSON Lines. Arrow parses a block of lines at a time, and infers the block's types.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "arrow/array.h"
#include "arrow/buffer.h"
#include "arrow/chunked_array.h"
#include "arrow/json/chunked_builder.h"
#include "arrow/json/converter.h"
#include "arrow/json/options.h"
#include "arrow/json/parser.h"
#include "arrow/type.h"
#include "arrow/util/task_group.h"
#include "base/cancellation.h"
#include "files/arrow_columns.h"
#include "files/file_reader.h"
#include "files/json_block.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

// Arrow's inference, except that text that looks like a date stays text, and that a hash above
// 2^63 is not rounded to a float.
class ExactTypes final : public arrow::json::PromotionGraph {
 public:
  using Type = std::shared_ptr<arrow::DataType>;
  using Field = std::shared_ptr<arrow::Field>;

  Field Null(const std::string& name) const override { return usual_.Null(name); }
  Type Infer(const Field& field) const override { return WithoutDates(usual_.Infer(field)); }
  Type Promote(const Type& failed, const Field& field) const override {
    if (failed->id() == arrow::Type::INT64) return arrow::uint64();
    if (failed->id() == arrow::Type::UINT64) return arrow::float64();
    return failed->id() == arrow::Type::NA ? Infer(field) : usual_.Promote(failed, field);
  }

 private:
  static Type WithoutDates(const Type& type) {
    if (type->id() == arrow::Type::TIMESTAMP) return arrow::utf8();
    arrow::FieldVector fields = type->fields();
    for (Field& field : fields) field = field->WithType(WithoutDates(field->type()));
    if (type->id() == arrow::Type::LIST) return arrow::list(fields[0]);
    return type->id() == arrow::Type::STRUCT ? arrow::struct_(fields) : type;
  }

  const PromotionGraph& usual_ = *arrow::json::GetPromotionGraph();
};

class JsonLinesFile final : public ArrowColumnFile {
 public:
  JsonLinesFile(std::shared_ptr<InputFile> file, const Allocator& allocator)
      : ArrowColumnFile(nullptr, allocator), file_(std::move(file)) {}

  absl::StatusOr<std::vector<FileColumn>> DescribeStored(int64_t sample_bytes,
                                                         const StringList& wanted) override {
    return Sample(wanted, sample_bytes);
  }
  int64_t bytes_read() const override { return lines_ != nullptr ? lines_->bytes_read() : 0; }

 private:
  static constexpr size_t kBlockBytes = 256 << 10;

  struct Line {
    int64_t number;
    size_t end;  // In the block.
  };

  absl::StatusOr<int64_t> Rewind(const StringList& names, int64_t skip) override {
    kept_.clear();
    for (const std::string& name : names) {
      kept_.insert(name);
      size_t dot = 0;
      for (int depth = 0; depth < kMaxNesting && (dot = name.find('.', dot + 1)) != name.npos;
           ++depth)
        kept_.insert(name.substr(0, dot));
    }
    TY_ASSIGN_OR_RETURN(lines_, FileReader::Create(file_, {}, io_.allocator()));
    TY_RETURN_IF_ERROR(lines_->StartText());
    line_number_ = 0;
    int64_t passed = 0;
    for (; passed < skip; ++passed) {
      TY_ASSIGN_OR_RETURN(const absl::string_view line, NextFullLine());
      if (line.empty()) break;
    }
    return passed;
  }

  // Returns the next line that is not blank, or "" at the end.
  absl::StatusOr<absl::string_view> NextFullLine() {
    while (true) {
      if (++line_number_ % 1024 == 0) TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
      TY_ASSIGN_OR_RETURN(const auto line, lines_->NextLine());
      const absl::string_view text = absl::StripAsciiWhitespace(line.value_or(""));
      if (!line || !text.empty()) return text;
    }
  }

  absl::StatusOr<RecordBatchPtr> NextRecordBatch() override {
    JsonBlock block(kept_);
    std::vector<Line> lines;
    std::vector<Reservation> memory;
    for (size_t bytes = 0;
         bytes < kBlockBytes && std::ssize(lines) < kBatchRows && !block.is_full();) {
      TY_ASSIGN_OR_RETURN(const absl::string_view line, NextFullLine());
      if (line.empty()) break;
      // For the block, and for the parser's index of it.
      if (lines.empty() || line.size() > kBlockBytes) {
        TY_ASSIGN_OR_RETURN(memory.emplace_back(),
                            io_.allocator().Reserve(8 * (kBlockBytes + line.size())));
      }
      if (const absl::Status status = block.Append(line); !status.ok())
        return Invalid("line %d: %s%s", line_number_, status.message(),
                       line_number_ == 1 ? kWholeJsonAdvice : "");
      lines.push_back({line_number_, block.text().size()});
      bytes += line.size();
    }
    if (lines.empty()) return nullptr;
    // Arrow's builder for each field lives outside our pool.
    TY_ASSIGN_OR_RETURN(memory.emplace_back(), io_.allocator().Reserve(block.fields() * 2048));
    const auto parse_through = [&](const Line& last) {
      return io_.Call([&] {
        return Parse({block.text().data(), last.end}, &last - lines.data() + 1);
      });
    };
    absl::StatusOr<RecordBatchPtr> batch = parse_through(lines.back());
    if (!absl::IsDataLoss(batch.status())) return batch;
    // Arrow counts rows within the block, so find the line anew.
    const auto bad = std::partition_point(
        lines.begin(), lines.end() - 1, [&](const Line& line) { return parse_through(line).ok(); });
    const absl::string_view message = batch.status().message();
    return Invalid("line %d: %s", bad->number, message.substr(0, message.rfind(" in row ")));
  }

  arrow::Result<RecordBatchPtr> Parse(std::string_view block, int64_t rows) {
    static const ExactTypes types;
    std::unique_ptr<arrow::json::BlockParser> parser;
    ARROW_RETURN_NOT_OK(
        arrow::json::BlockParser::Make(io_.pool(), arrow::json::ParseOptions(), &parser));
    ARROW_RETURN_NOT_OK(parser->Parse(std::make_shared<arrow::Buffer>(block)));
    std::shared_ptr<arrow::Array> parsed;
    ARROW_RETURN_NOT_OK(parser->Finish(&parsed));
    if (parsed->length() != rows)
      return arrow::Status::Invalid("expected one JSON object, got several");
    std::shared_ptr<arrow::json::ChunkedArrayBuilder> builder;
    ARROW_RETURN_NOT_OK(
        arrow::json::MakeChunkedArrayBuilder(arrow::internal::TaskGroup::MakeSerial(), io_.pool(),
                                             &types, arrow::struct_({}), &builder));
    builder->Insert(0, arrow::field("", parsed->type()), parsed);
    std::shared_ptr<arrow::ChunkedArray> converted;
    ARROW_RETURN_NOT_OK(builder->Finish(&converted));
    const auto& objects = static_cast<const arrow::StructArray&>(*converted->chunk(0));
    auto batch =
        arrow::RecordBatch::Make(arrow::schema(objects.type()->fields()), rows, objects.fields());
    ARROW_RETURN_NOT_OK(batch->Validate());
    return batch;
  }

  const std::shared_ptr<InputFile> file_;
  std::unique_ptr<FileReader> lines_;
  absl::flat_hash_set<std::string> kept_;  // The top-level fields that may hold a wanted column.
  int64_t line_number_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ColumnFile>> OpenJsonLines(std::shared_ptr<InputFile> file,
                                                          const Allocator& allocator) {
  return std::make_unique<JsonLinesFile>(std::move(file), allocator);
}

}  // namespace tensoryard
