#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "base/log.h"
#include "base/text.h"
#include "base/version.h"
#include "resources/durability/store.h"
#include "server/daemon.h"
#include "server/logging.h"
#include "server/machine.h"
#include "server/options.h"

namespace tensoryard {
namespace {

int Fail(const absl::Status& status) {
  LogError("%s", status.message());
  return 1;
}

int Verify(const Options& options) {
  const absl::StatusOr<int64_t> count = Store::Verify(options.data_dir);
  if (!count.ok()) return Fail(count.status());
  absl::PrintF("%s is sound, and holds %d %s\n", Printable(options.data_dir), *count,
               *count == 1 ? "resource" : "resources");
  return 0;
}

// Returns the signal that has come, or 0 once `parent`, if that is given, has ended.
// PR_SET_PDEATHSIG would also fire when only the thread that has started the daemon ends.
int WaitForStop(const sigset_t& signals, pid_t parent) {
  constexpr timespec kPeriod = {.tv_nsec = 200'000'000};
  while (parent == 0 || getppid() == parent) {
    const int received = sigtimedwait(&signals, nullptr, parent != 0 ? &kPeriod : nullptr);
    if (received > 0) return received;
  }
  return 0;
}

int Serve(const Options& options) {
  // Blocked before any thread starts, so that only WaitForStop receives them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  // Both signals would kill the daemon over a failed write, which it handles as an ordinary error.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // Operators send SIGHUP to reload, but the daemon notices changed files by itself.
  std::signal(SIGHUP, SIG_IGN);
  RaiseDescriptorLimit();
  // Other local users must not bypass the tokens by reading the data folder.
  umask(S_IRWXG | S_IRWXO);

  auto daemon = Daemon::Listen(options);
  if (!daemon.ok()) return Fail(daemon.status());
  const Daemon::Addresses addresses = (*daemon)->addresses();
  LogInfo(
      "version %s on %s (%s tokens, %s TLS), data folder %s, durability %s, memory limit %s, "
      "message limit %s",
      kVersion, addresses.grpc, options.tokens.empty() ? "without" : "with",
      options.tls_files.empty() ? "without" : "with", Printable((*daemon)->data_dir()),
      std::string(DurabilityName(options.durability)), FormatBytes(options.memory_limit),
      FormatBytes(options.max_message_bytes));

  if (const int64_t available = AvailableMemory(); options.memory_limit > available)
    LogWarning("the memory limit is over the %s that there is", FormatBytes(available));

  std::thread starter([&] {
    if (const absl::Status status = (*daemon)->Recover(); !status.ok()) _exit(Fail(status));
    // Printed to stdout, separately from the log, for scripts that wait for the daemon.
    std::printf("tensoryard-server listening on %s\n", addresses.grpc.c_str());
    if (!addresses.tensorflow.empty())
      std::printf("TensorFlow on %s\n", addresses.tensorflow.c_str());
    if (!addresses.page_url.empty()) std::printf("status page on %s\n", addresses.page_url.c_str());
    std::fflush(stdout);
  });
  const int received = WaitForStop(stop_signals, options.parent);
  LogInfo("stopping on %s",
          received != 0 ? std::string("SIG") + sigabbrev_np(received) : "its parent's end");
  const bool is_recovered = (*daemon)->is_recovered();
  if (is_recovered) {
    starter.join();
    daemon->reset();
  }
  std::error_code ignored;
  if (received == 0) std::filesystem::remove_all(options.scratch_dir, ignored);
  if (!is_recovered) _exit(0);  // Recovery can be cut off at any point.
  LogInfo("stopped");
  return 0;
}

}  // namespace
}  // namespace tensoryard

int main(int argc, char** argv) {
  const auto parsed = tensoryard::ParseOptions(argc, argv);
  if (const int* exit_code = std::get_if<int>(&parsed)) return *exit_code;
  const auto& options = std::get<tensoryard::Options>(parsed);
  tensoryard::SetUpLogging(options.log_level, options.log_format == "json");

  // Debian's Abseil has its debug checks on, and they cost gRPC a global lock on every mutex.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  tensoryard::TuneMalloc(options.memory_limit);
  return options.verify ? tensoryard::Verify(options) : tensoryard::Serve(options);
}
