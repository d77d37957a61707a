#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/options.h"

namespace tensoryard {

// The resources and the doors onto them. It serves from Recover until it is destroyed.
class Daemon {
 public:
  // With the ports that were really bound. The last two are empty if there is none.
  struct Addresses {
    std::string grpc;
    std::string tensorflow;
    std::string page_url;
  };

  // Takes the data folder and the ports. Until Recover is done, health says NOT_SERVING.
  static absl::StatusOr<std::unique_ptr<Daemon>> Listen(const Options& options);

  // Ends the waits, gives other calls a second to finish, waits for ops that are running, and
  // syncs.
  ~Daemon();

  absl::Status Recover();
  bool is_recovered() const;

  // Absolute.
  const std::string& data_dir() const;
  const Addresses& addresses() const;

 private:
  class Impl;

  explicit Daemon(const Options& options);

  const std::unique_ptr<Impl> impl_;
};

}  // namespace tensoryard
