#include "server/monitor/http_server.h"

#include <gnutls/gnutls.h>
#include <gnutls/x509.h>
#include <microhttpd.h>

#include "server/net/address.h"

namespace tensoryard {
namespace {

std::string Lookup(MHD_Connection* connection, MHD_ValueKind kind, const char* name) {
  const char* value = MHD_lookup_connection_value(connection, kind, name);
  return value != nullptr ? value : "";
}

std::string AuthorizationOf(MHD_Connection* connection) {
  char* password = nullptr;
  MHD_free(MHD_basic_auth_get_username_password(connection, &password));
  const std::unique_ptr<char, void (*)(void*)> owner(password, MHD_free);
  return password != nullptr ? std::string("Bearer ") + password
                             : Lookup(connection, MHD_HEADER_KIND, "Authorization");
}

// Checked for each request. The handshake accepts clients without a certificate, since a kubelet's
// probes have none.
bool HasTrustedCertificate(MHD_Connection* connection) {
  auto* session = static_cast<gnutls_session_t>(
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session);
  std::string purpose = GNUTLS_KP_TLS_WWW_CLIENT;
  gnutls_typed_vdata_st wanted = {GNUTLS_DT_KEY_PURPOSE_OID,
                                  reinterpret_cast<unsigned char*>(purpose.data())};
  unsigned faults = 0;
  return gnutls_certificate_verify_peers(session, &wanted, 1, &faults) == 0 && faults == 0;
}

MHD_Result Send(MHD_Connection* connection, HttpResponse answer) {
  MHD_Response* response = MHD_create_response_from_buffer(answer.body.size(), answer.body.data(),
                                                           MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  const auto add = [&](const char* name, const char* value) {
    MHD_add_response_header(response, name, value);
  };
  add("Content-Type", answer.content_type.c_str());
  add("Cache-Control", "no-store");
  add("X-Content-Type-Options", "nosniff");
  add("Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'");
  if (answer.status == MHD_HTTP_UNAUTHORIZED)
    add("WWW-Authenticate", "Basic realm=\"tensoryard: the password is a token\"");
  if (answer.status == MHD_HTTP_METHOD_NOT_ALLOWED) add("Allow", "GET, HEAD");
  const MHD_Result result = MHD_queue_response(connection, answer.status, response);
  MHD_destroy_response(response);
  return result;
}

}  // namespace

struct HttpCallbacks {
  // libmicrohttpd calls this once the headers have arrived. Answering right away makes it close the
  // connection afterwards, so no request body is ever read.
  static MHD_Result Answer(void* data, MHD_Connection* connection, const char* path,
                           const char* method, const char*, const char*, size_t*, void**) {
    const HttpServer& server = *static_cast<const HttpServer*>(data);
    if (absl::string_view(method) != "GET" && absl::string_view(method) != "HEAD") {
      return Send(connection, {MHD_HTTP_METHOD_NOT_ALLOWED, "this server only answers GET\n"});
    }
    const bool is_mutual = server.tls_ != nullptr && !server.tls_->client_ca.empty();
    return Send(
        connection,
        server.handler_({path, std::bind_front(Lookup, connection, MHD_GET_ARGUMENT_KIND),
                         Lookup(connection, MHD_HEADER_KIND, "Host"), AuthorizationOf(connection),
                         is_mutual && !HasTrustedCertificate(connection)}));
  }
};

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& address,
                                                              std::shared_ptr<const TlsFiles> tls,
                                                              Handler handler) {
  std::unique_ptr<HttpServer> server(new HttpServer(std::move(tls), std::move(handler)));
  std::vector<MHD_OptionItem> options = {
      {MHD_OPTION_CONNECTION_LIMIT, kMaxConnections},
      {MHD_OPTION_PER_IP_CONNECTION_LIMIT, kMaxConnectionsOfPeer},
      {MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds}};
  const auto add = [&](MHD_OPTION option, const void* value) {
    options.push_back({option, 0, const_cast<void*>(value)});
  };
  unsigned flags = MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD;
  if (const TlsFiles* files = server->tls_.get()) {
    flags |= MHD_USE_TLS;
    add(MHD_OPTION_HTTPS_MEM_CERT, files->certificate.c_str());
    add(MHD_OPTION_HTTPS_MEM_KEY, files->key.c_str());
    add(MHD_OPTION_HTTPS_PRIORITIES, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1");
    if (!files->client_ca.empty()) add(MHD_OPTION_HTTPS_MEM_TRUST, files->client_ca.c_str());
  }
  if (const std::vector<sockaddr_storage> found = Resolve(address); !found.empty()) {
    if (found.front().ss_family == AF_INET6) flags |= MHD_USE_DUAL_STACK;
    add(MHD_OPTION_SOCK_ADDR, found.data());
    add(MHD_OPTION_END, nullptr);
    server->daemon_ =
        MHD_start_daemon(flags, 0, nullptr, nullptr, HttpCallbacks::Answer, server.get(),
                         MHD_OPTION_ARRAY, options.data(), MHD_OPTION_END);
  }
  if (server->daemon_ == nullptr) return CannotListen(address, "--http");
  server->address_ =
      WithPort(address, MHD_get_daemon_info(server->daemon_, MHD_DAEMON_INFO_BIND_PORT)->port);
  return server;
}

HttpServer::~HttpServer() {
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

}  // namespace tensoryard
