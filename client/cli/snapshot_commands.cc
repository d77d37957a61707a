// The commands snapshot, snapshots, rollback and delete-snapshot.
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

std::string TimeOf(const client::SnapshotInfo& info) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", info.time, absl::UTCTimeZone());
}

Json SnapshotJson(const client::SnapshotInfo& info) {
  return {{"name", info.name},
          {"time", TimeOf(info)},
          {"resource_count", info.resource_count},
          {"file_bytes", info.file_bytes}};
}

}  // namespace

absl::Status TakeSnapshot(const Context& context, const std::string& container,
                          const std::string& name, bool replace) {
  TY_ASSIGN_OR_RETURN(const client::SnapshotInfo info,
                      context.client.container(container).Snapshot(name, replace, context.waiting));
  Print(context, SnapshotJson(info),
        {{absl::StrFormat("took snapshot %s of container %s: %s", Quote(name), Quote(container),
                          FormatBytes(info.file_bytes))}});
  return absl::OkStatus();
}

absl::Status ListSnapshots(const Context& context, const std::string& container) {
  TY_ASSIGN_OR_RETURN(const auto infos, context.client.container(container).ListSnapshots());
  Json json = Json::array();
  std::vector<std::vector<std::string>> rows = {{"NAME", "TIME", "RESOURCES", "SIZE"}};
  for (const client::SnapshotInfo& info : infos) {
    json.push_back(SnapshotJson(info));
    rows.push_back({Printable(info.name), TimeOf(info), absl::StrCat(info.resource_count),
                    FormatBytes(info.file_bytes)});
  }
  Print(context, json, rows);
  return absl::OkStatus();
}

absl::Status Rollback(const Context& context, const std::string& container,
                      const std::string& name) {
  TY_ASSIGN_OR_RETURN(const client::SnapshotInfo info,
                      context.client.container(container).Rollback(name, context.waiting));
  Print(context, SnapshotJson(info),
        {{absl::StrFormat("rolled container %s back to snapshot %s", Quote(container),
                          Quote(name))}});
  return absl::OkStatus();
}

absl::Status DeleteSnapshot(const Context& context, const std::string& container,
                            const std::string& name) {
  TY_RETURN_IF_ERROR(context.client.container(container).DeleteSnapshot(name));
  Print(context, {{"deleted", name}},
        {{absl::StrFormat("deleted snapshot %s of container %s", Quote(name), Quote(container))}});
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
