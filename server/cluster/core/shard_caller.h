#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/await.h"
#include "grpcpp/support/byte_buffer.h"
#include "resources/resource_manager.h"
#include "server/cluster/membership/directory.h"
#include "server/cluster/membership/peer_channel.h"
#include "wire/framing.h"

namespace tensoryard::cluster {

// These two write and read the `folders` field, a peer::Folders, of a message between daemons. It
// lists the directories whose files the client may read.
template <typename Message>
void SetFolders(const Folders& folders, Message& message) {
  if (folders.is_all()) return;
  message.mutable_folders()->mutable_paths()->Assign(folders.paths().begin(),
                                                     folders.paths().end());
}
template <typename Message>
Folders FoldersOf(const Message& message) {
  const auto& paths = message.folders().paths();
  return message.has_folders() ? Folders({paths.begin(), paths.end()}) : Folders::All();
}

inline constexpr char kPeerService[] = "tensoryard.cluster.Peer";
// How long a call waits for a shard that does not serve. Clients wait as long for a daemon.
inline constexpr std::chrono::seconds kLongestOutage(60);

inline std::string PeerPath(const std::string& method) {
  return absl::StrCat("/", kPeerService, "/", method);
}

// Sends calls to the primaries that own given hash slots, this daemon included, and retries them
// across moves and failovers.
//
// A *question* is one logical call about a set of hash slots. It is split into a *part* for each
// shard that owns any of them. A part that gets UNAVAILABLE is split again by the latest view (this
// daemon's copy of the cluster's state) and resent, with backoff, for up to kLongestOutage. So a
// shard may get a request more than once.
//
// Thread-safe. Ask and Tell do not wait for replies. Callbacks run on the caller's, gRPC's or the
// timer's threads, and must not block.
class ShardCaller {
 public:
  // One attempt at one shard's share of a question.
  struct Part {
    HashSlotSet hash_slots;
    std::string shard;
    uint64_t session = 0;  // The id of the primary's etcd lease, or 0 if the shard has no primary.
    // Time since the first attempt that may have run, or 0 if there was none.
    std::chrono::microseconds age{0};
    // The caller has cancelled or timed out, so this attempt only asks for the outcome of earlier
    // ones.
    bool is_given_up = false;
  };

  struct Question {
    std::string path;
    HashSlotSet hash_slots;
    // `write` encodes a part's request, and `read` takes its reply. No two of these calls overlap.
    // Each hash slot is in at most one part that is read successfully.
    std::function<absl::Status(const Part&, grpc::ByteBuffer& request)> write;
    std::function<absl::Status(const Part&, grpc::ByteBuffer& reply)> read;
    std::shared_ptr<const Cancellation> cancellation;  // May be null.
    // Whether the op can wait for another client, as a staging map's take does. Only then does a
    // cancellation interrupt a call in flight.
    bool waits = false;
    // If not OK, the question fails with this error when its hash slots are on several shards.
    absl::Status if_on_several_shards;
  };

  // The references must outlive the ShardCaller.
  ShardCaller(Directory& directory, ResourceManager& manager)
      : directory_(directory), manager_(manager) {}
  // Blocks until every open question has ended. Call Stop first to end them.
  ~ShardCaller();

  // Cancels the calls to daemons that `view` no longer lists. The directory's listener calls it.
  void Adopt(const View& view);
  void Stop();
  // UNAVAILABLE once Stop has been called.
  absl::Status CheckRunning() const;

  // Reads the latest view from etcd. Blocks, retrying for up to kLongestOutage.
  absl::StatusOr<ViewPtr> AwaitLatestView();

  // Sends the question's parts in parallel. The hash slots must have owners. `done` runs once, when
  // no call is left in flight, with OK or the first failure that was not retried.
  void Ask(Question question, Callback<absl::Status> done);

  // Like Ask, for a peer method that takes and returns ordinary protobuf messages. Blocks. `fill`
  // and `take` play the roles of Question::write and Question::read.
  template <typename Request, typename Reply>
  absl::Status AskAndWait(const std::string& method, const HashSlotSet& hash_slots,
                          absl::FunctionRef<void(const Part&, Request&)> fill,
                          absl::FunctionRef<void(const Part&, Reply&)> take,
                          std::shared_ptr<const Cancellation> cancellation = nullptr) {
    const auto write = [&](const Part& part, grpc::ByteBuffer& bytes) {
      Request request;
      fill(part, request);
      EncodeFrame(request, {}, bytes);
      return absl::OkStatus();
    };
    const auto read = [&](const Part& part, grpc::ByteBuffer& bytes) {
      Reply reply;
      TY_RETURN_IF_ERROR(ParseWeighed(bytes, {}, reply).status());
      take(part, reply);
      return absl::OkStatus();
    };
    return Await<absl::Status>([&](const auto& done) {
      Ask({PeerPath(method), hash_slots, write, read, cancellation}, done);
    });
  }

  // Sends `message` to the daemon with `session` once, and ignores the outcome.
  void Tell(uint64_t session, const std::string& method, const google::protobuf::Message& message);

  // Opens a streaming call on a connection of its own. The stream fails once `member` loses its
  // lease or this daemon stops. It also fails if the peer is silent for `patience`, or if
  // `check_wanted` fails.
  absl::StatusOr<std::unique_ptr<PeerStream>> OpenStream(
      const state::Member& member, const std::string& method, Instant::duration patience,
      std::function<absl::Status()> check_wanted);

  // Checks that the TLS files and the token file are usable. Calls nobody.
  absl::Status CheckFiles() const { return Connect("localhost:1").status(); }

 private:
  class PendingCall;

  absl::StatusOr<std::shared_ptr<PeerChannel>> Connect(const std::string& address) const;
  absl::StatusOr<std::shared_ptr<PeerChannel>> ChannelTo(const state::Member& member);
  // Forgets a failed channel unless it is under a second old. The next call opens a new one, which
  // reads the credentials again.
  void DropChannel(uint64_t session, const PeerChannel* channel);
  std::set<std::shared_ptr<PendingCall>> pending_calls();
  bool IsGone(uint64_t session);

  Directory& directory_;
  ResourceManager& manager_;
  std::atomic<bool> is_stopping_ = false;

  Mutex mu_;
  std::condition_variable_any ended_;
  // The channel to each daemon, and when it was opened.
  std::map<uint64_t, std::pair<std::shared_ptr<PeerChannel>, Instant>> channels_
      ABSL_GUARDED_BY(mu_);                           // By session.
  std::set<uint64_t> sessions_ ABSL_GUARDED_BY(mu_);  // Of the members in the latest view.
  std::set<std::shared_ptr<PendingCall>> pending_calls_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::cluster
