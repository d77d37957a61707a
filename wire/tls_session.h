// TLS for a SocketCall, through OpenSSL, which gRPC also uses.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

struct ssl_ctx_st;
struct ssl_st;

namespace tensoryard {

// The certificates of one end, which its sessions share. Thread-safe.
class TlsContext {
 public:
  // All in PEM. A client without `authorities` trusts those that gRPC would. A server without them
  // asks no client for a certificate.
  struct Pem {
    std::string certificate;
    std::string key;
    std::string authorities;
  };

  // Both return null if OpenSSL refuses `pem`. The connection is then left to gRPC.
  static std::shared_ptr<const TlsContext> ForClient(const Pem& pem);
  static std::shared_ptr<const TlsContext> ForServer(const Pem& pem);

  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;
  ~TlsContext();

 private:
  friend class TlsSession;

  TlsContext();
  bool Load(const Pem& pem);

  ssl_ctx_st* const context_;
};

// One connection's encryption, on a non-blocking socket that it does not own. Any failure is
// UNAVAILABLE. Use it from one thread at a time.
class TlsSession {
 public:
  // Whether the bytes received so far on an accepted connection come from a client's TlsSession. It
  // only peeks, so the bytes stay unread.
  static bool IsOpening(int socket);

  // A client gives the `server_name` that the certificate must have, and a server gives none.
  TlsSession(const TlsContext& context, int socket, const std::string& server_name = "");
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  // Returns how many bytes it has put in `room`, which is 0 if none have arrived. It also advances
  // the handshake, so call Send afterwards. A client calls both to begin.
  absl::StatusOr<size_t> Receive(absl::Span<uint8_t> room);
  // Whether bytes have left the socket that Receive has not returned yet.
  bool has_received_more() const;

  // Returns how many bytes of `parts` it has taken. It takes none before the handshake has ended.
  absl::StatusOr<size_t> Send(absl::Span<const iovec> parts);
  bool is_established() const;
  // Whether encrypted bytes wait for room in the socket. Call Send when there is some.
  bool is_blocked() const;

 private:
  absl::Status Flush();

  const int socket_;
  ssl_st* const session_;
  size_t flushed_bytes_ = 0;  // How much of the session's output buffer the socket has taken.
};

}  // namespace tensoryard
