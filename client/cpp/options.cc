#include "client/cpp/options.h"

#include <cstdlib>
#include <set>

#include "absl/strings/ascii.h"

namespace tensoryard::client {

Credentials Credentials::FromEnvironment() {
  const auto get = [](const std::string& name) -> std::string {
    return std::string(absl::NullSafeStringView(std::getenv(("TENSORYARD_" + name).c_str())));
  };
  const std::set<std::string> off = {"", "0", "false", "no", "off"};
  return {get("TOKEN"),      !off.contains(absl::AsciiStrToLower(get("TLS"))),
          get("CA_CERT"),    get("CLIENT_CERT"),
          get("CLIENT_KEY"), get("SERVER_NAME")};
}

}  // namespace tensoryard::client
