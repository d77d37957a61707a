// A test fixture with a real etcd, and members of a cluster that consist of this folder's classes.
#pragma once

#include <arpa/inet.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <list>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/cluster/core/context.h"
#include "server/cluster/membership/succession.h"
#include "tensor/testing.h"

namespace tensoryard::cluster {

// A loopback address that the system gives to nobody else while this process runs.
inline std::string ReserveAddress() {
  const int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  EXPECT_EQ(bind(holder, reinterpret_cast<sockaddr*>(&address), size), 0);
  getsockname(holder, reinterpret_cast<sockaddr*>(&address), &size);
  return absl::StrCat("127.0.0.1:", ntohs(address.sin_port));
}

// One daemon's membership, without the threads that choose its role.
struct TestMember {
  TestMember(Settings given, const std::string& folder)
      : settings(std::move(given)), store(Store::Open({folder}, budget).value()) {
    EXPECT_OK(store->Recover());
    EXPECT_OK(directory.Start(folder, {NewId(), 0, settings.shard}, settings.address));
    while (!directory.HasLease())
      directory.AwaitChange(directory.view(), std::chrono::milliseconds(5));
  }
  ~TestMember() {
    shards.Stop();
    directory.Stop();
  }

  // Changes the cluster's state. This member sees the change before the call returns.
  ViewPtr Change(const std::function<void(State&)>& change) {
    const auto update = [&](State& state) {
      change(state);
      return absl::OkStatus();
    };
    EXPECT_OK(directory.Refresh());
    return directory.Update(update).value();
  }

  // Makes this member the primary of a new term.
  void Lead() {
    const ViewPtr view =
        Change([&](State& state) { BeginTerm(state, state.members.at(directory.self().id())); });
    admission.Open(view->TermOf(settings.shard));
  }

  const Settings settings;
  MemoryBudget budget{64 << 20};
  const std::unique_ptr<Store> store;
  Directory directory{settings, [this](const View& view) {
                        admission.Adopt(view);
                        shards.Adopt(view);
                      }};
  Admission admission{directory};
  ShardCaller shards{directory, store->manager()};
  const Context context{*store, store->manager(), directory, admission, shards, 1 << 20};
};

// Each test has a new cluster, whose shards "a" and "b" have a primary and half of the hash slots.
class ClusterTest : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    etcd_address_ = ReserveAddress();
    const std::string client = "http://" + etcd_address_;
    const std::string peer = "http://" + ReserveAddress();
    const std::string folder = testing::TempDir() + "/etcd";
    const std::string members = "default=" + peer;
    etcd_ = fork();
    if (etcd_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    execlp("etcd", "etcd", "--data-dir", folder.c_str(), "--listen-client-urls", client.c_str(),
           "--advertise-client-urls", client.c_str(), "--listen-peer-urls", peer.c_str(),
           "--initial-advertise-peer-urls", peer.c_str(), "--initial-cluster", members.c_str(),
           "--logger=zap", "--log-level=error", nullptr);
    std::perror("cannot run etcd");
    kill(getppid(), SIGABRT);
    _exit(1);
  }
  static void TearDownTestSuite() {
    kill(etcd_, SIGKILL);
    waitpid(etcd_, nullptr, 0);
  }

  ClusterTest() {
    a_.Lead();
    b_.Lead();
    a_.Change([](State& state) { EXPECT_OK(Assign(state)); });
    EXPECT_OK(b_.directory.Refresh());
  }

  TestMember& Join(const std::string& shard) {
    const Settings settings = {.etcd = {etcd_address_},
                               .name = name_,
                               .shard = shard,
                               .address = ReserveAddress(),
                               .lease_seconds = 60};
    return members_.emplace_back(settings, absl::StrCat(testing::TempDir(), "/", NewId()));
  }

  HashSlotSet HashSlotsOf(const std::string& shard) const {
    return a_.directory.view()->HashSlotsOf(shard);
  }

  // Starts a move of `hash_slots` from shard "a" to shard "b".
  state::Move StartMove(const HashSlotSet& hash_slots) {
    state::Move move;
    move.set_id(NewId());
    move.set_from("a");
    move.set_to("b");
    move.set_slots(HashSlotsToBytes(hash_slots));
    a_.Change([&](State& state) { *state.hash_slots.mutable_move() = move; });
    return move;
  }

  static inline std::string etcd_address_;
  static inline pid_t etcd_ = 0;
  const std::string name_ = absl::StrCat("test", NewId());
  std::list<TestMember> members_;
  TestMember& a_ = Join("a");
  TestMember& b_ = Join("b");
};

}  // namespace tensoryard::cluster
