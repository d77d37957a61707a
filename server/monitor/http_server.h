// A small HTTP server on libmicrohttpd, for --http.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "server/access/tls.h"

struct MHD_Daemon;

namespace tensoryard {

struct HttpRequest {
  std::string path;
  // Returns a query parameter, or "" if it is absent.
  std::function<std::string(const char* name)> argument;
  std::string host;
  // The Authorization header. Browsers can only send Basic authentication, so its password is
  // rewritten as "Bearer PASSWORD".
  std::string authorization;
  bool lacks_certificate = false;  // Mutual TLS is on, and the client sent no trusted certificate.
};

struct HttpResponse {
  unsigned status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
};

// Answers GET and HEAD requests with a handler. Each connection has its own thread, so the handler
// may block and must be thread-safe.
class HttpServer {
 public:
  using Handler = std::function<HttpResponse(const HttpRequest&)>;

  static constexpr unsigned kMaxConnections = 128;
  static constexpr unsigned kMaxConnectionsOfPeer = 32;
  static constexpr unsigned kIdleSeconds = 10;

  // Fails if `address` cannot be bound. A null `tls` means plain HTTP.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& address,
                                                           std::shared_ptr<const TlsFiles> tls,
                                                           Handler handler);
  // Waits for the handlers that are running.
  ~HttpServer();

  // The address with the port that was actually bound.
  const std::string& address() const { return address_; }

 private:
  friend struct HttpCallbacks;

  HttpServer(std::shared_ptr<const TlsFiles> tls, Handler handler)
      : tls_(std::move(tls)), handler_(std::move(handler)) {}

  const std::shared_ptr<const TlsFiles> tls_;
  const Handler handler_;
  MHD_Daemon* daemon_ = nullptr;
  std::string address_;
};

}  // namespace tensoryard
