#include "wire/socket_call.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <system_error>

#include "absl/container/inlined_vector.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

constexpr int32_t kCall = 1;  // The id of the connection's only HTTP/2 stream.
// An HTTP/2 setting. A client that sends it first promises to make one call, whose requests and
// replies alternate and which needs no status. The number is from HTTP/2's experimental range, so
// other servers ignore it.
constexpr uint16_t kTakesTurns = 0xf7a9;
constexpr size_t kFrameHeaderBytes = 9;
constexpr uint32_t kLargestFrame = (1 << 24) - 1;
// The largest DATA frame that is sent. nghttp2 keeps address space for the largest frame so far.
constexpr size_t kDataFrameBytes = 1 << 20;
// Limits on one Read and one Write, so that other connections on the thread get their turn.
constexpr int kReadsAtOnce = 4;
constexpr size_t kBytesAtOnce = 16 << 20;

SocketCall& Self(void* self) { return *static_cast<SocketCall*>(self); }

absl::Status Lost(absl::string_view cause) { return absl::UnavailableError(cause); }

absl::Status Check(ssize_t result) {
  return result < 0 ? Lost(nghttp2_strerror(static_cast<int>(result))) : absl::OkStatus();
}

nghttp2_nv Header(absl::string_view name, absl::string_view value) {
  const auto bytes = [](absl::string_view text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  return {bytes(name), bytes(value), name.size(), value.size()};
}

// Takes up to `most` bytes off the first slice.
grpc::Slice TakeFront(std::deque<grpc::Slice>& slices, size_t most) {
  grpc::Slice first = std::move(slices.front());
  slices.pop_front();
  if (first.size() <= most) return first;
  slices.push_front(first.sub(most, first.size()));
  return first.sub(0, most);
}

}  // namespace

bool SocketCall::IsOpening(int socket) {
  struct {
    char magic[NGHTTP2_CLIENT_MAGIC_LEN];
    uint8_t frame[kFrameHeaderBytes];
    uint8_t setting[2];
  } first = {};
  return recv(socket, &first, sizeof(first), MSG_PEEK) == sizeof(first) &&
         std::memcmp(first.magic, NGHTTP2_CLIENT_MAGIC, sizeof(first.magic)) == 0 &&
         first.frame[3] == NGHTTP2_SETTINGS &&
         (first.setting[0] << 8 | first.setting[1]) == kTakesTurns;
}

SocketCall::SocketCall(int socket, RoomMaker make_room, std::unique_ptr<TlsSession> tls)
    : socket_(socket), make_room_(std::move(make_room)), tls_(std::move(tls)) {}

SocketCall::~SocketCall() {
  nghttp2_session_del(session_);
  close(socket_);
}

// The settings and headers are only queued here. They are sent with the first request.
absl::Status SocketCall::StartAsClient(const std::string& authority, const Headers& headers) {
  static const nghttp2_option* const kOptions = [] {
    nghttp2_option* options = nullptr;
    if (nghttp2_option_new(&options) != 0) throw std::bad_alloc();
    nghttp2_option_set_builtin_recv_extension_type(options, NGHTTP2_ALTSVC);
    return options;
  }();
  TY_RETURN_IF_ERROR(Check(nghttp2_session_client_new2(&session_, Callbacks(), this, kOptions)));
  if (tls_ != nullptr) TY_RETURN_IF_ERROR(Read());  // Begins the handshake.
  SubmitSettings();
  std::vector all = {Header(":method", "POST"),
                     Header(":scheme", "http"),
                     Header(":path", headers.path),
                     Header(":authority", authority),
                     Header("content-type", "application/grpc"),
                     Header("te", "trailers")};
  if (!headers.authorization.empty()) all.push_back(Header("authorization", headers.authorization));
  const nghttp2_data_provider requests = Provider();
  return Check(
      nghttp2_submit_request(session_, nullptr, all.data(), all.size(), &requests, nullptr));
}

absl::Status SocketCall::StartAsServer() {
  TY_RETURN_IF_ERROR(Check(nghttp2_session_server_new(&session_, Callbacks(), this)));
  SubmitSettings();
  prefix_bytes_ = 0;
  owes_headers_ = true;
  return absl::OkStatus();
}

void SocketCall::SubmitSettings() {
  const std::array<nghttp2_settings_entry, 4> settings = {
      {{kTakesTurns, 1},
       {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, NGHTTP2_MAX_WINDOW_SIZE},
       {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, kLargestFrame},
       {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, 1}}};
  nghttp2_submit_settings(session_, 0, settings.data(), settings.size());
  nghttp2_session_set_local_window_size(session_, 0, 0, NGHTTP2_MAX_WINDOW_SIZE);
}

