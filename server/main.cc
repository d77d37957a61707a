#include <csignal>
#include <cstdio>
#include <cstring>

#include "absl/synchronization/mutex.h"
#include "server/daemon.h"
#include "server/logging.h"
#include "server/options.h"
#include "spdlog/spdlog.h"
#include "tensor/memory.h"
#include "tensor/text.h"
#include "tensor/version.h"

int main(int argc, char** argv) {
  const auto parsed = tensoryard::ParseOptions(argc, argv);
  if (const int* exit_code = std::get_if<int>(&parsed)) return *exit_code;
  const auto& options = std::get<tensoryard::Options>(parsed);
  tensoryard::SetUpLogging(options.log_level);

  // Debian's Abseil has its debug checks on, and they cost gRPC a global lock on every mutex.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  tensoryard::KeepMessageBuffersWarm();

  // Blocked before any thread starts, so that only sigwait below receives them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);

  auto daemon = tensoryard::Daemon::Start(options);
  if (!daemon.ok()) {
    spdlog::error("{}", std::string(daemon.status().message()));
    return 1;
  }
  spdlog::info("version {}, memory limit {}, message limit {}; state is kept in memory only",
               tensoryard::kVersion, tensoryard::FormatBytes(options.memory_limit),
               tensoryard::FormatBytes(options.max_message_bytes));
  // On stdout, apart from the log, for scripts that wait for the port.
  std::printf("tensoryard-server listening on %s\n", (*daemon)->address().c_str());
  std::fflush(stdout);

  int received = 0;
  sigwait(&stop_signals, &received);
  spdlog::info("stopping on SIG{}", sigabbrev_np(received));
  daemon->reset();
  spdlog::info("stopped");
  return 0;
}
