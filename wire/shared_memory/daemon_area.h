// The daemon's end of an area, and the memory that all areas take.
#pragma once

#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "grpcpp/support/byte_buffer.h"
#include "tensor/memory.h"
#include "wire/shared_memory/area.h"

namespace tensoryard {

// Counts the bytes that areas have been granted toward the daemon's memory limit. They get at most
// a quarter of its spare room, and nothing more while the limit is reached. A client without a
// grant still has its socket. Thread-safe.
class AreaBudget {
 public:
  // `budget` must outlive this object.
  explicit AreaBudget(MemoryBudget& budget)
      : budget_(budget), account_(budget.OpenAccount()), reservation_(account_.get()) {}

  bool TryAdd(int64_t bytes);
  void Remove(int64_t bytes);
  int64_t used() const { return account_->used(); }

 private:
  const MemoryBudget& budget_;
  const std::shared_ptr<MemoryBudget> account_;
  std::mutex mu_;
  Reservation reservation_;  // Guarded by mu_.
};

// Takes requests from an area, and posts their replies. The client can write any of the area at any
// time, so this keeps its own copy of every number that it relies on, and checks those it reads.
//
// has_request, set_watched and TryAllocate are thread-safe. Call the rest from one thread at a
// time.
class DaemonArea final : public ReplyMemory {
 public:
  // Creates an area, and sends it with `proof` over the Unix `socket`. Returns null on failure. The
  // area has no grant until MakeRoom is called. `budget` must outlive it.
  static std::unique_ptr<DaemonArea> Send(int socket, absl::string_view proof, AreaBudget& budget);
  ~DaemonArea() override;

  bool has_request() const { return header_.request_number != taken_number_; }
  // Returns the request's bytes, which the client can still change: copy each before checking it.
  // They last until the next TryAllocate or PostReply.
  absl::StatusOr<absl::Span<const uint8_t>> TakeRequest();
  // Tells the client whether a thread polls has_request. After clearing it, poll once more.
  void set_watched(bool is_watched) { header_.is_watched = is_watched ? 1 : 0; }

  std::byte* TryAllocate(int64_t bytes) override;
  // Copies into the area those parts of `reply` that are not from TryAllocate, and posts it.
  // Returns false if it does not fit, and must go through the socket.
  bool PostReply(const grpc::ByteBuffer& reply);
  // Whether the reply just posted needs a ring.
  bool is_client_asleep() const { return header_.is_client_asleep != 0; }

  // Raises the grant to hold a message of `bytes`. Returns false if it cannot.
  bool MakeRoom(size_t bytes);
  // Lowers the grant to the least, if nothing has needed more since the last call and the client is
  // between calls. Requires that no request is running, and that no reply is being sent.
  void Shrink();
  // Frees the data even if the client keeps it mapped. A reply that it has not read is lost.
  void Revoke();

 private:
  DaemonArea(std::unique_ptr<AreaMapping> mapping, AreaBudget& budget)
      : mapping_(std::move(mapping)), budget_(budget) {}

  // Returns the offset of `bytes` that are free until the next request, or nullopt.
  std::optional<size_t> Claim(size_t bytes);
  bool Grant(size_t bytes);  // Requires mu_.

  const std::unique_ptr<AreaMapping> mapping_;
  AreaHeader& header_ = mapping_->header();
  AreaBudget& budget_;
  std::atomic<uint32_t> taken_number_ = 0;
  std::vector<grpc::Slice> slices_;  // A member, so that it is allocated once.
  std::mutex mu_;                    // Guards the rest.
  size_t granted_bytes_ = 0;
  size_t claimed_bytes_ = 0;
  size_t needed_bytes_ = 0;  // The most that a message has needed since the last Shrink.
};

}  // namespace tensoryard
