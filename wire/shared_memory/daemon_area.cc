#include "wire/shared_memory/daemon_area.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "tensor/status.h"
#include "wire/unix_socket.h"

namespace tensoryard {
namespace {

constexpr size_t kLeastGrantBytes = 16 << 10;
constexpr size_t kCacheLineBytes = 64;
// A smaller output would be copied into the reply's first piece anyway.
constexpr int64_t kLeastOutputBytes = 2048;

size_t RoundUp(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

}  // namespace

bool AreaBudget::TryAdd(int64_t bytes) {
  const std::lock_guard lock(mu_);
  if (used() + bytes > budget_.spare() / 4 || budget_.used() + bytes > budget_.limit())
    return false;
  reservation_.Resize(used() + bytes);
  return true;
}

void AreaBudget::Remove(int64_t bytes) {
  const std::lock_guard lock(mu_);
  reservation_.Resize(used() - bytes);
}

std::unique_ptr<DaemonArea> DaemonArea::Send(int socket, absl::string_view proof,
                                             AreaBudget& budget) {
  const int file = memfd_create("tensoryard", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (file < 0) return nullptr;
  const absl::Cleanup release = [file] { close(file); };
  // Without the seals, a client could shorten the file, and reading it would end the daemon.
  if (ftruncate(file, kAreaHeaderBytes + kAreaDataBytes) != 0 ||
      fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return nullptr;
  }
  std::unique_ptr<AreaMapping> mapping = AreaMapping::Of(file);
  if (mapping == nullptr || !SendWithFile(socket, proof, file)) return nullptr;
  return std::unique_ptr<DaemonArea>(new DaemonArea(std::move(mapping), budget));
}

DaemonArea::~DaemonArea() { budget_.Remove(static_cast<int64_t>(granted_bytes_)); }

absl::StatusOr<absl::Span<const uint8_t>> DaemonArea::TakeRequest() {
  taken_number_.store(header_.request_number, std::memory_order_relaxed);
  const size_t bytes = header_.request_bytes;
  const std::lock_guard lock(mu_);
  if (bytes > granted_bytes_)
    return Invalid("its shared memory holds %d bytes, got a request of %d", granted_bytes_, bytes);
  needed_bytes_ = std::max(needed_bytes_, bytes);
  claimed_bytes_ = 0;
  return absl::MakeConstSpan(mapping_->data(), bytes);
}

std::byte* DaemonArea::TryAllocate(int64_t bytes) {
  const std::optional<size_t> offset = bytes >= kLeastOutputBytes ? Claim(bytes) : std::nullopt;
  return offset ? reinterpret_cast<std::byte*>(mapping_->data() + *offset) : nullptr;
}

bool DaemonArea::PostReply(const grpc::ByteBuffer& reply) {
  reply.Dump(&slices_);
  const absl::Cleanup release = [this] { slices_.clear(); };
  const auto offset_of = [this](const grpc::Slice& slice) {
    return reinterpret_cast<uintptr_t>(slice.begin()) -
           reinterpret_cast<uintptr_t>(mapping_->data());
  };
  size_t outside_bytes = 0;
  for (const grpc::Slice& slice : slices_)
    outside_bytes += offset_of(slice) < kAreaDataBytes ? 0 : slice.size();
  const std::optional<size_t> start = Claim(outside_bytes);
  if (!start) return false;

  size_t free = *start;
  size_t count = 0;
  size_t piece_start = 0;
  size_t piece_end = SIZE_MAX;
  for (const grpc::Slice& slice : slices_) {
    size_t offset = offset_of(slice);
    if (offset >= kAreaDataBytes) {
      offset = std::exchange(free, free + slice.size());
      std::copy(slice.begin(), slice.end(), mapping_->data() + offset);
    }
    if (offset != piece_end) {
      if (count++ == header_.pieces.size()) return false;
      piece_start = offset;
    }
    piece_end = offset + slice.size();
    header_.pieces[count - 1].offset.store(piece_start, std::memory_order_relaxed);
    header_.pieces[count - 1].bytes.store(piece_end - piece_start, std::memory_order_relaxed);
  }
  header_.piece_count.store(count, std::memory_order_relaxed);
  header_.reply_number = taken_number_.load(std::memory_order_relaxed);
  return true;
}

bool DaemonArea::MakeRoom(size_t bytes) {
  const std::lock_guard lock(mu_);
  return Grant(bytes);
}

void DaemonArea::Shrink() {
  const std::lock_guard lock(mu_);
  if (std::exchange(needed_bytes_, 0) >= kLeastGrantBytes || granted_bytes_ <= kLeastGrantBytes)
    return;
  // Either the client sees the lower grant before it writes a request, or this sees it in use.
  header_.granted_bytes = kLeastGrantBytes;
  if (header_.is_in_use != 0) {
    header_.granted_bytes = granted_bytes_;
    return;
  }
  mapping_->FreeFrom(kLeastGrantBytes);
  budget_.Remove(static_cast<int64_t>(granted_bytes_ - kLeastGrantBytes));
  granted_bytes_ = kLeastGrantBytes;
}

void DaemonArea::Revoke() {
  header_.reply_number = 0;  // A client that is copying a reply checks this afterwards.
  mapping_->FreeFrom(0);
}

std::optional<size_t> DaemonArea::Claim(size_t bytes) {
  const std::lock_guard lock(mu_);
  if (!Grant(claimed_bytes_ + bytes)) return std::nullopt;
  return std::exchange(claimed_bytes_, RoundUp(claimed_bytes_ + bytes, kCacheLineBytes));
}

bool DaemonArea::Grant(size_t bytes) {
  if (bytes >= kAreaDataBytes) return false;
  if (bytes >= granted_bytes_) {
    const size_t grant = std::min(RoundUp(bytes + bytes / 8 + 1, kLeastGrantBytes), kAreaDataBytes);
    if (!budget_.TryAdd(static_cast<int64_t>(grant - granted_bytes_))) return false;
    header_.granted_bytes = granted_bytes_ = grant;
  }
  needed_bytes_ = std::max(needed_bytes_, bytes);
  return true;
}

}  // namespace tensoryard
