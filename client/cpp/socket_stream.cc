#include "client/cpp/socket_stream.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <nghttp2/nghttp2.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstring>
#include <deque>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "tensor/framing.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

// A gRPC message starts with whether it is compressed, and with its length in big-endian order.
using Prefix = std::array<uint8_t, 5>;
constexpr size_t kFrameHeaderBytes = 9;
constexpr uint32_t kLargestFrame = (1 << 24) - 1;
// Of those it sends. nghttp2 sets this much address space aside.
constexpr size_t kDataFrameBytes = 1 << 20;

class SocketStream final : public Stream {
 public:
  SocketStream(std::shared_ptr<Endpoint> endpoint, const Channel& channel)
      : endpoint_(std::move(endpoint)), channel_(channel) {}
  SocketStream(const SocketStream&) = delete;
  SocketStream& operator=(const SocketStream&) = delete;
  ~SocketStream() override {
    nghttp2_session_del(session_);
    if (socket_ >= 0) close(socket_);
  }

  bool Connect(absl::Time deadline) {
    const addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                            .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(endpoint_->host.c_str(), endpoint_->port.c_str(), &hints, &found) != 0)
      return false;
    const absl::Cleanup release = [found] { freeaddrinfo(found); };
    socket_ = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const auto set = [this](int level, int name, int value) {
      setsockopt(socket_, level, name, &value, sizeof(value));
    };
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    // These find a daemon whose machine has vanished.
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, 60);
    set(IPPROTO_TCP, TCP_KEEPINTVL, 10);
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, 120'000);
    if (connect(socket_, found->ai_addr, found->ai_addrlen) != 0 && errno != EINPROGRESS)
      return false;
    return Poll(POLLOUT, deadline) == POLLOUT;
  }

  // It all goes out with the first request.
  bool StartCall(const std::string& method) {
    if (nghttp2_session_client_new(&session_, Callbacks(), this) != 0) return false;
    const auto header = [](absl::string_view name, absl::string_view value) {
      const auto bytes = [](absl::string_view text) {
        return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
      };
      return nghttp2_nv{bytes(name), bytes(value), name.size(), value.size()};
    };
    std::vector headers = {header(":method", "POST"),
                           header(":scheme", "http"),
                           header(":path", method),
                           header(":authority", endpoint_->authority),
                           header("content-type", "application/grpc"),
                           header("te", "trailers")};
    if (!channel_.authorization.empty())
      headers.push_back(header("authorization", channel_.authorization));
    const std::array<nghttp2_settings_entry, 2> sizes = {
        {{NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, NGHTTP2_MAX_WINDOW_SIZE},
         {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, kLargestFrame}}};
    nghttp2_submit_settings(session_, 0, sizes.data(), sizes.size());
    nghttp2_session_set_local_window_size(session_, 0, 0, NGHTTP2_MAX_WINDOW_SIZE);
    const nghttp2_data_provider requests = {.read_callback = OfferData};
    call_ = nghttp2_submit_request(session_, nullptr, headers.data(), headers.size(), &requests,
                                   nullptr);
    return call_ > 0;
  }

  absl::Status Send(const grpc::ByteBuffer& request, absl::Time deadline) override {
    std::vector<grpc::Slice> slices;
    request.Dump(&slices);
    Prefix prefix = {};
    const uint32_t length = htonl(request.Length());
    std::memcpy(&prefix[1], &length, sizeof(length));
    unframed_.emplace_back(prefix.data(), prefix.size());
    std::ranges::move(slices, std::back_inserter(unframed_));
    unframed_bytes_ = prefix.size() + request.Length();
    prefix_bytes_ = reply_bytes_ = 0;
    nghttp2_session_resume_data(session_, call_);
    TY_RETURN_IF_ERROR(Flush(deadline));
    while (unframed_bytes_ > 0) TY_RETURN_IF_ERROR(AwaitInput(deadline));  // For a wider window.
    return absl::OkStatus();
  }

  absl::StatusOr<Attachments> Receive(absl::Time deadline, v1::ExecuteResponse& reply) override {
    while (prefix_bytes_ < prefix_.size() || reply_bytes_ < reply_.size())
      TY_RETURN_IF_ERROR(AwaitInput(deadline));
    if (!endpoint_->has_answered) endpoint_->has_answered = true;
    reply_bytes_ = 0;
    return DecodeReply(std::exchange(reply_, {}), reply);
  }

  bool IsOpen() override {
    while (!has_ended_ && Poll(POLLIN, absl::InfinitePast()) != 0) {
      if (!ReadInput().ok()) return false;
    }
    if (has_ended_) return Fail("the daemon has ended the call").ok();
    return Flush(absl::InfinitePast()).ok();
  }

 private:
  static SocketStream& Self(void* self) { return *static_cast<SocketStream*>(self); }

  static const nghttp2_session_callbacks* Callbacks() {
    static const nghttp2_session_callbacks* const kCallbacks = [] {
      nghttp2_session_callbacks* all = nullptr;
      if (nghttp2_session_callbacks_new(&all) != 0) throw std::bad_alloc();
      nghttp2_session_callbacks_set_data_source_read_length_callback(
          all, [](nghttp2_session*, uint8_t, int32_t, int32_t, int32_t, uint32_t, void*) {
            return static_cast<ssize_t>(kDataFrameBytes);
          });
      nghttp2_session_callbacks_set_send_data_callback(
          all,
          [](nghttp2_session*, nghttp2_frame*, const uint8_t* header, size_t length,
             nghttp2_data_source*, void* self) { return Self(self).FrameData(header, length); });
      nghttp2_session_callbacks_set_on_data_chunk_recv_callback(
          all,
          [](nghttp2_session*, uint8_t, int32_t, const uint8_t* data, size_t length, void* self) {
            return Self(self).TakeData({data, length});
          });
      nghttp2_session_callbacks_set_on_frame_recv_callback(
          all, [](nghttp2_session*, const nghttp2_frame* frame, void* self) {
            const bool is_of_call = frame->hd.stream_id != 0;
            Self(self).has_ended_ |= is_of_call && (frame->hd.flags & NGHTTP2_FLAG_END_STREAM) != 0;
            return 0;
          });
      nghttp2_session_callbacks_set_on_stream_close_callback(
          all, [](nghttp2_session*, int32_t, uint32_t, void* self) {
            Self(self).has_ended_ = true;
            return 0;
          });
      return all;
    }();
    return kCallbacks;
  }

  static ssize_t OfferData(nghttp2_session*, int32_t, uint8_t*, size_t room, uint32_t* flags,
                           nghttp2_data_source*, void* self) {
    const size_t left = Self(self).unframed_bytes_;
    if (left == 0) return NGHTTP2_ERR_DEFERRED;
    *flags |= NGHTTP2_DATA_FLAG_NO_COPY;
    return static_cast<ssize_t>(std::min(room, left));
  }

  // Takes up to `most` bytes off the first slice.
  static grpc::Slice TakeFront(std::deque<grpc::Slice>& slices, size_t most) {
    const grpc::Slice first = std::move(slices.front());
    slices.pop_front();
    if (first.size() > most) slices.push_front(first.sub(most, first.size()));
    return first.sub(0, std::min(most, first.size()));
  }

  int FrameData(const uint8_t* header, size_t length) {
    unsent_.emplace_back(header, kFrameHeaderBytes);
    unframed_bytes_ -= length;
    while (length > 0) length -= unsent_.emplace_back(TakeFront(unframed_, length)).size();
    return 0;
  }

  int TakeData(absl::Span<const uint8_t> data) {
    for (; prefix_bytes_ < prefix_.size() && !data.empty(); data.remove_prefix(1)) {
      prefix_[prefix_bytes_++] = data.front();
      if (prefix_bytes_ < prefix_.size()) continue;
      uint32_t length = 0;
      std::memcpy(&length, &prefix_[1], sizeof(length));
      if (prefix_[0] != 0 || ntohl(length) > INT_MAX) return NGHTTP2_ERR_CALLBACK_FAILURE;
      reply_ = Tensor::Allocate(DType::kUint8, {ntohl(length)}).value_or(Tensor());
      if (reply_.size() != ntohl(length)) return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
    if (std::ssize(data) > reply_.size() - reply_bytes_) return NGHTTP2_ERR_CALLBACK_FAILURE;
    // What was read into the reply is in its place, unless a frame's header came before it.
    void* place = reply_.mutable_data() + reply_bytes_;
    if (!data.empty() && place != data.data()) std::memmove(place, data.data(), data.size());
    reply_bytes_ += std::ssize(data);
    return 0;
  }

  // Writes all that nghttp2 has to send.
  absl::Status Flush(absl::Time deadline) {
    const uint8_t* frame = nullptr;
    while (const ssize_t length = nghttp2_session_mem_send(session_, &frame)) {
      if (length < 0) return Fail(nghttp2_strerror(static_cast<int>(length)));
      unsent_.emplace_back(frame, length);
    }
    while (!unsent_.empty()) {
      std::vector<iovec> parts(std::min<size_t>(unsent_.size(), IOV_MAX));
      for (size_t i = 0; i < parts.size(); ++i)
        parts[i] = {const_cast<uint8_t*>(unsent_[i].begin()), unsent_[i].size()};
      const msghdr message = {.msg_iov = parts.data(), .msg_iovlen = parts.size()};
      ssize_t sent = sendmsg(socket_, &message, MSG_NOSIGNAL);
      if (sent < 0 && errno != EAGAIN) return Fail(std::generic_category().message(errno));
      while (sent > 0) sent -= std::ssize(TakeFront(unsent_, sent));
      if (!unsent_.empty()) TY_RETURN_IF_ERROR(Await(POLLOUT, deadline));
    }
    return absl::OkStatus();
  }

  absl::Status AwaitInput(absl::Time deadline) {
    if (has_ended_ || nghttp2_session_want_read(session_) == 0)
      return Fail("the daemon has ended the call");
    TY_RETURN_IF_ERROR(Await(POLLIN, deadline));
    TY_RETURN_IF_ERROR(ReadInput());
    return Flush(deadline);
  }

  // A reply that fits the buffer takes one system call. The rest of a larger one is not copied.
  absl::Status ReadInput() {
    for (bool may_have_more = true; may_have_more;) {
      absl::Span<uint8_t> room = absl::MakeSpan(buffer_);
      if (reply_.size() - reply_bytes_ > std::ssize(buffer_))
        room = reply_.mutable_values<uint8_t>().subspan(reply_bytes_);
      const ssize_t got = recv(socket_, room.data(), room.size(), 0);
      if (got < 0 && errno == EAGAIN) break;
      if (got < 0) return Fail(std::generic_category().message(errno));
      if (got == 0) return Fail("the daemon has closed the connection");
      if (nghttp2_session_mem_recv(session_, room.data(), got) < 0)
        return Fail("its answer is not in gRPC");
      may_have_more = got == std::ssize(room) && reply_bytes_ < reply_.size();
    }
    return absl::OkStatus();
  }

  absl::Status Await(short event, absl::Time deadline) {
    const auto wait = [&](absl::Time until) { return Poll(event, until) != 0; };
    return channel_.AwaitWhileAlive(deadline, wait);
  }

  // The socket's events, or 0 at the deadline.
  int Poll(short event, absl::Time deadline) const {
    pollfd watched = {.fd = socket_, .events = event};
    while (true) {
      const absl::Duration left = std::max(deadline - absl::Now(), absl::ZeroDuration());
      const timespec time = absl::ToTimespec(std::min(left, absl::Hours(1)));
      const int ready = ppoll(&watched, 1, &time, nullptr);
      if (ready > 0) return watched.revents;
      if (ready < 0 && errno != EINTR) return POLLERR;
      if (absl::Now() >= deadline) return 0;
    }
  }

  absl::Status Fail(absl::string_view cause) {
    endpoint_->has_failed = true;
    return absl::UnavailableError(cause);
  }

  const std::shared_ptr<Endpoint> endpoint_;
  const Channel& channel_;
  int socket_ = -1;
  nghttp2_session* session_ = nullptr;
  int32_t call_ = 0;
  bool has_ended_ = false;

  std::deque<grpc::Slice> unframed_;  // Of the request.
  size_t unframed_bytes_ = 0;
  std::deque<grpc::Slice> unsent_;

  Prefix prefix_ = {};
  size_t prefix_bytes_ = prefix_.size();  // It is full while no reply is due.
  Tensor reply_;
  int64_t reply_bytes_ = 0;
  std::array<uint8_t, 24 << 10> buffer_;
};

}  // namespace

std::unique_ptr<Stream> OpenSocketStream(std::shared_ptr<Endpoint> endpoint, const Channel& channel,
                                         const std::string& method, absl::Time deadline) {
  auto stream = std::make_unique<SocketStream>(std::move(endpoint), channel);
  return stream->Connect(deadline) && stream->StartCall(method) ? std::move(stream) : nullptr;
}

}  // namespace tensoryard::client
