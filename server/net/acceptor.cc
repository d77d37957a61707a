#include "server/net/acceptor.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <set>

#include "base/log.h"
#include "base/timer.h"
#include "server/net/address.h"
#include "wire/unix_socket.h"

namespace tensoryard {

namespace {

// Whether a new connection would still leave some descriptors for the data folder's files. The
// kernel hands out the lowest free number, so duplicating `any_open` shows how many are in use.
bool HasDescriptorForConnection(int any_open) {
  const int64_t limit = sysconf(_SC_OPEN_MAX);
  const int lowest_free = fcntl(any_open, F_DUPFD_CLOEXEC, 0);
  if (lowest_free < 0) return false;
  close(lowest_free);
  return lowest_free < limit - std::min<int64_t>(limit / 4, 256);
}

// Whether `path` is a socket on which nobody listens, as a daemon that was killed leaves it.
bool IsLeftOver(const std::string& path, const SocketAddress& address) {
  struct stat file = {};
  if (lstat(path.c_str(), &file) != 0 || !S_ISSOCK(file.st_mode)) return false;
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  const bool is_refused = connect(probe, address.get(), address.size) != 0 && errno == ECONNREFUSED;
  close(probe);
  return is_refused;
}

// Holds connections until their first bytes arrive, or for a second. For TCP, the kernel does that.
class SilentConnections {
 public:
  ~SilentConnections() {
    for (const Held& each : held_) close(each.socket);
  }

  void Add(int socket) { held_.push_back({socket, Now() + std::chrono::seconds(1)}); }

  // Blocks until one of `listening` has a connection, or a held one is due. Passes those to `take`.
  void Poll(const std::vector<int>& listening, const std::function<void(int)>& take) {
    std::vector<pollfd> watched;
    watched.reserve(held_.size() + listening.size());
    for (const Held& each : held_) watched.push_back({.fd = each.socket, .events = POLLIN});
    for (const int each : listening) watched.push_back({.fd = each, .events = POLLIN});
    poll(watched.data(), watched.size(), held_.empty() ? -1 : 100);
    const std::vector<Held> all = std::exchange(held_, {});
    for (size_t i = 0; i < all.size(); ++i)
      watched[i].revents != 0 || Now() > all[i].until ? take(all[i].socket)
                                                      : held_.push_back(all[i]);
  }

 private:
  struct Held {
    int socket;
    Instant until;
  };

  std::vector<Held> held_;
};

}  // namespace

std::unique_ptr<Acceptor> Acceptor::Bind(const std::string& address,
                                         std::chrono::milliseconds patience) {
  std::unique_ptr<Acceptor> acceptor(new Acceptor);
  if (const std::optional<std::string> path = UnixPathOf(address))
    return acceptor->AddUnixSocket(*path) ? std::move(acceptor) : nullptr;
  const bool is_wildcard = IsWildcard(address);
  std::vector<sockaddr_storage> places = Resolve(address);
  if (is_wildcard) {  // Either wildcard means IPv4 and IPv6. Try a dual-stack socket first.
    const std::string port = address.substr(address.rfind(':'));
    places = Resolve("[::]" + port);
    std::ranges::copy(Resolve("0.0.0.0" + port), std::back_inserter(places));
  }
  std::set<std::string> tried;
  for (const sockaddr_storage& place : places) {
    if (!tried.insert(NumericHost(place)).second) continue;
    const int error = acceptor->Listen(place, patience);
    // Fail if any of the host's addresses is taken: the daemon there would get some of our clients.
    if (error == EADDRINUSE) return nullptr;
    if (error == 0 && is_wildcard) break;
  }
  return acceptor->sockets_.empty() ? nullptr : std::move(acceptor);
}

Acceptor::~Acceptor() {
  thread_.request_stop();
  for (const int each : sockets_) shutdown(each, SHUT_RDWR);  // Wakes the thread from poll.
  thread_ = {};
  if (!file_.empty()) unlink(file_.c_str());
  for (const int each : sockets_) close(each);
}

bool Acceptor::AddUnixSocket(const std::string& path) {
  const std::optional<SocketAddress> address = SocketAddress::OfPath(path);
  if (!address) return false;
  const bool is_file = path[0] != '\0';
  if (is_file && IsLeftOver(path, *address)) unlink(path.c_str());
  const int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (bind(opened, address->get(), address->size) != 0 || listen(opened, INT_MAX) != 0) {
    close(opened);
    return false;
  }
  sockets_.push_back(opened);
  if (!is_file) return true;
  file_ = path;
  // As at a loopback port, any user may connect. The folder's permissions can keep some out.
  chmod(path.c_str(), 0666);
  return true;
}

void Acceptor::Start(std::function<void(int)> take) {
  thread_ = std::jthread(
      [this, take = std::move(take)](const std::stop_token& stop) { Accept(stop, take); });
}

int Acceptor::Listen(sockaddr_storage address, std::chrono::milliseconds patience) {
  const int opened = socket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (opened < 0) return errno;
  const auto set = [opened](int level, int name, int value) {
    setsockopt(opened, level, name, &value, sizeof(value));
  };
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.ss_family == AF_INET6) set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  set(IPPROTO_TCP, TCP_DEFER_ACCEPT, 1);
  // Connections inherit these.
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(patience.count()));

  in_port_t& port = address.ss_family == AF_INET6
                        ? reinterpret_cast<sockaddr_in6&>(address).sin6_port
                        : reinterpret_cast<sockaddr_in&>(address).sin_port;
  if (port == 0) port = htons(port_);
  auto* place = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  // The system caps the backlog.
  if (bind(opened, place, size) != 0 || listen(opened, INT_MAX) != 0 ||
      getsockname(opened, place, &size) != 0) {
    const int error = errno;
    close(opened);
    return error;
  }
  port_ = ntohs(port);
  sockets_.push_back(opened);
  return 0;
}

void Acceptor::Accept(const std::stop_token& stop, const std::function<void(int)>& take) const {
  SilentConnections silent;
  for (std::chrono::steady_clock::time_point next_warning; !stop.stop_requested();) {
    silent.Poll(sockets_, take);
    if (!HasDescriptorForConnection(sockets_.front())) {
      if (const auto now = std::chrono::steady_clock::now(); now >= next_warning) {
        LogWarning(
            "new connections wait, since the daemon is short of file descriptors; raise its "
            "`ulimit -n`");
        next_warning = now + std::chrono::minutes(1);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      continue;
    }
    for (const int each : sockets_) {
      const int accepted = accept4(each, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (accepted >= 0) {
        IsUnixSocket(accepted) ? silent.Add(accepted) : take(accepted);
      } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
        std::this_thread::sleep_for(std::chrono::milliseconds(50));  // The connection stays queued.
      }
    }
  }
}

}  // namespace tensoryard
