#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/access/watched_files.h"

namespace grpc {
class ServerCredentials;
}

namespace tensoryard {

// What the daemon needs for TLS, in PEM.
struct TlsFiles {
  // Of the first two members or all three. Fails unless the key is the certificate's.
  static absl::StatusOr<TlsFiles> Parse(const std::vector<std::string>& contents);

  std::string certificate;
  std::string key;
  std::string client_ca;  // If empty, clients need no certificate.
};

// Each new connection gets the files as they are then. Both they and the result must outlive the
// server.
std::shared_ptr<grpc::ServerCredentials> MakeTlsCredentials(const Watched<TlsFiles>& files);

}  // namespace tensoryard
