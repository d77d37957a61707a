#include "wire/tls_session.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sys/socket.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <vector>

#include "absl/strings/match.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

// The protocols that a client lists in its first message, which is not encrypted. The daemon knows
// a SocketCall by the first name, and every server chooses the second.
constexpr absl::string_view kProtocols = "\x10tensoryard-turns\x02h2";
constexpr size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// How much is encrypted for one write to the socket. The peer decrypts it while this end goes on.
constexpr size_t kFlushBytes = 4 * kRecordBytes;
constexpr size_t kMostBytesAtOnce = 1 << 20;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<BIO> Reader(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

std::vector<Owned<X509>> Certificates(const std::string& pem) {
  std::vector<Owned<X509>> all;
  const Owned<BIO> reader = Reader(pem);
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, nullptr, nullptr))
    all.emplace_back(next, X509_free);
  return all;
}

// OpenSSL keeps errors in a queue for each thread, where gRPC would find them.
absl::Status TakeTlsError() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return absl::UnavailableError(reason != nullptr ? reason : "the connection has been closed");
}

int ChooseHttp2(SSL*, const uint8_t** chosen, uint8_t* length, const uint8_t*, unsigned, void*) {
  *chosen = reinterpret_cast<const uint8_t*>("h2");
  *length = 2;
  return SSL_TLSEXT_ERR_OK;
}

}  // namespace

