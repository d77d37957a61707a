// Addresses of the form HOST:PORT.
#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace tensoryard {

std::string HostOf(const std::string& address);
std::string WithPort(const std::string& address, int port);

bool HasPort(const std::string& address);
// Each of `list` is HOST:PORT or HOST:*. No name is resolved.
bool IsListed(const std::string& address, const std::vector<std::string>& list);

// Whether it stands for all of the machine's addresses.
bool IsWildcard(const std::string& address);

// Those of IPv4 first. None if the host is unknown.
std::vector<sockaddr_storage> Resolve(const std::string& address);

// With brackets around one of IPv6.
std::string NumericHost(const sockaddr_storage& address);

// Whether it can be reached from this machine alone.
bool IsLoopback(const std::string& address);

// The error of a server that could not bind what `flag` gave.
absl::Status CannotListen(const std::string& address, const std::string& flag);

}  // namespace tensoryard
