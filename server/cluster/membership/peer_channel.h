// gRPC calls from this daemon to etcd and to other daemons.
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

// A connection to one address, made on the first call. Any failure that the network may have caused
// is UNAVAILABLE. Thread-safe.
class PeerChannel {
 public:
  // Reads the TLS files now, so each new channel picks up rotated certificates.
  static absl::StatusOr<std::shared_ptr<PeerChannel>> Open(const std::string& address,
                                                           const Settings::Tls& tls,
                                                           std::string authorization);
  ~PeerChannel();

  // Sends one request and blocks for one reply. If `is_last` is false, the request stream stays
  // open until the reply has come.
  absl::Status Exchange(const std::string& path, const google::protobuf::Message& request,
                        google::protobuf::Message& reply, Instant::duration timeout,
                        bool is_last = true);

  // Starts a unary call, and returns a function that cancels it. `done` runs once, on one of gRPC's
  // threads. The channel may be destroyed before the call ends.
  std::function<void()> Start(const std::string& path, const grpc::ByteBuffer& request,
                              Instant deadline, Callback<absl::StatusOr<grpc::ByteBuffer*>> done);

  // Sets the authorization of later calls. Must not run concurrently with any other method.
  void Authorize(std::string authorization);

 private:
  friend class PeerStream;
  explicit PeerChannel(std::shared_ptr<GrpcChannel> channel) : channel_(std::move(channel)) {}

  const std::shared_ptr<GrpcChannel> channel_;
};

// A bidirectional streaming call with blocking methods. Not thread-safe.
class PeerStream {
 public:
  // `check_wanted` is called before each Send and every 50 ms during a Receive, which then fail
  // with its error. They fail with UNAVAILABLE if the peer takes or sends no message within
  // `patience`.
  PeerStream(std::shared_ptr<PeerChannel> channel, const std::string& path,
             Instant::duration patience, std::function<absl::Status()> check_wanted);
  ~PeerStream();

  absl::Status Send(const google::protobuf::Message& message, bool is_last = false);
  // Returns false if the call has ended with OK.
  absl::StatusOr<bool> Receive(google::protobuf::Message& message);

 private:
  const std::shared_ptr<PeerChannel> channel_;
  const std::unique_ptr<GrpcCall> call_;
  const Instant::duration patience_;
  const std::function<absl::Status()> check_wanted_;
};

}  // namespace tensoryard::cluster