TlsContext::TlsContext() : context_(SSL_CTX_new(TLS_method())) {
  if (context_ == nullptr) throw std::bad_alloc();
  SSL_CTX_set_min_proto_version(context_, TLS1_2_VERSION);
  // No session is resumed, so each connection is checked against the current certificates.
  SSL_CTX_set_options(context_, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_session_cache_mode(context_, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context_, 0);
  SSL_CTX_set_read_ahead(context_, 1);
}

TlsContext::~TlsContext() { SSL_CTX_free(context_); }

bool TlsContext::Load(const Pem& pem) {
  bool is_loaded = true;
  for (const auto& each : Certificates(pem.authorities))
    is_loaded &= X509_STORE_add_cert(SSL_CTX_get_cert_store(context_), each.get()) == 1;
  if (!pem.certificate.empty()) {
    const std::vector<Owned<X509>> chain = Certificates(pem.certificate);
    char no_passphrase = '\0';  // With null, OpenSSL would ask at the terminal.
    const Owned<EVP_PKEY> key(
        PEM_read_bio_PrivateKey(Reader(pem.key).get(), nullptr, nullptr, &no_passphrase),
        EVP_PKEY_free);
    is_loaded = is_loaded && !chain.empty() && key != nullptr &&
                SSL_CTX_use_cert_and_key(context_, chain[0].get(), key.get(), nullptr, 1) == 1;
    for (size_t i = 1; i < chain.size(); ++i)
      is_loaded = is_loaded && SSL_CTX_add1_chain_cert(context_, chain[i].get()) == 1;
  }
  ERR_clear_error();
  return is_loaded;
}

std::shared_ptr<const TlsContext> TlsContext::ForClient(const Pem& pem) {
  std::shared_ptr<TlsContext> made(new TlsContext);
  SSL_CTX* context = made->context_;
  if (pem.authorities.empty()) {
    const char* roots = std::getenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH");
    roots != nullptr ? SSL_CTX_load_verify_locations(context, roots, nullptr)
                     : SSL_CTX_set_default_verify_paths(context);
  }
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_alpn_protos(context, reinterpret_cast<const uint8_t*>(kProtocols.data()),
                          kProtocols.size());
  return made->Load(pem) ? made : nullptr;
}

std::shared_ptr<const TlsContext> TlsContext::ForServer(const Pem& pem) {
  std::shared_ptr<TlsContext> made(new TlsContext);
  SSL_CTX* context = made->context_;
  if (!pem.authorities.empty())
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_alpn_select_cb(context, ChooseHttp2, nullptr);
  // As strong as anything else in the handshake, and faster than the 256-bit keys that come first.
  SSL_CTX_set_options(context, SSL_OP_CIPHER_SERVER_PREFERENCE);
  SSL_CTX_set_ciphersuites(
      context, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256");
  SSL_CTX_set_cipher_list(context, "ECDHE+AESGCM");  // For TLS 1.2, the ones that gRPC allows.
  return made->Load(pem) ? made : nullptr;
}

bool TlsSession::IsOpening(int socket) {
  std::array<char, 4096> first = {};
  const ssize_t count = recv(socket, first.data(), first.size(), MSG_PEEK);
  return count > 0 && first[0] == SSL3_RT_HANDSHAKE &&
         absl::StrContains(absl::string_view(first.data(), count), kProtocols);
}

// OpenSSL reads from the socket, but writes into a buffer. Its own writes would raise SIGPIPE, and
// take a system call for each record.
TlsSession::TlsSession(const TlsContext& context, int socket, const std::string& server_name)
    : socket_(socket), session_(SSL_new(context.context_)) {
  if (session_ == nullptr) throw std::bad_alloc();
  SSL_set_bio(session_, BIO_new_socket(socket, BIO_NOCLOSE), BIO_new(BIO_s_mem()));
  if (server_name.empty()) {
    SSL_set_accept_state(session_);
    return;
  }
  SSL_set_connect_state(session_);
  SSL_set_default_read_buffer_len(session_, 2 * kFlushBytes);
  SSL_set_hostflags(session_, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  X509_VERIFY_PARAM* checks = SSL_get0_param(session_);
  if (X509_VERIFY_PARAM_set1_ip_asc(checks, server_name.c_str()) == 1) return;
  if (X509_VERIFY_PARAM_set1_host(checks, server_name.c_str(), 0) != 1) throw std::bad_alloc();
  SSL_set_tlsext_host_name(session_, server_name.c_str());
}

TlsSession::~TlsSession() { SSL_free(session_); }

absl::StatusOr<size_t> TlsSession::Receive(absl::Span<uint8_t> room) {
  ERR_clear_error();
  size_t filled = 0;
  do {
    size_t count = 0;
    if (SSL_read_ex(session_, room.data() + filled, room.size() - filled, &count) != 1) {
      if (SSL_get_error(session_, 0) == SSL_ERROR_WANT_READ) break;
      return TakeTlsError();
    }
    filled += count;
  } while (filled < room.size() && has_received_more());
  return filled;
}

bool TlsSession::has_received_more() const { return SSL_has_pending(session_) == 1; }
bool TlsSession::is_established() const { return SSL_is_init_finished(session_) == 1; }
bool TlsSession::is_blocked() const { return BIO_ctrl_pending(SSL_get_wbio(session_)) > 0; }

absl::StatusOr<size_t> TlsSession::Send(absl::Span<const iovec> parts) {
  TY_RETURN_IF_ERROR(Flush());
  size_t taken = 0;
  absl::Span<const uint8_t> part;
  std::array<uint8_t, kRecordBytes> gathered;
  const auto has_more = [&] {
    for (; part.empty() && !parts.empty(); parts.remove_prefix(1))
      part = {static_cast<const uint8_t*>(parts[0].iov_base), parts[0].iov_len};
    return !part.empty();
  };
  while (is_established() && !is_blocked() && taken < kMostBytesAtOnce && has_more()) {
    for (const size_t until = taken + kFlushBytes; taken < until && has_more();) {
      absl::Span<const uint8_t> record = part.subspan(0, kRecordBytes);
      if (record.size() == kRecordBytes) {
        part.remove_prefix(kRecordBytes);
      } else {  // Small parts share a record.
        size_t count = 0;
        while (count < kRecordBytes && has_more()) {
          const size_t more = std::min(part.size(), kRecordBytes - count);
          std::memcpy(&gathered[std::exchange(count, count + more)], part.data(), more);
          part.remove_prefix(more);
        }
        record = {gathered.data(), count};
      }
      if (SSL_write(session_, record.data(), static_cast<int>(record.size())) <= 0)
        return TakeTlsError();
      taken += record.size();
    }
    TY_RETURN_IF_ERROR(Flush());
  }
  return taken;
}

absl::Status TlsSession::Flush() {
  BIO* output = SSL_get_wbio(session_);
  char* bytes = nullptr;
  const size_t count = BIO_get_mem_data(output, &bytes);
  if (count == 0) return absl::OkStatus();
  const ssize_t sent = send(socket_, bytes + flushed_bytes_, count - flushed_bytes_, MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN)
    return absl::UnavailableError(std::generic_category().message(errno));
  flushed_bytes_ += std::max<ssize_t>(sent, 0);
  if (flushed_bytes_ == count) {
    BIO_reset(output);
    flushed_bytes_ = 0;
  }
  return absl::OkStatus();
}

}  // namespace tensoryard
