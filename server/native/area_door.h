// Offers clients on the daemon's host an area of shared memory, and hands it to those who come.
#pragma once

#include <memory>
#include <string>

#include "wire/shared_memory/daemon_area.h"

namespace tensoryard {

// The daemon's side of AreaOffer. It keeps nothing for an offer: the proof of a ticket is its hash
// under a secret key. An area gives no rights, since the call on its socket shows a token like any
// other. Thread-safe.
class AreaDoor {
 public:
  // `port` and `name` are AreaOffer's. `budget` must outlive the areas.
  AreaDoor(int port, std::string name, AreaBudget& budget);

  // Returns a random string of AreaOffer::kSecretBytes letters and digits.
  static std::string MakeSecret();

  // Returns the offer for the client of `socket`, or an empty string if it is on another host.
  std::string OfferFor(int socket) const;

  // Whether the bytes received so far on an accepted connection ask for an area. It only peeks.
  static bool IsGreeted(int socket);
  // Reads such a greeting, and answers it with a new area. Returns null on failure.
  std::unique_ptr<DaemonArea> Answer(int socket) const;

 private:
  std::string ProofOf(absl::string_view ticket) const;

  const int port_;
  const std::string name_;
  AreaBudget& budget_;
  const std::string key_ = MakeSecret();
};

}  // namespace tensoryard