// Do not read while output is blocked, or the answers to pings would pile up.
pollfd SocketCall::awaited() const {
  return {.fd = socket_, .events = static_cast<short>(is_blocked() ? POLLOUT : POLLIN)};
}

bool SocketCall::is_blocked() const {
  if (tls_ == nullptr) return !unsent_.empty();
  return tls_->is_blocked() || (tls_->is_established() && !unsent_.empty());
}

absl::Status SocketCall::Advance() {
  if (!is_blocked()) TY_RETURN_IF_ERROR(Read());
  return Write();
}

absl::Status SocketCall::Send(const grpc::ByteBuffer& message) {
  std::vector<grpc::Slice> slices;
  message.Dump(&slices);
  Prefix prefix = {};
  const uint32_t length = htonl(message.Length());
  std::memcpy(&prefix[1], &length, sizeof(length));
  unframed_.emplace_back(prefix.data(), prefix.size());
  std::ranges::move(slices, std::back_inserter(unframed_));
  unframed_bytes_ = prefix.size() + message.Length();
  prefix_bytes_ = 0;
  if (std::exchange(owes_headers_, false)) {
    const std::array all = {Header(":status", "200"), Header("content-type", "application/grpc")};
    const nghttp2_data_provider replies = Provider();
    TY_RETURN_IF_ERROR(
        Check(nghttp2_submit_response(session_, kCall, all.data(), all.size(), &replies)));
  }
  nghttp2_session_resume_data(session_, kCall);
  return Write();
}

size_t SocketCall::unsent_bytes() const {
  size_t bytes = unframed_bytes_;
  for (const grpc::Slice& slice : unsent_) bytes += slice.size();
  return bytes;
}

void SocketCall::DiscardUnsent() {
  unframed_.clear();
  unframed_bytes_ = 0;
  unsent_.clear();
}

std::optional<Tensor> SocketCall::Take() {
  return unfilled_.empty() ? std::exchange(message_, std::nullopt) : std::nullopt;
}

absl::Status SocketCall::Ping() {
  TY_RETURN_IF_ERROR(Check(nghttp2_submit_ping(session_, 0, nullptr)));
  return Write();
}

void SocketCall::Offer(absl::string_view text) {
  nghttp2_submit_altsvc(session_, 0, kCall, nullptr, 0,
                        reinterpret_cast<const uint8_t*>(text.data()), text.size());
}

absl::Status SocketCall::Ring() {
  if (is_blocked()) return absl::OkStatus();  // The bytes that wait will wake it.
  TY_RETURN_IF_ERROR(Check(nghttp2_submit_ping(session_, NGHTTP2_FLAG_ACK, nullptr)));
  return Write();
}

absl::Status SocketCall::CheckOpen() const {
  const bool is_open = !has_ended_ && nghttp2_session_want_read(session_) != 0;
  return is_open ? absl::OkStatus() : Lost("the call has been ended");
}

