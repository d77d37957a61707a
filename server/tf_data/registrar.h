// Outgoing calls of the tf.data service's protocol.
#pragma once

#include <string>
#include <vector>

#include "kernels/dataset/engine.h"

namespace tensoryard {

// Registers a dataset at another daemon or at a TensorFlow dispatcher on a client's behalf.
// CheckAllowed accepts only the addresses of --allow-dial.
class TfDataRegistrar final : public RemoteRegistrar {
 public:
  // Each of `allowed` is HOST:PORT or HOST:*.
  explicit TfDataRegistrar(std::vector<std::string> allowed) : allowed_(std::move(allowed)) {}

  // Records an address at which this daemon listens, or which it advertises. Not thread-safe: call
  // it during startup, before the other methods.
  void AddOwnAddress(const std::string& address);

  bool IsOwnAddress(const std::string& address) const override;
  absl::Status CheckAllowed(const std::string& address) const override;
  void Register(Request request, Callback<absl::StatusOr<std::string>> done) override;

 private:
  const std::vector<std::string> allowed_;
  std::vector<std::string> own_;
};

}  // namespace tensoryard
