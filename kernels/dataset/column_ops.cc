// Tells a client which columns the daemon's files have, so that it can build a pipeline on them.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "files/columns.h"
#include "files/paths.h"
#include "kernels/dataset/engine.h"
#include "kernels/dataset/requested_name.h"
#include "kernels/op_context.h"

namespace tensoryard {
namespace {

constexpr int64_t kSampleBytes = 32 << 20;

ExtensionGroups ExtensionsOf(FileKind kind) {
  if (kind == FileKind::kParquet) return {{".parquet", ".pq", ".parq"}};
  if (kind == FileKind::kArrow) return {{".arrow", ".feather", ".ipc", ".arrows"}};
  return {{".jsonl", ".ndjson", ".json"}};
}

Tensor TextVector(const StringList& texts) {
  return Tensor::Vector<absl::string_view>(
      std::vector<absl::string_view>(texts.begin(), texts.end()));
}

// Collects the wanted columns of one file after another.
class ColumnSurvey {
 public:
  ColumnSurvey(FileKind kind, absl::Span<const absl::string_view> wanted)
      : kind_(kind), wanted_(wanted.begin(), wanted.end()) {}

  absl::Status Add(std::vector<FileColumn> found) {
    if (kind_ != FileKind::kJsonLines) TY_RETURN_IF_ERROR(CheckHasWanted(found));
    if (listed_.empty()) listed_ = Listed(found);
    std::erase_if(found, [&](const FileColumn& column) {
      using enum FileColumn::Origin;
      if (wanted_.empty()) return column.origin == kUnnamedIndex || column.origin == kRowNumbers;
      return NamesFor(column).empty();
    });
    if (!found.empty() || !wanted_.empty()) ++files_;
    if (found.empty()) return absl::OkStatus();
    const size_t before = columns_.size();
    for (const FileColumn& column : found) ++files_with_[column.name()];
    TY_RETURN_IF_ERROR(MergeColumns(found, columns_));
    if (kind_ == FileKind::kJsonLines || before == 0 ||
        (found.size() == before && before == columns_.size()))
      return absl::OkStatus();
    return Invalid("its columns are %s, but the first file's are %s; name those that you need",
                   Listed(found), listed_);
  }

  absl::StatusOr<std::vector<FileColumn>> Finish() && {
    // In JSON, a field that is left out is null.
    for (FileColumn& column : columns_)
      column.has_nulls |= column.shape.empty() && files_with_[column.name()] < files_;
    TY_RETURN_IF_ERROR(CheckHasWanted(columns_));
    if (columns_.empty()) return Invalid("the files have no columns");
    return std::move(columns_);
  }

 private:
  static std::string Listed(const std::vector<FileColumn>& columns) {
    return absl::StrJoin(
               absl::MakeConstSpan(columns).subspan(0, 20), ", ",
               [](std::string* out, const FileColumn& column) { *out += Quote(column.name()); }) +
           (columns.size() > 20 ? ", ..." : "");
  }

  // The wanted names that stand for `column`: its own, and those of the structs around it.
  StringList NamesFor(const FileColumn& column) const {
    StringList names = column.names();
    std::erase_if(names, [&](const std::string& name) { return !wanted_.contains(name); });
    return names;
  }

  absl::Status CheckHasWanted(const std::vector<FileColumn>& columns) const {
    absl::flat_hash_set<absl::string_view> missing = wanted_;
    for (const FileColumn& column : columns) {
      for (const std::string& name : NamesFor(column)) missing.erase(name);
    }
    if (missing.empty()) return absl::OkStatus();
    return Invalid("there is no column %s among %s",
                   Quote(*std::min_element(missing.begin(), missing.end())),
                   kind_ == FileKind::kJsonLines ? "those of the first rows" : Listed(columns));
  }