const nghttp2_session_callbacks* SocketCall::Callbacks() {
  static const nghttp2_session_callbacks* const kCallbacks = [] {
    nghttp2_session_callbacks* all = nullptr;
    if (nghttp2_session_callbacks_new(&all) != 0) throw std::bad_alloc();
    nghttp2_session_callbacks_set_data_source_read_length_callback(
        all, [](nghttp2_session*, uint8_t, int32_t, int32_t, int32_t, uint32_t, void* self) {
          return static_cast<ssize_t>(
              std::clamp<size_t>(Self(self).unframed_bytes_, 1, kDataFrameBytes));
        });
    nghttp2_session_callbacks_set_send_data_callback(
        all, [](nghttp2_session*, nghttp2_frame*, const uint8_t* header, size_t length,
                nghttp2_data_source*, void* self) {
          Self(self).FrameData(header, length);
          return 0;
        });
    nghttp2_session_callbacks_set_on_header_callback(
        all, [](nghttp2_session*, const nghttp2_frame*, const uint8_t* name, size_t name_bytes,
                const uint8_t* value, size_t value_bytes, uint8_t, void* self) {
          const absl::string_view key(reinterpret_cast<const char*>(name), name_bytes);
          Headers& headers = Self(self).headers_;
          if (key == ":path") headers.path.assign(value, value + value_bytes);
          if (key == "authorization") headers.authorization.assign(value, value + value_bytes);
          return 0;
        });
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(
        all,
        [](nghttp2_session*, uint8_t, int32_t stream, const uint8_t* data, size_t length,
           void* self) -> int {
          absl::Status& refusal = Self(self).refusal_;
          refusal = stream == kCall ? Self(self).TakeData({data, length})
                                    : Lost("a second call has been started");
          return refusal.ok() ? 0 : NGHTTP2_ERR_CALLBACK_FAILURE;
        });
    nghttp2_session_callbacks_set_on_frame_recv_callback(
        all, [](nghttp2_session*, const nghttp2_frame* frame, void* self) {
          if (frame->hd.type == NGHTTP2_ALTSVC) {
            const auto& offer = *static_cast<const nghttp2_ext_altsvc*>(frame->ext.payload);
            Self(self).offer_.assign(offer.field_value, offer.field_value + offer.field_value_len);
          }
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

nghttp2_data_provider SocketCall::Provider() {
  const auto offer = [](nghttp2_session*, int32_t, uint8_t*, size_t room, uint32_t* flags,
                        nghttp2_data_source*, void* self) -> ssize_t {
    const size_t left = Self(self).unframed_bytes_;
    if (left == 0) return NGHTTP2_ERR_DEFERRED;
    *flags |= NGHTTP2_DATA_FLAG_NO_COPY;
    return static_cast<ssize_t>(std::min(room, left));
  };
  return {.read_callback = offer};
}

void SocketCall::FrameData(const uint8_t* header, size_t length) {
  unsent_.emplace_back(header, kFrameHeaderBytes);
  unframed_bytes_ -= length;
  while (length > 0) length -= unsent_.emplace_back(TakeFront(unframed_, length)).size();
}

absl::Status SocketCall::TakeData(absl::Span<const uint8_t> data) {
  for (; prefix_bytes_ < prefix_.size() && !data.empty(); data.remove_prefix(1)) {
    prefix_[prefix_bytes_++] = data.front();
    if (prefix_bytes_ < prefix_.size()) continue;
    uint32_t length = 0;
    std::memcpy(&length, &prefix_[1], sizeof(length));
    if (prefix_[0] != 0 || ntohl(length) > INT_MAX) return Lost("a message is not plain gRPC");
    TY_ASSIGN_OR_RETURN(message_, make_room_(ntohl(length)));
    unfilled_ = message_->mutable_values<uint8_t>();
  }
  if (data.size() > unfilled_.size()) return Lost("a message has come out of turn");
  // Bytes read straight into the message are already in place, unless a frame header preceded them.
  if (!data.empty() && unfilled_.data() != data.data())
    std::memmove(unfilled_.data(), data.data(), data.size());
  unfilled_.remove_prefix(data.size());
  return absl::OkStatus();
}

absl::StatusOr<size_t> SocketCall::ReceiveSome(absl::Span<uint8_t> room) {
  if (tls_ != nullptr) return tls_->Receive(room);
  const ssize_t got = recv(socket_, room.data(), room.size(), 0);
  if (got < 0 && errno != EAGAIN) return Lost(std::generic_category().message(errno));
  if (got == 0) return Lost("the connection has been closed");
  return std::max<ssize_t>(got, 0);
}

absl::StatusOr<size_t> SocketCall::SendSome(absl::Span<iovec> parts) {
  if (tls_ != nullptr) return tls_->Send(parts);
  if (parts.empty()) return 0;
  const msghdr message = {.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  const ssize_t sent = sendmsg(socket_, &message, MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) return Lost(std::generic_category().message(errno));
  return std::max<ssize_t>(sent, 0);
}

// A message that fits buffer_ takes one system call. The rest of a larger message is received
// straight into its tensor.
absl::Status SocketCall::Read() {
  for (int reads = 1;; ++reads) {
    const absl::Span<uint8_t> room =
        unfilled_.size() > buffer_.size() ? unfilled_ : absl::MakeSpan(buffer_);
    TY_ASSIGN_OR_RETURN(const size_t got, ReceiveSome(room));
    if (got == 0) break;
    const ssize_t parsed = nghttp2_session_mem_recv(session_, room.data(), got);
    if (parsed < 0) return refusal_.ok() ? Lost("what has come is not gRPC") : refusal_;
    // No event would announce bytes that TLS has read ahead.
    if (got == room.size() && tls_ != nullptr && tls_->has_received_more()) continue;
    if (got < room.size() || unfilled_.empty() || reads >= kReadsAtOnce) break;
  }
  return absl::OkStatus();
}

absl::Status SocketCall::Write() {
  const uint8_t* frame = nullptr;
  while (const ssize_t length = nghttp2_session_mem_send(session_, &frame)) {
    TY_RETURN_IF_ERROR(Check(length));
    unsent_.emplace_back(frame, length);
  }
  absl::InlinedVector<iovec, 8> parts;
  size_t bytes = 0;
  for (const grpc::Slice& slice : unsent_) {
    if (parts.size() == IOV_MAX || bytes >= kBytesAtOnce) break;
    parts.push_back({const_cast<uint8_t*>(slice.begin()), slice.size()});
    bytes += slice.size();
  }
  TY_ASSIGN_OR_RETURN(size_t sent, SendSome(absl::MakeSpan(parts)));
  while (sent > 0) sent -= TakeFront(unsent_, sent).size();
  return absl::OkStatus();
}

}  // namespace tensoryard
