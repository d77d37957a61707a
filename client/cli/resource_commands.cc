// The commands ls, describe, rm and health.
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/distribution.h"
#include "client/cli/json.h"
#include "client/cli/terminal.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

std::string Ref(const Handle& handle) {
  return Printable(absl::StrCat(handle.container, "/", handle.name));
}

// For example "string -> float32[64]".
std::string ShortSpec(const Attrs& spec) {
  if (spec.contains("element")) return Printable(std::get<std::string>(spec.at("element")));
  if (spec.contains("dtypes")) return AttrString(spec.at("dtypes"));
  if (spec.contains("keep")) return absl::StrCat("last ", AttrString(spec.at("keep")), " versions");
  if (spec.contains("features")) {
    return absl::StrCat(AttrString(spec.at("features")), " x epsilon ",
                        AttrString(spec.at("epsilon")));
  }
  const auto typed = [&](const std::string& prefix) -> std::string {
    const auto dtype = spec.find(prefix + "dtype");
    const auto shape = spec.find(prefix + "shape");
    if (dtype == spec.end() || shape == spec.end()) return "";
    const std::string dims = AttrString(shape->second);
    return AttrString(dtype->second) + (dims == "[]" ? "" : dims);
  };
  if (!spec.contains("key_dtype")) return typed("");
  return typed("key_") + " -> " + typed("value_") +
         (spec.contains("quantization") ? " in 8 bits" : "");
}

}  // namespace

absl::Status ListResources(const Context& context, const std::string& container) {
  TY_ASSIGN_OR_RETURN(const std::vector<ResourceInfo> infos,
                      container.empty() ? context.client.ListResources()
                                        : context.client.container(container).ListResources());
  Json json = Json::array();
  std::vector<std::vector<std::string>> rows = {{"NAME", "KIND", "SPEC", "SIZE", "MEMORY"}};
  std::set<std::string> kinds;
  for (const ResourceInfo& info : infos) {
    kinds.insert(info.handle.kind);
    if (!context.WantsKindOf(info.handle)) continue;
    json.push_back(ToJson(info));
    rows.push_back({Ref(info.handle), info.handle.kind, ShortSpec(info.spec),
                    absl::StrCat(info.size), FormatBytes(info.bytes)});
  }
  if (json.empty() && !kinds.empty()) {
    absl::FPrintF(stderr, "none is of the kind %s; there are: %s\n", Quote(context.kind),
                  absl::StrJoin(kinds, ", "));
  }
  if (infos.empty() && container.find('/') != std::string::npos)
    PrintNotice("ls takes a container; for one resource, use describe");
  Print(context, json, rows);
  return absl::OkStatus();
}

absl::Status ListContainers(const Context& context) {
  TY_ASSIGN_OR_RETURN(const std::vector<ContainerInfo> infos, context.client.ListContainers());
  Json json = Json::array();
  std::vector<std::vector<std::string>> rows = {{"CONTAINER", "RESOURCES", "MEMORY", "DURABILITY"}};
  for (const ContainerInfo& info : infos) {
    json.push_back(ToJson(info));
    rows.push_back({info.name, absl::StrCat(info.resource_count), FormatBytes(info.bytes),
                    std::string(DurabilityName(info.durability))});
  }
  Print(context, json, rows);
  return absl::OkStatus();
}

