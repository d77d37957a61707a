#include "wire/unix_socket.h"

#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "absl/strings/strip.h"

namespace tensoryard {
namespace {

// A message of one buffer, with room for one file.
struct MessageWithFile {
  MessageWithFile(const char* bytes, size_t count) : part{const_cast<char*>(bytes), count} {}

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {.msg_iov = &part,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

std::optional<SocketAddress> SocketAddress::OfPath(absl::string_view path) {
  SocketAddress address;
  auto& place = reinterpret_cast<sockaddr_un&>(address.storage);
  if (path.empty() || path.size() >= sizeof(place.sun_path)) return std::nullopt;
  place.sun_family = AF_UNIX;
  path.copy(place.sun_path, path.size());
  address.size = offsetof(sockaddr_un, sun_path) + path.size();
  return address;
}

std::optional<std::string> UnixPathOf(absl::string_view address) {
  if (!absl::ConsumePrefix(&address, "unix:")) return std::nullopt;
  return std::string(absl::StripPrefix(address, "//"));
}

bool SendWithFile(int socket, absl::string_view bytes, int file) {
  MessageWithFile message(bytes.data(), bytes.size());
  auto* rights = reinterpret_cast<cmsghdr*>(message.control.data());
  rights->cmsg_len = CMSG_LEN(sizeof(file));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  return sendmsg(socket, &message.header, MSG_NOSIGNAL | MSG_DONTWAIT) == std::ssize(bytes);
}

int ReceiveWithFile(int socket, std::string& bytes) {
  MessageWithFile message(bytes.data(), bytes.size());
  const ssize_t count = recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  const cmsghdr* rights = count > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return -1;
  int file = -1;
  std::memcpy(&file, CMSG_DATA(rights), sizeof(file));
  if (count == std::ssize(bytes)) return file;
  close(file);
  return -1;
}

}  // namespace tensoryard
