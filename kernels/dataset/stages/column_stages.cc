// The source that reads named columns from Parquet, Arrow IPC and JSON Lines files.
#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "files/columns.h"
#include "kernels/dataset/stage_arguments.h"
#include "kernels/stateless/stateless.h"

namespace tensoryard {
namespace {

struct ColumnSource {
  absl::StatusOr<std::vector<ColumnRequest>> Requests() const {
    std::vector<ColumnRequest> requests;
    for (const absl::string_view name : names.values<absl::string_view>()) {
      const Tensor& given = defaults[requests.size()];
      ColumnRequest request = {std::string(name), given.dtype(),
                               static_cast<size_t>(ranks[requests.size()])};
      request.advice = "; give the column another dtype, or (dtype, default), in columns={...}";
      if (given.size() == 1) {
        request.fill = given;
      } else if (given.dtype() == DType::kString) {
        request.fill = Tensor::Scalar<absl::string_view>("");
      } else if (IsFloating(given.dtype())) {
        TY_ASSIGN_OR_RETURN(
            request.fill,
            Cast(Tensor::Scalar(std::numeric_limits<float>::quiet_NaN()), given.dtype(), {}));
      }
      requests.push_back(std::move(request));
    }
    return requests;
  }

  Tensor paths;
  FileKind kind = FileKind::kParquet;
  Tensor names;
  std::vector<int64_t> ranks;
  Element defaults;  // Each has its column's dtype, and one element or none.
};

// Goes through the rows of all the files.
class RowCursor {
 public:
  RowCursor(RunContext& run, const ColumnSource& source, int64_t skip)
      : run_(run), source_(source), skip_(skip) {}

  // Sets `cells` to views of the next rows, at most `count`. Returns how many, which is 0 at the
  // end.
  absl::StatusOr<int64_t> Take(int64_t count, Element& cells) {
    while (used_ == batch_.rows) {
      if (file_ == nullptr && next_path_ == source_.paths.size()) return 0;
      if (file_ == nullptr) TY_RETURN_IF_ERROR(OpenNextFile());
      batch_ = {};
      used_ = 0;
      TY_ASSIGN_OR_RETURN(batch_, Annotate(file_->Next(), place_));
      if (batch_.rows == 0) file_ = nullptr;
    }
    count = std::min(count, batch_.rows - used_);
    cells.clear();
    for (const ColumnPage& page : batch_.pages) {
      absl::StatusOr<Tensor> taken = page.Cells(used_, used_ + count);
      if (!taken.ok()) return Unstackable(cells.size(), taken.status());
      cells.push_back(*std::move(taken));
    }
    used_ += count;
    return count;
  }

  absl::Status Unstackable(size_t column, const absl::Status& cause) const {
    return Invalid(
        "%s, column %s: %s; a cell's inner lists need one length, and so do the cells of a batch "
        "unless you use padded_batch",
        place_, Quote(source_.names.values<absl::string_view>()[column]), cause.message());
  }

 private:
  absl::Status OpenNextFile() {
    const absl::string_view path = source_.paths.values<absl::string_view>()[next_path_++];
    place_ = "file " + Quote(path);
    const bool is_text = source_.kind == FileKind::kJsonLines;
    TY_ASSIGN_OR_RETURN(auto input, run_.OpenFile(path, is_text ? &InputFile::Fingerprint
                                                                : &InputFile::SampledFingerprint));
    TY_ASSIGN_OR_RETURN(
        file_,
        Annotate(ColumnFile::Open(std::move(input), source_.kind, run_.allocator()), place_));
    TY_ASSIGN_OR_RETURN(std::vector<ColumnRequest> requests, source_.Requests());
    TY_ASSIGN_OR_RETURN(const int64_t passed,
                        Annotate(file_->Start(std::move(requests), skip_), place_));
    skip_ -= passed;
    return absl::OkStatus();
  }

