#include "server/access/tls.h"

#include <gnutls/gnutls.h>
#include <gnutls/x509.h>

#include <list>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "grpc/grpc.h"
#include "grpc/grpc_security.h"
#include "grpcpp/security/server_credentials.h"

namespace tensoryard {
namespace {

gnutls_datum_t Datum(std::string& text) {
  return {reinterpret_cast<unsigned char*>(text.data()), static_cast<unsigned>(text.size())};
}

absl::Status CheckNotExpired(const gnutls_datum_t& chain) {
  gnutls_x509_crt_t first = nullptr;
  if (gnutls_x509_crt_init(&first) != 0) return absl::InternalError("no memory");
  const absl::Cleanup release = [&] { gnutls_x509_crt_deinit(first); };
  if (gnutls_x509_crt_import(first, &chain, GNUTLS_X509_FMT_PEM) != 0)
    return Invalid("--tls-cert holds no certificate in PEM");
  const absl::Time end = absl::FromTimeT(gnutls_x509_crt_get_expiration_time(first));
  if (end >= absl::Now()) return absl::OkStatus();
  return Invalid("the certificate expired at %s", absl::FormatTime(end, absl::UTCTimeZone()));
}

// Credentials that reload from a Watched<TlsFiles>. gRPC's own file watcher could load a new
// certificate before its key is written, and would then refuse every client.
class ReloadingCredentials final : public grpc::ServerCredentials {
 public:
  explicit ReloadingCredentials(const Watched<TlsFiles>& files) : files_(files) {}

  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}

 private:
  struct Fetcher {
    const Watched<TlsFiles>& files;
    // The version last given to gRPC. Needs no lock, since gRPC calls Fetch under its own.
    std::shared_ptr<const TlsFiles> given;
  };

  static grpc_ssl_certificate_config_reload_status Fetch(
      void* data, grpc_ssl_server_certificate_config** config) {
    Fetcher& fetcher = *static_cast<Fetcher*>(data);
    const std::shared_ptr<const TlsFiles> now = fetcher.files.current();
    if (std::exchange(fetcher.given, now) == now)
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair pair = {now->key.c_str(), now->certificate.c_str()};
    // gRPC insists on authorities even if it asks no client for a certificate.
    const std::string& authorities = now->client_ca.empty() ? now->certificate : now->client_ca;
    *config = grpc_ssl_server_certificate_config_create(authorities.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  int AddPortToServer(const std::string& address, grpc_server* server) override {
    const auto clients = files_.current()->client_ca.empty()
                             ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                             : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
    grpc_server_credentials* credentials = grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(
            clients, Fetch, &fetchers_.emplace_back(Fetcher{files_})));
    const absl::Cleanup release = [&] { grpc_server_credentials_release(credentials); };
    return grpc_server_add_http2_port(server, address.c_str(), credentials);
  }

  const Watched<TlsFiles>& files_;
  std::list<Fetcher> fetchers_;
};

}  // namespace

absl::StatusOr<TlsFiles> TlsFiles::Parse(const std::vector<std::string>& contents) {
  TlsFiles files = {contents.at(0), contents.at(1), contents.size() > 2 ? contents[2] : ""};
  gnutls_certificate_credentials_t trial = nullptr;
  if (gnutls_certificate_allocate_credentials(&trial) != 0) return absl::InternalError("no memory");
  const absl::Cleanup release = [&] { gnutls_certificate_free_credentials(trial); };
  const gnutls_datum_t certificate = Datum(files.certificate);
  const gnutls_datum_t key = Datum(files.key);
  const gnutls_datum_t client_ca = Datum(files.client_ca);
  if (const int error =
          gnutls_certificate_set_x509_key_mem(trial, &certificate, &key, GNUTLS_X509_FMT_PEM);
      error < 0) {
    return Invalid("expected a certificate and its unencrypted key, both in PEM (%s)",
                   gnutls_strerror(error));
  }
  TY_RETURN_IF_ERROR(CheckNotExpired(certificate));
  // An empty CA file must not turn off the verification of client certificates.
  if (contents.size() > 2 &&
      gnutls_certificate_set_x509_trust_mem(trial, &client_ca, GNUTLS_X509_FMT_PEM) <= 0) {
    return Invalid("--tls-client-ca holds no certificate in PEM");
  }
  files.context = TlsContext::ForServer({files.certificate, files.key, files.client_ca});
  return files;
}

std::shared_ptr<grpc::ServerCredentials> MakeTlsCredentials(const Watched<TlsFiles>& files) {
  return std::make_shared<ReloadingCredentials>(files);
}

}  // namespace tensoryard
