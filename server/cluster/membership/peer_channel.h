// Calls from this daemon to etcd and to other daemons. Private to this folder.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "resources/commit/effect.h"
#include "server/cluster/membership/settings.h"

namespace grpc {
class ByteBuffer;
}

namespace tensoryard {
class GrpcCall;
struct GrpcChannel;
}  // namespace tensoryard

namespace tensoryard::cluster {

// One connection, which is made on the first call. Whatever may be the network's fault is
// UNAVAILABLE. Thread-safe.
class PeerChannel {
 public:
  // It reads the files now, so a new link has the certificates that are in force.
  static absl::StatusOr<std::shared_ptr<PeerChannel>> Open(const std::string& address,
                                                           const Settings::Tls& tls,
                                                           std::string authorization);
  ~PeerChannel();

  // Blocks. Unless the request `is_last`, its stream stays open until the reply has come.
  absl::Status Exchange(const std::string& path, const google::protobuf::Message& request,
                        google::protobuf::Message& reply, Instant::duration timeout,
                        bool is_last = true);

  // Calls `done` once, on one of gRPC's threads, unless `write` fails. What it gives ends the call
  // early. The link need not outlive either.
  absl::StatusOr<std::function<void()>> Start(
      const std::string& path, const std::function<absl::Status(grpc::ByteBuffer&)>& write,
      Instant deadline, Callback<absl::StatusOr<grpc::ByteBuffer*>> done);

  // For before any other use.
  void Authorize(std::string authorization);

 private:
  friend class PeerStream;
  explicit PeerChannel(std::shared_ptr<GrpcChannel> channel) : channel_(std::move(channel)) {}

  const std::shared_ptr<GrpcChannel> channel_;
};

// A streaming call, for one thread. It blocks.
class PeerStream {
 public:
  // While it waits for a message it keeps asking `check_wanted`. It gives up on a peer that has
  // neither sent nor taken one within `patience`.
  PeerStream(std::shared_ptr<PeerChannel> link, const std::string& path, Instant::duration patience,
             std::function<absl::Status()> check_wanted);
  ~PeerStream();

  absl::Status Send(const google::protobuf::Message& message, bool is_last = false);
  // False if the call has ended with OK.
  absl::StatusOr<bool> Receive(google::protobuf::Message& message);

 private:
  const std::shared_ptr<PeerChannel> link_;
  const std::unique_ptr<GrpcCall> call_;
  const Instant::duration patience_;
  const std::function<absl::Status()> check_wanted_;
};

}  // namespace tensoryard::cluster