  RunContext& run_;
  const ColumnSource& source_;
  int64_t skip_;
  int64_t next_path_ = 0;
  std::string place_;
  std::unique_ptr<ColumnFile> file_;
  ColumnBatch batch_;
  int64_t used_ = 0;  // Of the rows in `batch_`.
};

using SourcePtr = std::shared_ptr<const ColumnSource>;

Iterator ColumnRows(RunContext& run, SourcePtr source, int64_t skip) {
  RowCursor cursor(run, *source, skip);
  for (Element element;;) {
    TY_ASSIGN_OR_FAIL(const int64_t count, cursor.Take(1, element));
    if (count == 0) co_return;
    // A view would keep its whole page alive while the row waits in a shuffle.
    for (Tensor& cell : element) {
      TY_ASSIGN_OR_FAIL(cell, Row(cell, 0).Clone(run.allocator()));
    }
    co_yield element;
  }
}

Iterator ColumnBatches(RunContext& run, SourcePtr source, int64_t size, bool drops_remainder,
                       int64_t skip) {
  RowCursor cursor(run, *source, SaturatingProduct(skip, size));
  for (Element element;;) {
    std::vector<TensorList> pieces(source->defaults.size());
    std::vector<Reservation> memory;
    int64_t rows = 0;
    while (rows < size && run.MayGoOn()) {
      TY_ASSIGN_OR_FAIL(const int64_t count, cursor.Take(size - rows, element));
      if (count == 0) break;
      rows += count;
      TY_ASSIGN_OR_FAIL(memory.emplace_back(), run.allocator().Reserve(ElementOverhead(element)));
      for (size_t i = 0; i < element.size(); ++i) pieces[i].push_back(std::move(element[i]));
    }
    if (rows == 0 || (drops_remainder && rows < size)) co_return;
    element.clear();
    for (const TensorList& column : pieces) {
      for (const Tensor& piece : column) {
        if (Dims(piece.shape()).subspan(1) != Dims(column[0].shape()).subspan(1))
          TY_FAIL(cursor.Unstackable(
              element.size(), Invalid("it has cells of %s and of %s", Row(column[0], 0).spec(),
                                      Row(piece, 0).spec())));
      }
      TY_ASSIGN_OR_FAIL(element.emplace_back(), column.size() == 1
                                                    ? column[0]
                                                    : Tensor::Concatenate(column, run.allocator()));
    }
    pieces.clear();
    co_yield element;
  }
}

StagePtr BuildColumns(StageArguments& args) {
  const auto source = std::make_shared<ColumnSource>();
  source->paths = args.Texts("filenames");
  const absl::StatusOr<FileKind> kind = ColumnFormatFromName(args.Text("format"));
  args.Refuse(kind.status());
  source->kind = kind.value_or(FileKind::kParquet);
  source->names = args.Texts("names");
  source->ranks = args.Integers("ranks", kMaxColumns);
  source->defaults = args.TensorsBut("defaults", 0);
  const auto is_valid_rank = [](int64_t rank) { return rank >= 0 && rank <= kMaxNesting; };
  const auto is_valid_default = [](const Tensor& given) { return given.size() <= 1; };
  if (source->names.size() != std::ssize(source->ranks) ||
      source->ranks.size() != source->defaults.size() ||
      !std::ranges::all_of(source->ranks, is_valid_rank) ||
      !std::ranges::all_of(source->defaults, is_valid_default)) {
    args.Refuse(Invalid("each column needs a name, a rank from 0 to %d, and one default or none",
                        kMaxNesting));
  }
  StagePtr rows = MakeResumableStage(true, Stage::kUnknown, ColumnRows, SourcePtr(source));
  rows->in_batches = [source](int64_t size, bool drops_remainder) {
    return MakeResumableStage(true, Stage::kUnknown, ColumnBatches, SourcePtr(source), size,
                              drops_remainder);
  };
  return ReadingFiles(rows, source->paths);
}
TY_REGISTER_STAGE({"ColumnFileDataset"}, {.build = BuildColumns, .reads_files = true});

}  // namespace
}  // namespace tensoryard
