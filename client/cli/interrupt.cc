#include "client/cli/interrupt.h"

#include <csignal>
#include <thread>

#include "client/cpp/internal/files.h"

namespace tensoryard::cli {

void CleanUpOnInterrupt() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction inherited = {};
    sigaction(number, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) sigaddset(&signals, number);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread([signals] {
    int received = 0;
    sigwait(&signals, &received);
    client::OutputFile::RemoveAllUncommitted();
    pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
    std::raise(received);
  }).detach();
}

}  // namespace tensoryard::cli
