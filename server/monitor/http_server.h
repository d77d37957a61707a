#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/access/tls.h"

struct MHD_Daemon;

namespace tensoryard {

struct HttpRequest {
  std::string path;
  std::function<std::string(const char* name)> argument;  // Of the query; empty if absent.
  std::string host;
  // A password of Basic authentication, which is what a browser can send, comes as a bearer token.
  std::string authorization;
  bool lacks_certificate = false;  // That mutual TLS asks for.
};

struct HttpResponse {
  unsigned status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
};

// Answers GET and HEAD. Each connection has a thread, so the handler may block.
class HttpServer {
 public:
  using Handler = std::function<HttpResponse(const HttpRequest&)>;

  static constexpr unsigned kMaxConnections = 128;
  static constexpr unsigned kMaxConnectionsOfPeer = 32;
  static constexpr unsigned kIdleSeconds = 10;

  // `tls` may be null.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& address,
                                                           std::shared_ptr<const TlsFiles> tls,
                                                           Handler handler);
  // Waits for the handlers that are running.
  ~HttpServer();

  // With the port that was really bound.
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
