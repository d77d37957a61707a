#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/options.h"

namespace tensoryard {

// The resources and the doors onto them. It serves from Recover until it is destroyed.
class Daemon {
 public:
  // Takes the data folder and the port. Until Recover is done, health says NOT_SERVING.
  static absl::StatusOr<std::unique_ptr<Daemon>> Listen(const Options& options);

  // Gives calls a second to finish, cancels the rest, waits for ops that are running, and syncs.
  ~Daemon();

  absl::Status Recover();
  bool is_recovered() const;

  // Absolute.
  const std::string& data_dir() const;
  // HOST:PORT, with the port that was really bound.
  const std::string& address() const { return address_; }

 private:
  struct Parts;

  explicit Daemon(const Options& options);

  const std::unique_ptr<Parts> parts_;
  std::string address_;
};

}  // namespace tensoryard
