#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace tensoryard::cluster {

// The daemon's flags that concern its cluster.
struct Settings {
  // Paths of PEM files, of which any may be empty.
  struct Tls {
    bool is_on = false;
    std::string authorities;
    std::string certificate;
    std::string key;
    std::string server_name;
  };

  bool is_on() const { return !etcd.empty(); }
  std::chrono::milliseconds lease() const { return std::chrono::seconds(lease_seconds); }

  std::vector<std::string> etcd;
  std::string name = "default";
  std::string shard;
  std::string address;  // Empty: where it listens.
  // A failover takes this long and a second or two. A shorter one ends sooner in a pause of etcd's.
  int64_t lease_seconds = 5;
  bool waits_for_standbys = true;
  int64_t buffer_bytes = 0;
  int64_t restored_number = 0;  // Of the saved state that etcd is to be given, if it lacks it.

  Tls etcd_tls;
  std::string etcd_login_file;
  Tls peer_tls;
  std::string peer_token_file;
};

}  // namespace tensoryard::cluster