absl::Status Describe(const Context& context, const std::string& ref) {
  TY_ASSIGN_OR_RETURN(const ResourceInfo info, context.client.Describe(context.Resolve(ref)));
  std::vector<std::vector<std::string>> rows = {{"name", Ref(info.handle)},
                                                {"kind", info.handle.kind}};
  const auto add = [&](const Attrs& attrs) {
    for (const auto& [name, value] : attrs) {
      const auto* text = std::get_if<std::string>(&value);
      rows.push_back({name, text != nullptr ? Printable(*text) : AttrString(value)});
    }
  };
  add(info.spec);
  rows.push_back({"size", absl::StrCat(info.size)});
  rows.push_back({"memory", FormatBytes(info.bytes)});
  add(info.state);
  Json json = ToJson(info);
  Distribution distribution;
  const client::Container container = context.client.container(info.handle.container);
  if (info.handle.kind == "quantile_stream") {
    TY_ASSIGN_OR_RETURN(const auto stream, container.OpenQuantileStream(info.handle.name));
    TY_ASSIGN_OR_RETURN(distribution, DrawDistribution(stream));
    json["features"] = std::move(distribution.json);
    rows.emplace_back();
  }
  if (info.handle.kind == "dataset") {
    TY_ASSIGN_OR_RETURN(const auto dataset, container.OpenDataset(info.handle.name));
    TY_ASSIGN_OR_RETURN(const std::vector<client::JobInfo> jobs, dataset.ListJobs());
    json["jobs"] = Json::object();
    for (const auto& [name, epoch, acknowledged, leased, length, failed] : jobs) {
      const Json total = length ? Json(*length) : Json();
      json["jobs"][name] = {{"epoch", epoch},
                            {"acknowledged", acknowledged},
                            {"leased", leased},
                            {"length", total},
                            {"failed", failed.size()}};
      rows.push_back(
          {"job",
           absl::StrFormat("%s: epoch %d, %d acknowledged%s, %d leased%s", Quote(name), epoch,
                           acknowledged, length ? absl::StrCat(" of ", *length) : "", leased,
                           failed.empty() ? "" : absl::StrCat(", ", failed.size(), " failed"))});
    }
  }
  Print(context, json, rows);
  if (!context.json) PrintColumns(distribution.rows);
  return absl::OkStatus();
}

absl::Status Remove(const Context& context, const std::vector<std::string>& refs, bool force) {
  int64_t count = 0;
  absl::Status last_failure;
  for (const std::string& ref : refs) {
    const absl::Status status = context.client.Delete(context.Resolve(ref));
    if (status.ok()) ++count;
    if (status.ok() || (force && absl::IsNotFound(status))) continue;
    if (!last_failure.ok()) PrintFailure(last_failure);
    last_failure = status;
  }
  Print(context, {{"deleted_count", count}}, {{absl::StrCat("deleted ", count)}});
  return last_failure;
}

absl::Status ResetContainer(const Context& context, const std::string& container) {
  TY_ASSIGN_OR_RETURN(const int64_t count, context.client.container(container).Reset());
  Print(context, {{"deleted_count", count}}, {{absl::StrCat("deleted ", count)}});
  return absl::OkStatus();
}

absl::Status Health(const Context& context) {
  TY_RETURN_IF_ERROR(context.client.CheckHealth());
  TY_ASSIGN_OR_RETURN(const client::ServerInfo info, context.client.GetServerInfo());
  const std::string durability(DurabilityName(info.default_durability));
  std::vector<std::vector<std::string>> rows = {
      {"status", "SERVING"},
      {"version", info.version},
      {"memory",
       FormatBytes(info.memory_used_bytes) + " of " + FormatBytes(info.memory_limit_bytes)},
      {"message limit", FormatBytes(info.max_message_bytes)},
      {"durability", durability},
      {"data folder", FormatBytes(info.disk_used_bytes)}};
  if (!info.disk_problem.empty()) rows.push_back({"disk problem", Printable(info.disk_problem)});
  Print(context,
        {{"status", "SERVING"},
         {"version", info.version},
         {"cluster", info.cluster},
         {"memory_used_bytes", info.memory_used_bytes},
         {"memory_limit_bytes", info.memory_limit_bytes},
         {"max_message_bytes", info.max_message_bytes},
         {"default_durability", durability},
         {"disk_used_bytes", info.disk_used_bytes},
         {"disk_problem", info.disk_problem},
         {"sync_count", info.sync_count},
         {"checkpoint_count", info.checkpoint_count}},
        rows);
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
