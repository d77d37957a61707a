#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/options.h"

namespace tensoryard {

// The resources and the doors onto them. It serves from Start until it is destroyed.
class Daemon {
 public:
  // UNAVAILABLE if it cannot listen.
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(const Options& options);

  // Gives calls a second to finish, cancels the rest, and waits for ops that are running.
  ~Daemon();

  // HOST:PORT, with the port that was really bound.
  const std::string& address() const { return address_; }

 private:
  struct Parts;

  explicit Daemon(const Options& options);

  const std::unique_ptr<Parts> parts_;
  std::string address_;
};

}  // namespace tensoryard
