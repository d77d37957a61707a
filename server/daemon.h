// The top-level object of tensoryard-server.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/options.h"

namespace tensoryard {

// Owns the store and everything that serves it: the gRPC listeners, the HTTP server, the cluster
// membership and a housekeeping thread. A "door" is the set of services for one kind of client:
// native, tf.data, or TensorFlow's parameter server protocol.
//
// Startup has two steps. Listen binds the ports, so that health checks get an answer during a long
// recovery. Recover then loads the data, and the daemon serves until it is destroyed. Other threads
// may call the const methods while Recover runs.
class Daemon {
 public:
  // The addresses with the ports that were actually bound. `tensorflow` and `page_url` are empty if
  // the daemon does not serve them.
  struct Addresses {
    std::string grpc;
    std::string tensorflow;
    std::string page_url;
  };

  // Opens the data folder and binds the ports, or fails if either is unavailable. Health checks
  // report NOT_SERVING until Recover is done and, in a cluster, the daemon has caught up.
  static absl::StatusOr<std::unique_ptr<Daemon>> Listen(const Options& options);

  // Cancels waiting ops, gives other calls a second to finish, waits for running ops, and syncs the
  // journal.
  virtual ~Daemon() = default;

  // Loads the data folder, joins the cluster if there is one, and starts serving. Blocks. Call
  // once.
  virtual absl::Status Recover() = 0;
  virtual bool is_recovered() const = 0;

  // The absolute path of the data folder.
  virtual const std::string& data_dir() const = 0;
  virtual const Addresses& addresses() const = 0;
};

}  // namespace tensoryard
