#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "resources/resource_manager.h"
#include "server/cluster/membership/directory.h"
#include "server/cluster/membership/peer_channel.h"

namespace tensoryard::cluster {

// Both are for a message that has a field of peer::Folders.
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
// How long a shard that does not serve is waited for, as clients wait for a daemon.
inline constexpr std::chrono::seconds kLongestOutage(60);

inline std::string PeerPath(const std::string& method) {
  return absl::StrCat("/", kPeerService, "/", method);
}

// Takes calls to the primaries of slots, this daemon included. Thread-safe.
class ShardCaller {
 public:
  // One attempt at one shard's share of a question.
  struct Part {
    HashSlotSet slots;
    std::string shard;
    uint64_t session = 0;
    std::chrono::microseconds age{0};  // Since an earlier attempt may have run, if one may have.
    bool is_given_up = false;          // It only asks what has become of the earlier ones.
  };

  struct Question {
    std::string path;
    HashSlotSet slots;
    // Both run one at a time. Each slot is read once.
    std::function<absl::Status(const Part&, grpc::ByteBuffer& request)> write;
    std::function<absl::Status(const Part&, grpc::ByteBuffer& reply)> read;
    std::shared_ptr<const Cancellation> cancellation;  // May be null.
    bool waits = false;  // For other ops. Only then does a cancellation end a call.
    // If set, the error for when the slots are on several shards.
    absl::Status if_divided;
  };

  // The references must outlive it.
  ShardCaller(Directory& directory, ResourceManager& manager)
      : directory_(directory), manager_(manager) {}
  // Waits for the questions that are open, which Stop ends.
  ~ShardCaller();

  // As the directory's listener: gives up on the calls to daemons that have gone.
  void Adopt(const View& view);
  void Stop();
  absl::Status CheckRunning() const;

  // Blocks, and waits for etcd as for a shard.
  absl::StatusOr<ViewPtr> AwaitLatestView();

  // Asks the shards at once, and again for the slots that move or fail over meanwhile. The slots
  // must have owners. It ends with the first other failure, once no call is left.
  void Ask(Question question, Callback<absl::Status> done);

  // The same for plain messages of the peer service. `fill` and `take` are as `write` and `read`.
  template <typename Request, typename Reply>
  static Question Plain(const std::string& method, const HashSlotSet& slots,
                        std::function<void(const Part&, Request&)> fill,
                        std::function<absl::Status(const Part&, Reply&)> take) {
    return {PeerPath(method), slots,
            [fill = std::move(fill)](const Part& part, grpc::ByteBuffer& bytes) {
              Request request;
              fill(part, request);
              return Encode(request, bytes);
            },
            [take = std::move(take)](const Part& part, grpc::ByteBuffer& bytes) {
              Reply reply;
              TY_RETURN_IF_ERROR(Decode(bytes, reply));
              return take(part, reply);
            }};
  }

  // One attempt, whose outcome nobody hears.
  void Tell(uint64_t session, const std::string& method, const google::protobuf::Message& message);

  // On a connection of its own. It ends if `member` loses its lease, or this daemon stops.
  absl::StatusOr<std::unique_ptr<PeerStream>> OpenStream(
      const state::Member& member, const std::string& method, Instant::duration patience,
      std::function<absl::Status()> check_wanted);

  // Whether the files that it will need can be used.
  absl::Status CheckFiles() const { return Connect("localhost:1").status(); }

 private:
  class PendingCall;

  static absl::Status Encode(const google::protobuf::Message& message, grpc::ByteBuffer& bytes);
  static absl::Status Decode(grpc::ByteBuffer& bytes, google::protobuf::Message& message);
  absl::StatusOr<std::shared_ptr<PeerChannel>> Connect(const std::string& address) const;
  absl::StatusOr<std::shared_ptr<PeerChannel>> LinkTo(const state::Member& member);
  // The next call makes a new one, with the credentials that are in force then.
  void DropLink(uint64_t session, const PeerChannel* link);
  std::set<std::shared_ptr<PendingCall>> askings();
  bool IsGone(uint64_t session);

  Directory& directory_;
  ResourceManager& manager_;
  std::atomic<bool> is_stopping_ = false;

  Mutex mu_;
  std::condition_variable_any ended_;
  std::map<uint64_t, std::pair<std::shared_ptr<PeerChannel>, Instant>> links_
      ABSL_GUARDED_BY(mu_);                           // By session.
  std::set<uint64_t> sessions_ ABSL_GUARDED_BY(mu_);  // Of the members in the latest view.
  std::set<std::shared_ptr<PendingCall>> askings_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tensoryard::cluster
