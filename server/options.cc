#include "server/options.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "base/version.h"
#include "resources/names.h"
#include "server/machine.h"
#include "server/net/address.h"
#include "wire/unix_socket.h"

namespace tensoryard {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kLargestSize = int64_t{1} << 60;

std::string CheckAddress(const std::string& address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (address.find(':') != colon && !address.starts_with('['))
    return "expected HOST:PORT, with an IPv6 address in brackets, got " + Quote(address);
  if (colon != std::string::npos && colon > 0 &&
      absl::SimpleAtoi(address.substr(colon + 1), &port) && port <= UINT16_MAX) {
    return "";
  }
  return "expected HOST:PORT, got " + Quote(address);
}

// Rejects an empty path. Treating it as an absent flag would silently turn off tokens or TLS.
std::string CheckPath(const std::string& path) { return path.empty() ? "expected a path" : ""; }

// Checks a cluster's or a shard's name. These names appear in etcd keys, positions and host names.
std::string CheckLabel(const std::string& name) {
  const auto is_allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  if (!name.empty() && name.size() <= 63 && std::ranges::all_of(name, is_allowed)) return "";
  return "expected 1 to 63 letters, digits and \"._-\", got " + Quote(name);
}

// Turns "1.5GiB" into its bytes. CLI11 knows the units, but takes no fraction.
CLI::Validator Size(int64_t most) {
  const auto convert = [=](std::string& text) -> std::string {
    const size_t split = std::min(text.find_first_not_of(" +.0123456789"), text.size());
    std::string unit = "1" + text.substr(split);
    double number = 0;
    double factor = 0;
    if (!absl::SimpleAtod(text.substr(0, split), &number) ||
        !CLI::AsSizeValue(/*kb_is_1000=*/true)(unit).empty() || !absl::SimpleAtod(unit, &factor) ||
        number * factor < kMiB || number * factor > static_cast<double>(most)) {
      return absl::StrFormat("expected a size from %s to %s, such as 512MiB, got %s",
                             FormatBytes(kMiB), FormatBytes(most), Quote(text));
    }
    text = std::to_string(static_cast<int64_t>(number * factor));
    return "";
  };
  return {convert, ""};
}

// Leaves room for memory that the limit does not count, such as buffers: half of a small machine,
// and a quarter plus 1 GiB of a machine with more than 4 GiB.
int64_t DefaultMemoryLimit() {
  const int64_t available = AvailableMemory();
  return std::max(available / 2, available / 4 * 3 - 1024 * kMiB);
}

class Flags {
 public:
  Flags() {
    app_.footer(
        "Each flag can also be set in the environment, for example TENSORYARD_LISTEN.\n"
        "One with \"...\" takes a list, with commas between.");
    app_.set_version_flag("--version", kVersion);
    AddServing();
    AddStorage();
    AddAccess();
    AddLimits();
    AddDatasets();
    AddCluster();
    AddLogging();
  }

  std::variant<Options, int> Parse(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
      Complete();
      if (!options_.verify) CheckExposure();
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : 2;
    }
    return options_;
  }

