// The commands of the `tensoryard` command line, which main.cc calls after parsing the flags. Each
// prints its result on stdout. A `ref` is a resource's name as the user typed it: CONTAINER/NAME.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/cli/formats/row_file.h"
#include "client/cli/json.h"
#include "client/cli/terminal.h"
#include "client/cpp/client.h"

namespace tensoryard::cli {

struct Context {
  // Turns `ref` into a handle. If `container` is set, `ref` is just the name. Otherwise `ref` is
  // split at its first "/", and without one it is a name in the default container.
  Handle Resolve(const std::string& ref) const {
    const size_t slash = container.empty() ? ref.find('/') : std::string::npos;
    if (slash == std::string::npos) return {container, ref, kind};
    return {ref.substr(0, slash), ref.substr(slash + 1), kind};
  }

  bool WantsKindOf(const Handle& handle) const { return kind.empty() || handle.kind == kind; }

  client::Client client;
  bool json = false;
  std::string container;
  std::string kind;
  // Options for ops that wait: no time limit unless --timeout is given.
  client::CallOptions waiting;
};

// Prints `json` with --json, and otherwise `rows` in columns.
inline void Print(const Context& context, const Json& json,
                  const std::vector<std::vector<std::string>>& rows) {
  context.json ? PrintJson(json) : PrintColumns(rows);
}

// An empty `container` lists the resources of all containers.
absl::Status ListResources(const Context& context, const std::string& container);
absl::Status ListContainers(const Context& context);
absl::Status Describe(const Context& context, const std::string& ref);
absl::Status Remove(const Context& context, const std::vector<std::string>& refs, bool force);
absl::Status ResetContainer(const Context& context, const std::string& container);
absl::Status Health(const Context& context);

// Sets and prints the container's durability. An empty `level` only prints it, and "default"
// returns to the daemon's default.
absl::Status SetDurability(const Context& context, const std::string& container,
                           const std::string& level);
absl::Status Checkpoint(const Context& context);
absl::Status Backup(const Context& context, const std::string& container, const std::string& path);
// An empty `container` means the one named in the backup.
absl::Status Restore(const Context& context, const std::string& container, const std::string& path);
absl::Status TakeSnapshot(const Context& context, const std::string& container,
                          const std::string& name, bool replace);
absl::Status ListSnapshots(const Context& context, const std::string& container);
absl::Status Rollback(const Context& context, const std::string& container,
                      const std::string& name);
absl::Status DeleteSnapshot(const Context& context, const std::string& container,
                            const std::string& name);

absl::Status ShowCluster(const Context& context);
// With `waits`, shows the progress of the moves until they are done.
absl::Status Rebalance(const Context& context, const client::RebalanceOptions& options, bool waits);
absl::Status Promote(const Context& context, const std::string& address,
                     const std::string& accept_loss);

// An empty `name` lists all the ops.
absl::Status ShowOps(const Context& context, const std::string& name);
// Each argument is NAME=VALUE.
absl::Status Exec(const Context& context, const std::string& op,
                  const std::vector<std::string>& arguments);

// `selectors` are a table's keys, or a variable's index.
absl::Status Get(const Context& context, const std::string& ref,
                 const std::vector<std::string>& selectors);

// Prints the `count` other keys whose rows are nearest to that of `key`.
absl::Status Nearest(const Context& context, const std::string& ref, const std::string& key,
                     int64_t count, const std::string& metric);
absl::StatusOr<client::Table> OpenTableAt(const Context& context, const std::string& ref);

// Prints `count` of a table's rows, which counts as no use of them.
absl::Status Head(const Context& context, const std::string& ref, int64_t count);
absl::Status Alter(const Context& context, const std::string& ref, const Attrs& settings);
// `new_name` is a name in the same container, with or without that container before it.
absl::Status Rename(const Context& context, const std::string& ref, std::string new_name);

// Those of a table's `settings` that say how its rows are stored and named. A copy with only these
// neither creates nor evicts rows by itself.
inline Attrs ServingSettings(Attrs settings, bool keeps_columns = true) {
  std::erase_if(settings, [=](const auto& setting) {
    const std::string& name = setting.first;
    return name != "sharded" && name != "memory_bytes" && name != "quantization" &&
           (name != "columns" || !keeps_columns);
  });
  return settings;
}

// With `upserts`, the rows are added to the table instead of replacing its own. A table that exists
// must have `settings`, and a new one gets them.
absl::Status Import(const Context& context, const std::string& ref, const StringList& patterns,
                    ReadOptions options, const Attrs& settings, bool upserts);
// An empty `format` is taken from the file's extension.
absl::Status Export(const Context& context, const std::string& ref, const std::string& path,
                    std::string format);

// Whether `ref` is a model: by --kind, or else because only a model has that name.
bool NamesModel(const Context& context, const std::string& ref);
// Publishes the tensors of safetensors files as the model's next version.
absl::Status ImportModel(const Context& context, const std::string& ref,
                         const StringList& patterns);
absl::Status ExportModel(const Context& context, const std::string& ref, const std::string& path,
                         const std::string& format, std::optional<int64_t> version);

// The name of the variable in which a mirror records its source's address, container and change
// feed position.
inline constexpr char kMirrorRecord[] = "_mirror";

inline bool IsMirrored(const Handle& handle) {
  return handle.kind == "table" || (handle.kind == "variable" && handle.name != kMirrorRecord);
}

struct MirrorOptions {
  std::string source_address;
  std::string container;
  std::string address;
  std::string target_container;  // If empty, the same as `container`.
  client::ClientOptions connection;
  Attrs table_settings;              // `memory_bytes` and `quantization`, for the copies.
  std::optional<DType> value_dtype;  // For the copies of tables with wider floats.
  bool once = false;
  bool overwrite = false;
};
// Runs the mirror command. Unless `once` is set, it returns only on an error that retrying would
// not fix.
absl::Status KeepMirror(const Context& context, const MirrorOptions& options);
// `name` is a container's name or a ref.
absl::Status PrintDigest(const Context& context, const std::string& name);

struct PipelineOptions {
  std::string format;  // As `register --format` takes it.
  std::string compression;
  StringList columns;
  bool has_header = false;
  char separator = ',';
  std::optional<int64_t> shuffle;
  std::optional<int32_t> seed;
  std::optional<int64_t> batch;
};
absl::Status CopyDataset(const Context& context, const std::string& original_ref,
                         const std::string& ref);
absl::Status Register(const Context& context, const std::string& ref, const StringList& paths,
                      const PipelineOptions& options);
// Prints each element as a line of JSON. A negative `limit` means no limit.
absl::Status Read(const Context& context, const std::string& ref, client::ReadOptions options,
                  int64_t limit);

// Lists a staging map's failed tuples or, with `requeues`, makes them ready again.
absl::Status ListFailed(const Context& context, const std::string& ref, bool requeues);

}  // namespace tensoryard::cli
