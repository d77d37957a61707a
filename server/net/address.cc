#include "server/net/address.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "tensor/status.h"
#include "wire/unix_socket.h"

namespace tensoryard {
namespace {

sockaddr_storage OwnAddressOf(int socket) {
  sockaddr_storage address = {};
  socklen_t size = sizeof(address);
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return address;
}

}  // namespace

std::string HostOf(const std::string& address) { return address.substr(0, address.rfind(':')); }

std::string WithPort(const std::string& address, int port) {
  return absl::StrCat(HostOf(address), ":", port);
}

bool HasPort(const std::string& address) {
  const std::string port = address.substr(std::min(HostOf(address).size() + 1, address.size()));
  return !port.empty() && std::ranges::all_of(port, absl::ascii_isdigit);
}

bool IsListed(const std::string& address, const std::vector<std::string>& list) {
  return HasPort(address) && std::ranges::any_of(list, [&](const std::string& listed) {
           return absl::EqualsIgnoreCase(listed, address) ||
                  absl::EqualsIgnoreCase(listed, HostOf(address) + ":*");
         });
}

bool IsWildcard(const std::string& address) {
  return HostOf(address) == "0.0.0.0" || HostOf(address) == "[::]";
}

std::vector<sockaddr_storage> Resolve(const std::string& address) {
  const std::string host(absl::StripSuffix(absl::StripPrefix(HostOf(address), "["), "]"));
  const std::string port = address.substr(address.rfind(':') + 1);
  const addrinfo wanted = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), port.c_str(), &wanted, &first) != 0) return {};
  std::vector<sockaddr_storage> found;
  for (const addrinfo* next = first; next != nullptr; next = next->ai_next) {
    std::memcpy(&found.emplace_back(), next->ai_addr, next->ai_addrlen);
  }
  freeaddrinfo(first);
  std::ranges::stable_sort(found, {}, &sockaddr_storage::ss_family);
  return found;
}

std::string NumericHost(const sockaddr_storage& address) {
  char host[NI_MAXHOST] = {};
  getnameinfo(reinterpret_cast<const sockaddr*>(&address), sizeof(address), host, sizeof(host),
              nullptr, 0, NI_NUMERICHOST);
  return address.ss_family == AF_INET6 ? absl::StrCat("[", host, "]") : host;
}

std::string PeerOf(int socket) {
  sockaddr_storage address = {};
  socklen_t size = sizeof(address);
  if (getpeername(socket, reinterpret_cast<sockaddr*>(&address), &size) != 0) return "";
  if (address.ss_family == AF_UNIX) {
    const sockaddr_storage own = OwnAddressOf(socket);
    return reinterpret_cast<const sockaddr_un&>(own).sun_path[0] != '\0' ? kUnixPeer : "";
  }
  const std::string numeric = NumericHost(address);
  absl::string_view host = numeric;
  if (absl::ConsumePrefix(&host, "[::ffff:")) host.remove_suffix(1);
  // The port is at the same place in both families.
  return absl::StrCat(host, ":", ntohs(reinterpret_cast<const sockaddr_in&>(address).sin_port));
}

std::string DescribePeer(int socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  // The id is 0 on other sockets, and for a process of another PID namespace.
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid > 0 ? absl::StrCat("process ", peer.pid) : PeerOf(socket);
}

bool IsUnixSocket(int socket) { return OwnAddressOf(socket).ss_family == AF_UNIX; }

bool IsPeerOnThisHost(int socket) {
  sockaddr_storage peer = {};
  socklen_t size = sizeof(peer);
  if (getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size) != 0) return false;
  return peer.ss_family == AF_UNIX || NumericHost(peer) == NumericHost(OwnAddressOf(socket)) ||
         IsLoopback(PeerOf(socket));
}

void ShutDownBlockedConnections(const std::set<std::string>& peers) {
  std::error_code ignored;
  for (const auto& open : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int socket = std::stoi(open.path().filename());
    if (!peers.contains(PeerOf(socket))) continue;
    // The owner may close the socket, and its number may be reused. A duplicate cannot change.
    pollfd duplicate = {.fd = fcntl(socket, F_DUPFD_CLOEXEC, 0), .events = POLLOUT};
    if (peers.contains(PeerOf(duplicate.fd)) && poll(&duplicate, 1, 0) == 0)
      shutdown(duplicate.fd, SHUT_RDWR);
    close(duplicate.fd);
  }
}

bool IsLoopback(const std::string& address) {
  if (UnixPathOf(address)) return true;
  const std::vector<sockaddr_storage> all = Resolve(address);
  return !all.empty() && std::ranges::all_of(all, [](const sockaddr_storage& each) {
    if (each.ss_family == AF_INET6) {
      return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6&>(each).sin6_addr) != 0;
    }
    return ntohl(reinterpret_cast<const sockaddr_in&>(each).sin_addr.s_addr) >> 24 ==
           IN_LOOPBACKNET;
  });
}

absl::Status CannotListen(const std::string& address, const std::string& flag) {
  if (UnixPathOf(address)) {
    return Error(absl::StatusCode::kUnavailable,
                 "cannot listen on %s: the path is in use, or its folder is missing or read-only; "
                 "choose another with %s",
                 address, flag);
  }
  return Error(absl::StatusCode::kUnavailable,
               "cannot listen on %s: the port is already in use, or the address is not this "
               "machine's; choose another with %s",
               address, flag);
}

}  // namespace tensoryard
