// How a client connects.
#pragma once

#include <string>

#include "absl/time/time.h"

namespace tensoryard::client {

// The token and the TLS settings. Empty fields are not used. Setting `ca_cert`, `client_cert`,
// `client_key` or `server_name` implies `tls`.
struct Credentials {
  // From TENSORYARD_TOKEN, TENSORYARD_TLS, TENSORYARD_CA_CERT and so on.
  static Credentials FromEnvironment();

  std::string token;
  bool tls = false;
  // Paths of PEM files. Without `ca_cert`, the daemon's certificate must be signed by an authority
  // that the system trusts.
  std::string ca_cert;
  std::string client_cert;
  std::string client_key;
  // The name that the daemon's certificate must have, if it differs from the address's host.
  std::string server_name;
};

struct ClientOptions {
  // The timeout of a call whose CallOptions give none. absl::InfiniteDuration() means no limit. For
  // a call that waits by design, such as StagingMap::Take, this limits only how long the call waits
  // for a daemon that is down.
  absl::Duration timeout = absl::Seconds(60);
  // Long enough for a daemon that is just starting, short enough to show a wrong address.
  absl::Duration connect_timeout = absl::Seconds(3);
  Credentials credentials = Credentials::FromEnvironment();
};

}  // namespace tensoryard::client
