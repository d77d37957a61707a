// The daemon's TLS certificate, and gRPC credentials that follow its renewals.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/access/watched_files.h"
#include "wire/tls_session.h"

namespace grpc {
class ServerCredentials;
}

namespace tensoryard {

// The contents of the daemon's TLS files, in PEM.
struct TlsFiles {
  // `contents` holds the certificate, the key and optionally the client CA. Fails if one is
  // malformed, the key does not match the certificate, or the certificate has expired.
  static absl::StatusOr<TlsFiles> Parse(const std::vector<std::string>& contents);

  std::string certificate;
  std::string key;
  std::string client_ca;                      // If empty, clients need no certificate.
  std::shared_ptr<const TlsContext> context;  // For SocketCalls. May be null.
};

// Returns credentials that give each new connection the current version of `files`. Both `files`
// and the credentials must outlive the gRPC server.
std::shared_ptr<grpc::ServerCredentials> MakeTlsCredentials(const Watched<TlsFiles>& files);

}  // namespace tensoryard
