// The commands import and export, for a model.
#include "absl/strings/match.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/formats/imported_rows.h"
#include "client/cli/formats/model_files.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

void ReportVersion(const Context& context, absl::string_view verb, const client::Model& model,
                   int64_t version, const client::Components& tensors) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.data_bytes();
  Json json = ToJson(model.handle());
  json.update({{"version", version}, {"tensors", tensors.size()}, {"bytes", bytes}});
  Print(context, json,
        {{absl::StrFormat("%s %s: version %d, %d %s, %s", verb, model.handle().ToString(), version,
                          tensors.size(), tensors.size() == 1 ? "tensor" : "tensors",
                          FormatBytes(bytes))}});
}

}  // namespace

bool NamesModel(const Context& context, const std::string& ref) {
  if (!context.kind.empty()) return context.kind == "model";
  const absl::StatusOr<ResourceInfo> info = context.client.Describe(context.Resolve(ref));
  return info.ok() && info->handle.kind == "model";
}

absl::Status ImportModel(const Context& context, const std::string& ref,
                         const StringList& patterns) {
  TY_ASSIGN_OR_RETURN(const ImportFiles files,
                      ImportFiles::Find(patterns, /*is_read_twice=*/false));
  TY_ASSIGN_OR_RETURN(const client::Components tensors, ReadModelFiles(files.paths()));
  const Handle name = context.Resolve(ref);
  TY_ASSIGN_OR_RETURN(const client::Model model,
                      context.client.container(name.container).OpenOrCreateModel(name.name));
  TY_ASSIGN_OR_RETURN(const int64_t version, model.Publish(tensors));
  ReportVersion(context, "imported", model, version, tensors);
  return absl::OkStatus();
}

absl::Status ExportModel(const Context& context, const std::string& ref, const std::string& path,
                         const std::string& format, std::optional<int64_t> version) {
  if (format.empty() ? !absl::EndsWithIgnoreCase(path, ".safetensors") : format != "safetensors")
    return Invalid("%s: a model is exported only as .safetensors", Printable(path));
  const Handle name = context.Resolve(ref);
  TY_ASSIGN_OR_RETURN(const client::Model model,
                      context.client.container(name.container).OpenModel(name.name));
  TY_ASSIGN_OR_RETURN(const client::Weights weights,
                      version ? model.Get(*version) : model.Latest());
  TY_RETURN_IF_ERROR(Annotate(WriteModelFile(path, weights.tensors), Printable(path)));
  ReportVersion(context, "exported", model, weights.version, weights.tensors);
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
