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
  std::string address;  // The address that other daemons call. Empty means the listening address.
  // A failover takes this long, plus a second or two. With a shorter lease, a shorter pause of etcd
  // stops the daemon from serving.
  int64_t lease_seconds = 5;
  // False for asynchronous replication.
  bool waits_for_standbys = true;
  int64_t buffer_bytes = 0;
  // --restore-etcd: the version number of the saved state to give etcd if it lacks that state, or
  // 0.
  int64_t restored_number = 0;

  Tls etcd_tls;
  std::string etcd_login_file;
  Tls peer_tls;
  std::string peer_token_file;
};

}  // namespace tensoryard::cluster
