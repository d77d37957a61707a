#include "server/native/socket_streams.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/thread_pool.h"

namespace tensoryard {
namespace {

constexpr int64_t kBytesOfAConnection = 64 << 10;

}  // namespace

SocketStreams::SocketStreams(const Backend& backend, int64_t buffer_bytes,
                             std::chrono::milliseconds patience, const AreaDoor* areas)
    : buffers_(buffer_bytes),
      params_{backend, buffers_, patience, epoll_create1(EPOLL_CLOEXEC), areas},
      closing_(eventfd(0, EFD_CLOEXEC)) {
  epoll_event event = {.events = EPOLLIN, .data = {.fd = closing_}};
  // Without epoll, start no threads. Adopt then leaves every connection to gRPC.
  if (epoll_ctl(params_.epoll, EPOLL_CTL_ADD, closing_, &event) != 0) return;
  threads_.resize(MachineThreadCount());
  for (std::jthread& thread : threads_) thread = std::jthread([this] { Work(); });
}

SocketStreams::~SocketStreams() {
  for (const auto& call : All()) call->Drop();
  {
    std::unique_lock lock(mu_);
    one_has_ended_.wait(lock, [this] { return calls_.empty(); });
  }
  eventfd_write(closing_, 1);
  threads_.clear();
  close(closing_);
  close(params_.epoll);
}

bool SocketStreams::Adopt(int socket, const TlsContext* tls) {
  const bool wants_area = tls == nullptr && params_.areas != nullptr && AreaDoor::IsGreeted(socket);
  const bool is_call =
      tls != nullptr ? TlsSession::IsOpening(socket) : SocketCall::IsOpening(socket);
  if (threads_.empty() || !(wants_area || is_call)) return false;
  const std::lock_guard lock(mu_);
  if (std::ssize(calls_) >= buffers_.limit() / kBytesOfAConnection) return false;
  std::unique_ptr<DaemonArea> area = wants_area ? params_.areas->Answer(socket) : nullptr;
  epoll_event event = {.events = EPOLLIN | EPOLLONESHOT, .data = {.fd = socket}};
  if (wants_area && area == nullptr) {
    close(socket);
    return true;
  }
  if (epoll_ctl(params_.epoll, EPOLL_CTL_ADD, socket, &event) != 0) return false;
  calls_[socket] = std::make_shared<SocketExecute>(
      params_, socket, tls != nullptr ? std::make_unique<TlsSession>(*tls, socket) : nullptr,
      std::move(area));
  return true;
}

void SocketStreams::Sweep() {
  for (const auto& call : All()) call->CheckPulse();
}

void SocketStreams::AwaitEnd(std::chrono::system_clock::time_point deadline) {
  std::unique_lock lock(mu_);
  one_has_ended_.wait_until(lock, deadline, [this] { return calls_.empty(); });
}

std::vector<std::shared_ptr<SocketExecute>> SocketStreams::All() {
  const std::lock_guard lock(mu_);
  std::vector<std::shared_ptr<SocketExecute>> all;
  all.reserve(calls_.size());
  for (const auto& [socket, call] : calls_) all.push_back(call);
  return all;
}

// Each thread takes one event at a time, so that a slow request delays no event that an idle thread
// could handle.
void SocketStreams::Work() {
  for (epoll_event event = {};;) {
    if (epoll_wait(params_.epoll, &event, 1, -1) != 1) continue;
    const int socket = event.data.fd;
    if (socket == closing_) return;
    std::unique_lock lock(mu_);
    const auto found = calls_.find(socket);
    if (found == calls_.end()) continue;
    const std::shared_ptr<SocketExecute> call = found->second;
    lock.unlock();
    if (call->Step()) continue;
    const std::lock_guard ending(mu_);
    // `call` keeps the descriptor open, so no new connection can have reused it.
    calls_.erase(socket);
    one_has_ended_.notify_all();
  }
}

}  // namespace tensoryard
