// Addresses of Unix sockets, and passing a file over one.
#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace tensoryard {

// An address for bind or connect.
struct SocketAddress {
  // Returns nullopt if `path` is empty or too long. A path that starts with a zero byte is an
  // *abstract* name, which is in no folder.
  static std::optional<SocketAddress> OfPath(absl::string_view path);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage = {};
  socklen_t size = 0;
};

// Returns PATH for "unix:PATH" or "unix://PATH", as gRPC spells them, and nullopt for the rest.
std::optional<std::string> UnixPathOf(absl::string_view address);

// Sends `bytes` and a duplicate of `file` at once, without blocking. Returns whether all was sent.
bool SendWithFile(int socket, absl::string_view bytes, int file);
// Fills `bytes` with what SendWithFile sent, and returns the file. Returns -1 if either is missing.
int ReceiveWithFile(int socket, std::string& bytes);

}  // namespace tensoryard
