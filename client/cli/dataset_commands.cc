// The dataset commands: register and read.
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

absl::StatusOr<client::Pipeline> SourceOf(const client::Container& container,
                                          const std::string& name, const StringList& paths,
                                          const PipelineOptions& options) {
  using client::Pipeline;
  if (options.format == "tfrecord") return Pipeline::FromTfRecords(paths, options.compression);
  if (options.format == "lines") return Pipeline::FromTextLines(paths, options.compression);
  if (options.format != "csv")
    return container.ColumnSource(name, options.format == "jsonl" ? "json_lines" : options.format,
                                  paths, options.columns);
  if (options.columns.empty())
    return Invalid("--format csv needs --columns, such as int64,float32,string");
  DTypeList columns;
  for (const std::string& name : options.columns) {
    TY_ASSIGN_OR_RETURN(columns.emplace_back(), DTypeFromName(name));
  }
  return Pipeline::FromCsv(paths, columns, options.has_header, options.separator,
                           options.compression);
}

absl::Status ReportRegistered(const Context& context,
                              const absl::StatusOr<client::Dataset>& dataset) {
  TY_RETURN_IF_ERROR(dataset.status());
  TY_ASSIGN_OR_RETURN(const ResourceInfo info, dataset->Describe());
  Print(context, ToJson(info),
        {{absl::StrCat("registered ", info.handle.ToString(), ": ",
                       std::get<std::string>(info.spec.at("element")))}});
  return absl::OkStatus();
}

}  // namespace

absl::Status Register(const Context& context, const std::string& ref, const StringList& paths,
                      const PipelineOptions& options) {
  const Handle name = context.Resolve(ref);
  const client::Container container = context.client.container(name.container);
  TY_ASSIGN_OR_RETURN(client::Pipeline pipeline, SourceOf(container, name.name, paths, options));
  if (options.shuffle) pipeline = pipeline.Shuffle(*options.shuffle, options.seed);
  if (options.batch) pipeline = pipeline.Batch(*options.batch);
  return ReportRegistered(context, container.RegisterDataset(name.name, pipeline));
}

absl::Status CopyDataset(const Context& context, const std::string& original_ref,
                         const std::string& ref) {
  const Handle from = context.Resolve(original_ref);
  const Handle to = context.Resolve(ref);
  TY_ASSIGN_OR_RETURN(const client::Dataset original,
                      context.client.container(from.container).OpenDataset(from.name));
  return ReportRegistered(context,
                          context.client.container(to.container).CopyDataset(to.name, original));
}

absl::Status Read(const Context& context, const std::string& ref, client::ReadOptions options,
                  int64_t limit) {
  const Handle name = context.Resolve(ref);
  TY_ASSIGN_OR_RETURN(const client::Dataset dataset,
                      context.client.container(name.container).OpenDataset(name.name));
  options.call = context.waiting;
  // Stop by refusing the element after the limit, so that a job does not count it as done.
  const absl::Status enough = absl::CancelledError("enough");
  const auto print = [&](const TensorList& element) {
    if (limit-- == 0) return enough;
    Json components = Json::array();
    for (const Tensor& tensor : element) components.push_back(ElementsToJson(tensor));
    const bool is_written =
        std::puts(Dump(element.size() == 1 ? components[0] : components).c_str()) >= 0 &&
        (options.job.empty() || std::fflush(stdout) == 0);
    return is_written ? absl::OkStatus() : absl::DataLossError("cannot write to stdout");
  };
  const absl::Status status = dataset.Read(print, options);
  return status == enough ? absl::OkStatus() : status;
}

}  // namespace tensoryard::cli
