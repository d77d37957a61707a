#include "server/native/area_door.h"

#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <sys/socket.h>

#include <array>
#include <stdexcept>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "server/net/address.h"

namespace tensoryard {
namespace {

using Greeting = std::array<char, kAreaGreeting.size() + AreaOffer::kSecretBytes>;

std::string AsSecret(const uint8_t* bytes) {
  return absl::BytesToHexString(
      {reinterpret_cast<const char*>(bytes), AreaOffer::kSecretBytes / 2});
}

}  // namespace

AreaDoor::AreaDoor(int port, std::string name, AreaBudget& budget)
    : port_(port), name_(std::move(name)), budget_(budget) {}

std::string AreaDoor::MakeSecret() {
  std::array<uint8_t, AreaOffer::kSecretBytes> bytes = {};
  if (RAND_bytes(bytes.data(), bytes.size()) != 1)
    throw std::runtime_error("the system gives no random numbers");
  return AsSecret(bytes.data());
}

std::string AreaDoor::OfferFor(int socket) const {
  if (!IsPeerOnThisHost(socket)) return "";
  const std::string ticket = MakeSecret();
  return AreaOffer{port_, name_, ticket, ProofOf(ticket)}.ToString();
}

bool AreaDoor::IsGreeted(int socket) {
  Greeting first = {};
  return recv(socket, first.data(), first.size(), MSG_PEEK) == std::ssize(first) &&
         absl::StartsWith({first.data(), first.size()}, kAreaGreeting);
}

std::unique_ptr<DaemonArea> AreaDoor::Answer(int socket) const {
  Greeting first = {};
  if (!IsUnixSocket(socket) || recv(socket, first.data(), first.size(), 0) != std::ssize(first))
    return nullptr;
  const absl::string_view ticket(&first[kAreaGreeting.size()], AreaOffer::kSecretBytes);
  return DaemonArea::Send(socket, ProofOf(ticket), budget_);
}

std::string AreaDoor::ProofOf(absl::string_view ticket) const {
  std::array<uint8_t, EVP_MAX_MD_SIZE> hash = {};
  if (HMAC(EVP_sha256(), key_.data(), static_cast<int>(key_.size()),
           reinterpret_cast<const uint8_t*>(ticket.data()), ticket.size(), hash.data(),
           nullptr) == nullptr) {
    throw std::bad_alloc();
  }
  return AsSecret(hash.data());
}

}  // namespace tensoryard
