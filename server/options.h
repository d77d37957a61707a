// The command-line flags of tensoryard-server.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "resources/access/access.h"
#include "server/cluster/membership/settings.h"
#include "tensor/value.h"

namespace tensoryard {

// The parsed flags. The help text in options.cc describes each.
struct Options {
  std::string listen = "127.0.0.1:7470";
  bool shares_memory = true;
  std::string data_dir = "./tensoryard-data";
  Durability durability = Durability::kJournal;
  // Replaying this much adds a fraction of a second to a start.
  int64_t checkpoint_threshold = 64 << 20;

  std::string http = "127.0.0.1:7471";  // Empty for none.
  // True unless --http was given. Failing to bind the default port is then only a warning, so that
  // several daemons can run on one machine without each being given an HTTP port.
  bool may_do_without_http = true;
  int parent = 0;  // A process id, or 0.
  std::string scratch_dir;

  std::string tokens;
  bool allow_anonymous = false;
  // The paths of the certificate, the key and optionally the client CA. Empty without TLS.
  std::vector<std::string> tls_files;
  std::string tensorflow_listen;
  Rights tensorflow_rights;

  int64_t memory_limit = 0;
  std::vector<std::pair<std::string, int64_t>> quotas;
  int64_t max_message_bytes = 0;
  int64_t max_resources = 1'000'000;
  int64_t max_waiters = 100'000;
  int64_t max_snapshots = 32;
  int64_t max_streams = 20'000;
  // Outlasts a trainer's long pause, such as for a checkpoint or a garbage collection.
  int64_t client_timeout_seconds = 120;

  std::string dataset_root;
  // Outlasts a night's pause of a training run.
  int64_t dataset_expiry_seconds = 24 * 3600;
  std::string checkpoint_root;
  std::string advertise;
  int64_t worker_count = 0;  // 0 means as many as are attached.
  // Outlasts the restart of a worker's pod.
  int64_t worker_timeout_seconds = 300;
  std::vector<std::string> allow_dial;
  cluster::Settings cluster;

  std::string log_level = "info";
  std::string log_format = "text";
  double slow_op_seconds = 1;
  bool verify = false;

  // The spare room: the memory that reads and deletions may use beyond the limit.
  int64_t spare_bytes() const { return std::min(4 * max_message_bytes, memory_limit / 4); }
  // The memory quota for bytes that gRPC has received but not yet handed to the daemon.
  int64_t grpc_bytes() const {
    return std::max({4 * max_message_bytes, memory_limit / 8, int64_t{32} << 20});
  }
};

// Parses the command line and the TENSORYARD_* environment variables. If it prints help, the
// version or an error, it returns the process's exit code instead.
std::variant<Options, int> ParseOptions(int argc, char** argv);

}  // namespace tensoryard