 private:
  CLI::Option* Name(CLI::Option* option) const {
    const std::string flag = option->get_single_name();
    return option->group(group_)->envname(
        "TENSORYARD_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag, {{"-", "_"}})));
  }
  template <typename T>
  CLI::Option* Add(const std::string& flag, T& value, const std::string& type,
                   const std::string& help) {
    return Name(app_.add_option("--" + flag, value, help))
        ->type_name(type)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }
  CLI::Option* AddList(const std::string& flag, StringList& values, const std::string& type,
                       const std::string& help) {
    return Add(flag, values, type, help)
        ->delimiter(',')
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  }
  void AddCount(const std::string& flag, int64_t& value, const std::string& type,
                const std::string& help) {
    Add(flag, value, type, help)
        ->check(CLI::Range(1, 1'000'000'000).description(""))
        ->capture_default_str();
  }
  void AddChoice(const std::string& flag, std::string& value, const StringList& choices,
                 const std::string& help) {
    Add(flag, value, absl::StrJoin(choices, "|"), help)
        ->transform(CLI::IsMember(choices, CLI::ignore_case).description(""))
        ->capture_default_str();
  }

  void AddServing() {
    group_ = "Serving";
    Add("listen", options_.listen, "HOST:PORT|unix:PATH",
        "Where to serve gRPC; port 0 picks a free one")
        ->check([](const std::string& text) -> std::string {
          const std::optional<std::string> path = UnixPathOf(text);
          if (!path) return CheckAddress(text);
          return SocketAddress::OfPath(*path)
                     ? ""
                     : "expected a path of 1 to 107 bytes, got " + Quote(*path);
        })
        ->capture_default_str();
    AddChoice("shared-memory", shared_memory_, {"on", "off"},
              "Whether clients on this host may send requests through shared memory");
    Add("http", options_.http, "HOST:PORT|off",
        "Where to serve the status page, metrics and health checks")
        ->check([](const std::string& text) {
          return absl::EqualsIgnoreCase(text, "off") ? "" : CheckAddress(text);
        })
        ->capture_default_str();
    auto* parent = Add("parent", options_.parent, "PID",
                       "The process that has started the daemon; it stops when that one ends")
                       ->check(CLI::Range(1, INT32_MAX).description(""));
    Add("scratch-dir", options_.scratch_dir, "DIR",
        "A folder to delete, with all in it, once the parent has ended")
        ->check(CLI::Validator(CLI::ExistingDirectory).description(""))
        ->needs(parent);
  }

  void AddStorage() {
    group_ = "Storage";
    Add("data-dir", options_.data_dir, "DIR", "Where to keep the journal and checkpoints")
        ->check([](const std::string& path) { return path.empty() ? "expected a folder" : ""; })
        ->capture_default_str();
    AddChoice("durability", durability_, {"memory", "journal", "sync"},
              "For containers that have none of their own");
    Add("checkpoint-threshold", options_.checkpoint_threshold, "SIZE",
        "How much of the folder must be outdated before a busy daemon takes a checkpoint")
        ->transform(Size(kLargestSize))
        ->default_str("64MiB");
    Name(app_.add_flag("--verify", options_.verify,
                       "Check the data folder without changing it, and exit"));
  }

  void AddAccess() {
    group_ = "Access";
    Add("tokens", options_.tokens, "FILE",
        "Lines of NAME TOKEN RIGHT:CONTAINER...; read again when it changes")
        ->check(CheckPath);
    Name(app_.add_flag(
        "--allow-anonymous", options_.allow_anonymous,
        "Listen beyond loopback without tokens; whoever can connect may do everything"));
    auto* certificate = Add("tls-cert", tls_[0], "FILE", "The daemon's certificate chain, in PEM")
                            ->check(CheckPath);
    auto* key =
        Add("tls-key", tls_[1], "FILE", "Its private key")->check(CheckPath)->needs(certificate);
    certificate->needs(key);
    Add("tls-client-ca", tls_[2], "FILE",
        "Require of clients a certificate that one of these has signed")
        ->check(CheckPath)
        ->needs(certificate);
    auto* listen = Add("tensorflow-listen", options_.tensorflow_listen, "HOST:PORT",
                       "Serve TensorFlow's clients here alone, without TLS or tokens")
                       ->check(CheckAddress);
    listen->needs(AddList("tensorflow-rights", tensorflow_rights_, "RIGHT:CONTAINER",
                          "What they may do there, such as write:default")
                      ->needs(listen));
  }

  void AddLimits() {
    group_ = "Limits";
    Add("memory-limit", options_.memory_limit, "SIZE",
        "For resources and requests, such as 4GiB; by default a share of the cgroup's or the "
        "machine's memory")
        ->transform(Size(kLargestSize));
    AddList("quota", quotas_, "CONTAINER=SIZE",
            "The most that a container may take of it, or all that start with PREFIX*");
    Add("max-message-size", options_.max_message_bytes, "SIZE",
        "The largest request or reply; by default 1/16 of the memory limit, and at most 256MiB")
        ->transform(Size(1024 * kMiB));
    AddCount("max-resources", options_.max_resources, "COUNT", "In all containers");
    AddCount("max-waiters", options_.max_waiters, "COUNT", "Ops that wait at once");
    AddCount("max-snapshots", options_.max_snapshots, "COUNT", "Of each container");
    AddCount("max-streams", options_.max_streams, "COUNT",
             "Streams, scopes and Execute calls that are open at once");
    Add("client-timeout", options_.client_timeout_seconds, "SECONDS",
        "How long a client may answer no ping, or leave a reply unread")
        ->check(CLI::Range(2, 86400).description(""))
        ->capture_default_str();
  }

  void AddDatasets() {
    group_ = "Datasets and TensorFlow";
    Add("dataset-root", options_.dataset_root, "DIR",
        "The folder under which pipelines and vocabularies may be read from files; without it, "
        "none")
        ->check(CLI::Validator(CLI::ExistingDirectory).description(""));
    AddCount("dataset-expiry", options_.dataset_expiry_seconds, "SECONDS",
             "How long a dataset with a generated name stays unused before it goes");
    Add("checkpoint-root", options_.checkpoint_root, "DIR",
        "The folder under which TensorFlow's programs may have the daemon save and restore their "
        "checkpoints")
        ->check(CLI::Validator(CLI::ExistingDirectory).description(""));
    Add("worker-count", options_.worker_count, "COUNT",
        "The tf.data workers that static sharding waits for; by default it takes those attached")
        ->check(CLI::Range(1, 4096).description(""));
    AddCount("worker-timeout", options_.worker_timeout_seconds, "SECONDS",
             "How long a tf.data worker may be silent before an epoch that needs it fails");
    Add("advertise", options_.advertise, "HOST:PORT",
        "The address at which TensorFlow's clients reach the daemon; by default where it listens")
        ->check(CheckAddress);
    AddList(
        "allow-dial", options_.allow_dial, "HOST:PORT",
        "Servers at which clients may have the daemon register datasets, and TensorFlow's tasks "
        "and workers on other hosts than the caller's; PORT may be *")
        ->check([](const std::string& address) {
          return CheckAddress(absl::StrReplaceAll(address, {{":*", ":0"}}));
        });
  }

  void AddCluster() {
    group_ = "Cluster";
    cluster::Settings& cluster = options_.cluster;
    auto* etcd =
        AddList("etcd", cluster.etcd, "HOST:PORT",
                "Join a cluster that this etcd coordinates; https:// before each is for TLS");
    const auto add = [&](const std::string& flag, auto& value, const std::string& type,
                         const std::string& help) {
      return Add(flag, value, type, help)->needs(etcd);
    };
    etcd->needs(
        add("shard", cluster.shard, "NAME", "Daemons with one name are a primary and its standbys")
            ->check(CheckLabel));
    add("cluster", cluster.name, "NAME", "Tells apart the clusters that share an etcd")
        ->check(CheckLabel)
        ->capture_default_str();
    add("peer-address", cluster.address, "HOST:PORT",
        "Where other daemons and clients reach --listen; by default that, or the host's name")
        ->check(CheckAddress);
    AddChoice("replication", replication_, {"sync", "async"},
              "Whether a write waits for the standbys that are in sync; with async, a failover can "
              "lose writes");
    add("etcd-lease", cluster.lease_seconds, "SECONDS",
        "How long a daemon may be silent before it is replaced")
        ->check(CLI::Range(2, 600).description(""))
        ->capture_default_str();
    add("replication-buffer", cluster.buffer_bytes, "SIZE",
        "For the writes that come while a standby or a move copies; by default 1/8 of the memory "
        "limit")
        ->transform(Size(kLargestSize));
    add("restore-etcd", cluster.restored_number, "NUMBER",
        "Give an etcd that has lost the cluster's keys this daemon's state, which has that number");
    add("peer-token-file", cluster.peer_token_file, "FILE",
        "A token with admin:*, to show the other daemons")
        ->check(CheckPath);
    add("peer-ca", cluster.peer_tls.authorities, "FILE",
        "The authority that has signed their --tls-cert; by default --tls-client-ca, or else the "
        "system's")
        ->check(CheckPath);
    add("peer-server-name", cluster.peer_tls.server_name, "NAME",
        "The name in their certificates, if that is not the host of their --peer-address");
    add("etcd-login-file", cluster.etcd_login_file, "FILE", "USER:PASSWORD, for etcd")
        ->check(CheckPath);
    add("etcd-ca", cluster.etcd_tls.authorities, "FILE",
        "The authority that has signed etcd's certificate; it turns TLS on")
        ->check(CheckPath);
    auto* certificate = add("etcd-cert", cluster.etcd_tls.certificate, "FILE",
                            "The certificate that the daemon shows etcd")
                            ->check(CheckPath);
    certificate->needs(add("etcd-key", cluster.etcd_tls.key, "FILE", "Its private key")
                           ->check(CheckPath)
                           ->needs(certificate));
  }

  void CompleteCluster() {
    cluster::Settings& cluster = options_.cluster;
    if (app_.count("--replication") > 0 && !cluster.is_on())
      throw CLI::RequiresError("--replication", "--etcd");
    if (cluster.is_on() && UnixPathOf(options_.listen))
      throw CLI::ValidationError("--listen", "a daemon in a cluster needs HOST:PORT");
    cluster.waits_for_standbys = replication_ == "sync";
    if (cluster.buffer_bytes == 0) cluster.buffer_bytes = options_.memory_limit / 8;
    for (std::string& endpoint : cluster.etcd) {
      absl::string_view address = absl::StripSuffix(absl::StripAsciiWhitespace(endpoint), "/");
      cluster.etcd_tls.is_on |= absl::ConsumePrefix(&address, "https://");
      endpoint = std::string(absl::StripPrefix(address, "http://"));
      if (const std::string error = CheckAddress(endpoint); !error.empty())
        throw CLI::ValidationError("--etcd", error);
    }
    cluster::Settings::Tls& peers = cluster.peer_tls;
    if (tls_[0].empty() && !(peers.authorities + peers.server_name).empty())
      throw CLI::RequiresError("--peer-ca or --peer-server-name", "--tls-cert");
    peers = {!tls_[0].empty(), peers.authorities.empty() ? tls_[2] : peers.authorities, tls_[0],
             tls_[1], peers.server_name};
    if (cluster.is_on() && !options_.tokens.empty() && cluster.peer_token_file.empty())
      throw CLI::RequiresError("--tokens with --etcd", "--peer-token-file");
  }

  void AddLogging() {
    group_ = "Logging";
    AddChoice("log-level", options_.log_level, {"debug", "info", "warning", "error"},
              "debug also logs every failed gRPC request");
    AddChoice("log-format", options_.log_format, {"text", "json"}, "json is one object a line");
    Add("slow-op-threshold", options_.slow_op_seconds, "SECONDS",
        "Log the ops that take this long; 0 logs none")
        ->check(CLI::Range(0.0, 1e6).description(""))
        ->capture_default_str();
  }

  void AddQuota(const std::string& text) {
    auto [pattern, size] =
        std::pair<std::string, std::string>(absl::StrSplit(text, absl::MaxSplits('=', 1)));
    absl::StripAsciiWhitespace(&pattern);
    if (!IsContainerPattern(pattern) || size.empty()) {
      throw CLI::ValidationError("--quota",
                                 "expected CONTAINER=SIZE or PREFIX*=SIZE, got " + Quote(text));
    }
    std::string error = Size(kLargestSize)(size);
    if (std::ranges::count(options_.quotas, pattern,
                           [](const auto& quota) { return quota.first; }) > 0)
      error = "it is given twice";
    if (!error.empty()) throw CLI::ValidationError("--quota " + pattern, error);
    options_.quotas.emplace_back(pattern, std::stoll(size));
  }

  void Complete() {
    // CLI11 ignores an empty variable, which a deployment template with a missing value produces.
    // Reject it, since ignoring one of these would turn off a safeguard.
    for (const char* name : {"TENSORYARD_TOKENS", "TENSORYARD_TLS_CERT", "TENSORYARD_TLS_CLIENT_CA",
                             "TENSORYARD_ETCD_CA", "TENSORYARD_PEER_CA"}) {
      if (const char* path = std::getenv(name); path != nullptr && *path == '\0')
        throw CLI::ValidationError(name, CheckPath(path));
    }
    options_.durability = DurabilityFromName(durability_).value();
    options_.shares_memory = shared_memory_ == "on";
    options_.may_do_without_http = app_.count("--http") == 0;
    if (absl::EqualsIgnoreCase(options_.http, "off")) options_.http.clear();
    std::ranges::copy_if(tls_, std::back_inserter(options_.tls_files),
                         [](const std::string& path) { return !path.empty(); });
    for (const std::string& text : tensorflow_rights_) {
      const absl::Status added = options_.tensorflow_rights.Add(absl::StripAsciiWhitespace(text));
      if (!added.ok()) {
        throw CLI::ValidationError("--tensorflow-rights",
                                   std::string(added.message()) + ", got " + Quote(text));
      }
    }
    if (options_.tokens.empty()) options_.tensorflow_rights.folders = Folders::All().paths();
    for (const std::string& text : quotas_) AddQuota(text);
    if (options_.memory_limit == 0) options_.memory_limit = DefaultMemoryLimit();
    // 256 MiB holds about a million rows of 64 float32. Larger transfers go in pages.
    if (options_.max_message_bytes == 0)
      options_.max_message_bytes = std::clamp(options_.memory_limit / 16, kMiB, 256 * kMiB);
    CompleteCluster();
  }

  void CheckExposure() const {
    if (!options_.tokens.empty() || options_.allow_anonymous) return;
    for (const auto& [flag, address] :
         {std::pair("--listen", options_.listen), std::pair("--http", options_.http),
          std::pair("--tensorflow-listen", options_.tensorflow_listen)}) {
      if (address.empty() || IsLoopback(address)) continue;
      throw CLI::ValidationError(flag, Quote(address) +
                                           " is not a loopback address, so others could connect; "
                                           "give --tokens, or --allow-anonymous to let anyone in");
    }
  }

  CLI::App app_{"Holds the state that ML jobs share, and runs ops on them.", "tensoryard-server"};
  std::string group_;  // The --help section for the flags that are added next.
  Options options_;
  // Raw flag values, which Complete converts into options_.
  std::string durability_{DurabilityName(options_.durability)};
  std::string replication_ = "sync";
  std::string shared_memory_ = "on";
  std::array<std::string, 3> tls_;
  StringList tensorflow_rights_;
  StringList quotas_;
};

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv) { return Flags().Parse(argc, argv); }

}  // namespace tensoryard
