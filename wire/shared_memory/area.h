// The memory that one client connection shares with a daemon on its host, called an *area*.
//
// An area is an addition to a SocketCall on a Unix socket. Requests and replies that fit pass
// through the area, and all others through the socket. The socket also wakes a side that sleeps,
// and tells each side when the other has gone. docs/architecture.md has the steps.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace tensoryard {

// The first page of an area. The Python client has the same layout in _shared_area.py. Fields that
// change at different times have cache lines of their own.
struct AreaHeader {
  using Word = std::atomic<uint32_t>;
  // A range of the area's data.
  struct Piece {
    Word offset;
    Word bytes;
  };

  // The client writes these. It posts a request, which starts at offset 0, by changing its number.
  // That number is never 0.
  alignas(64) Word request_number;
  Word request_bytes;
  alignas(64) Word is_client_asleep;  // If set, a reply needs a ring on the socket.
  alignas(64) Word is_in_use;  // Set from before a request is written until its reply is read.

  // The daemon writes these. It posts a reply, the concatenation of the pieces, by giving it the
  // request's number.
  alignas(64) Word reply_number;
  Word piece_count;
  Word is_watched;     // If not set, a request needs a ring on the socket.
  Word granted_bytes;  // How much of the data the client may use.
  std::array<Piece, 480> pieces;
};

inline constexpr size_t kAreaHeaderBytes = 4096;
inline constexpr size_t kAreaDataBytes = 16 << 20;
static_assert(sizeof(AreaHeader) <= kAreaHeaderBytes);

// An area in this process's address space. Its pages take memory only once they are touched.
class AreaMapping {
 public:
  // Returns null if `file` cannot be mapped. `file` may be closed afterwards.
  static std::unique_ptr<AreaMapping> Of(int file);
  AreaMapping(const AreaMapping&) = delete;
  AreaMapping& operator=(const AreaMapping&) = delete;
  ~AreaMapping();

  AreaHeader& header() const { return *reinterpret_cast<AreaHeader*>(start_); }
  uint8_t* data() const { return start_ + kAreaHeaderBytes; }
  // Frees the pages of the data from `offset` on, in every process. They read as zeros afterwards.
  void FreeFrom(size_t offset) const;

 private:
  explicit AreaMapping(uint8_t* start) : start_(start) {}

  uint8_t* const start_;
};

// What a daemon tells a client that may be on its host, with the first reply of a connection.
//
// To take it up, the client connects to the Unix socket and sends kAreaGreeting and the ticket. The
// daemon sends back the proof and an area's file. Only that daemon knows the proof, so a client
// never gives its token to another program that has taken the socket's name.
struct AreaOffer {
  static constexpr size_t kSecretBytes = 32;  // The length of a ticket, and of a proof.

  static std::optional<AreaOffer> Parse(absl::string_view text);
  std::string ToString() const;

  // The daemon's TCP port, or 0 on a Unix socket. A client that has dialed another is behind a
  // proxy, which it must not bypass.
  int port = 0;
  std::string name;  // An abstract socket's name. Empty for the Unix socket that the client dialed.
  std::string ticket;
  std::string proof;
};

inline constexpr absl::string_view kAreaGreeting = "tensoryard area\n";

}  // namespace tensoryard
