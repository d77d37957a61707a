// How a client connects.
#pragma once

#include <string>

#include "absl/time/time.h"

namespace tensoryard::client {

// What is empty is not used. Any of the last four implies `tls`.
struct Credentials {
  // From TENSORYARD_TOKEN, TENSORYARD_TLS, TENSORYARD_CA_CERT and so on.
  static Credentials FromEnvironment();

  std::string token;
  bool tls = false;
  // Paths of PEM files. Without the first, the system's authorities must have signed the daemon's.
  std::string ca_cert;
  std::string client_cert;
  std::string client_key;
  // That the daemon's certificate must have, if it is not the address's host.
  std::string server_name;
};

struct ClientOptions {
  // For a call that is not given its own. absl::InfiniteDuration() is no limit. A call that
  // waits by its nature has only its own; for it this is how long a daemon that is down is waited
  // for.
  absl::Duration timeout = absl::Seconds(60);
  // Long enough for a daemon that is just starting, short enough to show a wrong address.
  absl::Duration connect_timeout = absl::Seconds(3);
  Credentials credentials = Credentials::FromEnvironment();
};

}  // namespace tensoryard::client
