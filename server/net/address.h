// Parses, resolves and classifies addresses of the form HOST:PORT or unix:PATH, and finds
// connections by them.
#pragma once

#include <sys/socket.h>

#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace tensoryard {

std::string HostOf(const std::string& address);
std::string WithPort(const std::string& address, int port);

bool HasPort(const std::string& address);
// Whether `address` matches an entry of `list`, each HOST:PORT or HOST:*. Resolves no names.
bool IsListed(const std::string& address, const std::vector<std::string>& list);

// Whether the host is 0.0.0.0 or [::], which stand for all of the machine's addresses.
bool IsWildcard(const std::string& address);

// Returns the host's IP addresses, IPv4 first, or none if it is unknown. May block on DNS.
std::vector<sockaddr_storage> Resolve(const std::string& address);

// Returns the IP address as text, in brackets if it is IPv6.
std::string NumericHost(const sockaddr_storage& address);

// Returns the HOST:PORT at the other end of `socket`, with an IPv4 host written as one even on an
// IPv6 socket. It is kUnixPeer for a connection that was accepted at a path, and empty for anything
// else.
std::string PeerOf(int socket);
inline constexpr char kUnixPeer[] = "unix:";
// Names the other end of `socket` for people: "process PID" on a Unix socket, and else as PeerOf.
std::string DescribePeer(int socket);

bool IsUnixSocket(int socket);
// Whether the connection comes from this host, as far as its addresses show.
bool IsPeerOnThisHost(int socket);

// Shuts down each of this process's connections to `peers` that has no room for another write. The
// connection's owner sees an error, and closes it as usual.
void ShutDownBlockedConnections(const std::set<std::string>& peers);

// Whether `address` is a Unix socket's, or resolves to loopback addresses only. May block on DNS.
bool IsLoopback(const std::string& address);

// Returns the error for failing to bind `address`, which came from the flag named `flag`.
absl::Status CannotListen(const std::string& address, const std::string& flag);

}  // namespace tensoryard
