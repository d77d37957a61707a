// The commands backup, restore, durability and checkpoint.
#include <unistd.h>

#include <filesystem>

#include "absl/strings/match.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

void ReportBackup(const Context& context, absl::string_view verb, const BackupInfo& info) {
  Print(context,
        {{"container", info.container},
         {"resource_count", info.resource_count},
         {"file_bytes", info.file_bytes}},
        {{absl::StrFormat("%s container %s: %d %s, %s", verb, Quote(info.container),
                          info.resource_count, info.resource_count == 1 ? "resource" : "resources",
                          FormatBytes(info.file_bytes))}});
}

// Runs `transfer(options)` under a progress bar.
template <typename Transfer>
absl::StatusOr<BackupInfo> WithProgress(const std::string& label, int64_t total,
                                        Transfer transfer) {
  Progress progress(label, total);
  return transfer(client::BackupOptions{
      .on_progress = [&](int64_t bytes) { progress.Update(bytes, FormatBytes(bytes)); }});
}

}  // namespace

absl::Status Backup(const Context& context, const std::string& name, const std::string& path) {
  if (path == "-" && isatty(STDOUT_FILENO) != 0) {
    return Invalid("a backup is not text; give it a file, or send stdout to one");
  }
  const client::Container container = context.client.container(name);
  TY_ASSIGN_OR_RETURN(const ContainerInfo before, container.GetInfo());
  const auto back_up = [&](const auto& options) { return container.Backup(path, options); };
  TY_ASSIGN_OR_RETURN(const BackupInfo info, WithProgress("backing up", before.bytes, back_up));
  if (path != "-") ReportBackup(context, "backed up", info);
  return absl::OkStatus();
}

absl::Status Restore(const Context& context, const std::string& name, const std::string& path) {
  std::error_code unknown;
  const auto total = static_cast<int64_t>(std::filesystem::file_size(path, unknown));
  const auto restore = [&](const auto& options) {
    return name.empty() ? context.client.Restore(path, options)
                        : context.client.container(name).Restore(path, options);
  };
  TY_ASSIGN_OR_RETURN(const BackupInfo info, WithProgress("restoring", total, restore));
  ReportBackup(context, "restored", info);
  return absl::OkStatus();
}

absl::Status SetDurability(const Context& context, const std::string& name,
                           const std::string& level) {
  const client::Container container = context.client.container(name);
  if (absl::EqualsIgnoreCase(level, "default")) {
    TY_RETURN_IF_ERROR(container.SetDurability(std::nullopt));
  } else if (!level.empty()) {
    TY_ASSIGN_OR_RETURN(const Durability durability, DurabilityFromName(level));
    TY_RETURN_IF_ERROR(container.SetDurability(durability));
  }
  TY_ASSIGN_OR_RETURN(const ContainerInfo info, container.GetInfo());
  Print(context, ToJson(info),
        {{absl::StrFormat("container %s: %s%s", Quote(info.name), DurabilityName(info.durability),
                          info.has_own_durability ? "" : " (it has none of its own)")}});
  return absl::OkStatus();
}

absl::Status Checkpoint(const Context& context) {
  TY_RETURN_IF_ERROR(context.client.Checkpoint());
  TY_ASSIGN_OR_RETURN(const client::ServerInfo info, context.client.GetServerInfo());
  Print(context, {{"disk_used_bytes", info.disk_used_bytes}},
        {{"checkpoint taken; the data folder holds " + FormatBytes(info.disk_used_bytes)}});
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