  const FileKind kind_;
  const absl::flat_hash_set<absl::string_view> wanted_;
  std::vector<FileColumn> columns_;
  int64_t files_ = 0;
  absl::flat_hash_map<std::string, int64_t> files_with_;  // By the column's name.
  std::string listed_;                                    // The names in the first file.
};

absl::StatusOr<Outputs> FindColumns(const OpContext& ctx, const FileRoot& root) {
  TY_ASSIGN_OR_RETURN(const FileKind kind, ColumnFormatFromName(ctx.attr<std::string>("format")));
  for (const char* input : {"patterns", "columns"}) {
    const Tensor& given = ctx.input(input);
    if (given.dtype() != DType::kString || given.size() > int64_t{kMaxFoundFiles})
      return Invalid("%s must be at most %d strings, got %s", input, kMaxFoundFiles, given.spec());
  }
  StringList paths;
  for (const absl::string_view pattern : ctx.input("patterns").values<absl::string_view>()) {
    TY_ASSIGN_OR_RETURN(const StringList found,
                        root.Find(std::string(pattern), ExtensionsOf(kind)));
    paths.insert(paths.end(), found.begin(), found.end());
    if (paths.size() > kMaxFoundFiles)
      return Error(absl::StatusCode::kResourceExhausted, "a source may have %d files",
                   kMaxFoundFiles);
  }
  const auto wanted = ctx.input("columns").values<absl::string_view>();
  ColumnSurvey survey(kind, wanted);
  for (const std::string& path : paths) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    const std::string place = "file " + Quote(path);
    TY_ASSIGN_OR_RETURN(auto input, root.Open(path));
    const bool is_empty = input->size() == 0;
    TY_ASSIGN_OR_RETURN(const auto file,
                        Annotate(ColumnFile::Open(std::move(input), kind, ctx.scratch()), place));
    TY_ASSIGN_OR_RETURN(auto found, Annotate(file->Describe(kSampleBytes / std::ssize(paths),
                                                            {wanted.begin(), wanted.end()}),
                                             place));
    if (kind == FileKind::kJsonLines && is_empty) continue;
    TY_RETURN_IF_ERROR(Annotate(survey.Add(std::move(found)), place));
  }
  TY_ASSIGN_OR_RETURN(const std::vector<FileColumn> columns, std::move(survey).Finish());

  TensorList names;
  TensorList shapes;
  std::vector<int64_t> dtypes;
  for (const FileColumn& column : columns) {
    DType dtype = column.dtype.value_or(DType::kFloat64);
    // As in pandas, integers with gaps become floats, whose NaN can stand for a gap.
    if (column.has_nulls && dtype != DType::kString && !IsFloating(dtype)) dtype = DType::kFloat64;
    names.push_back(TextVector(column.path));
    dtypes.push_back(static_cast<int64_t>(dtype));
    shapes.push_back(Tensor::Vector<int64_t>(column.shape));
  }
  return Outputs{TextVector(paths), std::move(names), Tensor::Vector<int64_t>(dtypes),
                 std::move(shapes)};
}

absl::Status StartFindingColumns(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(DatasetEngine* const engine, ctx.datasets());
  engine->helpers().ScheduleLong(RequestedDatasetName(ctx.call()).container, [&ctx, engine] {
    const CurrentWork::Check check = [&ctx] {
      return CheckWanted(ctx.origin().cancellation.get());
    };
    absl::StatusOr<Outputs> outputs;
    {
      const CurrentWork work(&check);
      outputs = FindColumns(ctx, engine->root().ConfinedTo(ctx.access().folders()));
    }
    ctx.Finish(std::move(outputs));
  });
  return absl::OkStatus();
}
TY_REGISTER_OP(
    OpDef("DatasetFindColumns")
        .Input("patterns", DType::kString)
        .Input("columns", DType::kString)
        .Attr("format", AttrType::kString)
        .AttrOr("container", std::string())
        .AttrOr("requested_dataset_id", std::string())
        .Output("paths")
        .ListOutput("names")
        .Output("dtypes")
        .ListOutput("shapes")
        .RunsAlone()
        .NameFromAttrs(RequestedDatasetName)
        .Doc("Finds the files that `patterns` name under the dataset root, and gives their "
             "`columns`, or "
             "all if that is empty. `format` is parquet, arrow or json_lines. A column has a "
             "vector of "
             "names, which is longer than one within a struct, a dtype's number, and a shape with "
             "-1 "
             "for a length that varies. The other attributes are as for RegisterDatasetV2."),
    StartFindingColumns);

}  // namespace
}  // namespace tensoryard
