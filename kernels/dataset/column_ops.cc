// Tells a client which columns the daemon's files have, so that it can build a pipeline on them.
#include <algorithm>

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

StringList ExtensionsOf(FileKind kind) {
  if (kind == FileKind::kParquet) return {"parquet", "pq"};
  if (kind == FileKind::kArrow) return {"arrow", "feather", "ipc", "arrows"};
  return {"jsonl", "ndjson", "json"};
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
      return !wanted_.empty() && NamesFor(column).empty();
    });
    if (found.empty()) return absl::OkStatus();
    const size_t before = columns_.size();
    TY_RETURN_IF_ERROR(MergeColumns(found, columns_));
    if (before == 0 || (found.size() == before && before == columns_.size()))
      return absl::OkStatus();
    if (kind_ != FileKind::kJsonLines)
      return Invalid("its columns are %s, but the first file's are %s; name those that you need",
                     Listed(found), listed_);
    // In JSON, a field that is left out is null.
    absl::flat_hash_set<std::string> present;
    for (const FileColumn& column : found) present.insert(column.name());
    for (size_t i = 0; i < columns_.size(); ++i)
      columns_[i].has_nulls |=
          columns_[i].shape.empty() && (i >= before || !present.contains(columns_[i].name()));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<FileColumn>> Finish() && {
    // A struct that is null in some rows must not also count as a scalar.
    absl::flat_hash_set<StringList> structs;
    for (const FileColumn& column : columns_) {
      for (auto end = column.path.begin() + 1; end < column.path.end(); ++end)
        structs.emplace(column.path.begin(), end);
    }
    std::erase_if(columns_, [&](const FileColumn& column) {
      return !column.dtype && structs.contains(column.path);
    });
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
    StringList names;
    for (auto end = column.path.begin(); end != column.path.end();) {
      if (std::string name = absl::StrJoin(column.path.begin(), ++end, "."); wanted_.contains(name))
        names.push_back(name);
    }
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
                   kind_ == FileKind::kJsonLines ? "those of the first rows, which are " + listed_
                                                 : Listed(columns));
  }

  const FileKind kind_;
  const absl::flat_hash_set<absl::string_view> wanted_;
  std::vector<FileColumn> columns_;
  std::string listed_;  // The names in the first file.
};

absl::StatusOr<Outputs> FindColumns(const OpContext& ctx, const DatasetRoot& root) {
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
  ColumnSurvey survey(kind, ctx.input("columns").values<absl::string_view>());
  for (const std::string& path : paths) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    const std::string place = "file " + Quote(path);
    TY_ASSIGN_OR_RETURN(auto input, root.Open(path));
    TY_ASSIGN_OR_RETURN(const auto file,
                        Annotate(ColumnFile::Open(std::move(input), kind, ctx.scratch()), place));
    TY_ASSIGN_OR_RETURN(auto found,
                        Annotate(file->Describe(kSampleBytes / std::ssize(paths)), place));
    TY_RETURN_IF_ERROR(Annotate(survey.Add(std::move(found)), place));
  }
  TY_ASSIGN_OR_RETURN(const std::vector<FileColumn> columns, std::move(survey).Finish());

  TensorList names;
  TensorList shapes;
  std::vector<int64_t> dtypes;
  for (const FileColumn& column : columns) {
    DType dtype = column.dtype.value_or(DType::kString);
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
