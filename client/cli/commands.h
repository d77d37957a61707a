// The commands of the command line. Each prints its result on stdout.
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
  // Splits `ref` at its first "/", unless `container` is set. With neither, it is a name in the
  // default container.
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
  client::CallOptions waiting;  // For an op that waits by its nature.
};

// Prints one of the two, as --json asks.
inline void Print(const Context& context, const Json& json,
                  const std::vector<std::vector<std::string>>& rows) {
  context.json ? PrintJson(json) : PrintColumns(rows);
}

// An empty `container` lists the resources of all.
absl::Status ListResources(const Context& context, const std::string& container);
absl::Status ListContainers(const Context& context);
absl::Status Describe(const Context& context, const std::string& ref);
absl::Status Remove(const Context& context, const std::vector<std::string>& refs, bool force);
absl::Status ResetContainer(const Context& context, const std::string& container);
absl::Status Health(const Context& context);

// An empty `level` only shows it, and "default" goes back to the daemon's.
absl::Status SetDurability(const Context& context, const std::string& container,
                           const std::string& level);
absl::Status Checkpoint(const Context& context);
absl::Status Backup(const Context& context, const std::string& container, const std::string& path);
// An empty `container` is the one that was backed up.
absl::Status Restore(const Context& context, const std::string& container, const std::string& path);

absl::Status ShowCluster(const Context& context);
// If it `waits`, it shows the moves' progress until they are done.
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

absl::Status Import(const Context& context, const std::string& ref, const std::string& path,
                    ReadOptions options, bool sharded);
// An empty `format` goes by the file's extension.
absl::Status Export(const Context& context, const std::string& ref, const std::string& path,
                    std::string format);

// The variable in which a mirror keeps its source's address, name and position.
inline constexpr char kMirrorRecord[] = "_mirror";

inline bool IsMirrored(const Handle& handle) {
  return handle.kind == "table" || (handle.kind == "variable" && handle.name != kMirrorRecord);
}

struct MirrorOptions {
  std::string source_address;
  std::string container;
  std::string address;
  std::string target_container;  // Empty: the same name.
  client::ClientOptions connection;
  bool once = false;
  bool overwrite = false;
};
// Unless `once` is set, it returns only with an error that trying again would not mend.
absl::Status KeepMirror(const Context& context, const MirrorOptions& options);
// `name` is a container or a REF.
absl::Status PrintDigest(const Context& context, const std::string& name);

struct PipelineOptions {
  std::string format;  // "tfrecord", "lines" or "csv".
  std::string compression;
  StringList columns;
  bool has_header = false;
  char separator = ',';
  std::optional<int64_t> shuffle;
  std::optional<int32_t> seed;
  std::optional<int64_t> batch;
};
absl::Status Register(const Context& context, const std::string& ref, const StringList& paths,
                      const PipelineOptions& options);
// Prints each element as a line of JSON. A negative `limit` is none.
absl::Status Read(const Context& context, const std::string& ref, client::ReadOptions options,
                  int64_t limit);

}  // namespace tensoryard::cli
