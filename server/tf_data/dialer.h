#pragma once

#include <string>
#include <vector>

#include "kernels/dataset/engine.h"

namespace tensoryard {

// Registers at another daemon or at TensorFlow's dispatcher, by the tf.data service's protocol.
class TfDataDialer final : public Dialer {
 public:
  // Each of `allowed` is HOST:PORT or HOST:*.
  explicit TfDataDialer(std::vector<std::string> allowed) : allowed_(std::move(allowed)) {}

  // Before any other call: where the daemon listens, or what it advertises.
  void AddOwnAddress(const std::string& address);

  bool IsOwnAddress(const std::string& address) const override;
  absl::Status CheckAllowed(const std::string& address) const override;
  void Register(Request request, Callback<absl::StatusOr<std::string>> done) override;

 private:
  const std::vector<std::string> allowed_;
  std::vector<std::string> own_;
};

}  // namespace tensoryard
