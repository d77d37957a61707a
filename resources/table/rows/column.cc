#include "resources/table/rows/column.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "base/thread_pool.h"

namespace tensoryard {
namespace {

constexpr size_t kPageBytes = 4 << 10;
constexpr size_t kHugePageBytes = 2 << 20;
constexpr uint64_t kFirstSlabBytes = 1024;
// A smaller slab counts as resident whole.
constexpr size_t kPagedSlabBytes = 4 * kPageBytes;
// A slab of this size or more is *eager*: it gets huge pages ahead of its rows. The two extra huge
// pages are at most an eighth of the column.
constexpr size_t kEagerSlabBytes = 32 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1.

size_t RoundUp(size_t bytes) { return (bytes + kHugePageBytes - 1) & ~(kHugePageBytes - 1); }
size_t RoundDown(size_t bytes) { return bytes & ~(kHugePageBytes - 1); }

// Gives the whole pages in this range back to the system.
void DiscardPages(void* start, size_t bytes) {
  static const size_t page_bytes = sysconf(_SC_PAGESIZE);
  if (std::align(page_bytes, page_bytes, start, bytes) != nullptr)
    madvise(start, bytes / page_bytes * page_bytes, MADV_DONTNEED);
}

std::byte* AllocateSlab(size_t bytes) {
  if (bytes < kHugePageBytes) {
    auto* slab = new (std::align_val_t{64}) std::byte[bytes];
    // Pages that malloc reuses may be resident already.
    if (bytes >= kPagedSlabBytes) DiscardPages(slab, bytes);
    return slab;
  }
  // Maps a huge page too much, and trims both ends to get the alignment.
  const size_t mapped_bytes = RoundUp(bytes);
  void* mapped = mmap(nullptr, mapped_bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t lead = RoundUp(address) - address;
  std::byte* slab = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(slab + mapped_bytes, kHugePageBytes - lead);
  madvise(slab, mapped_bytes, MADV_NOHUGEPAGE);
  if (bytes >= kEagerSlabBytes) madvise(slab, RoundDown(bytes), MADV_HUGEPAGE);
  return slab;
}

// Collapses or faults in a huge page on a background thread, because that can take milliseconds in
// a virtual machine and the caller holds the table's lock. The advice changes no contents, so it is
// harmless if the slab is freed first. A kernel that lacks the advice does the work later.
void AdviseSoon(std::byte* page, int advice, std::weak_ptr<char> is_wanted) {
  static auto* adviser = new ThreadPool(1);
  adviser->Schedule([=, is_wanted = std::move(is_wanted)] {
    if (!is_wanted.expired()) madvise(page, kHugePageBytes, advice);
  });
}

void FreeSlab(std::byte* slab, size_t bytes) {
  if (bytes < kHugePageBytes) {
    operator delete[](slab, std::align_val_t{64});
  } else {
    munmap(slab, RoundUp(bytes));
  }
}

}  // namespace

Column::Column(DType dtype, int64_t width)
    : is_string_(dtype == DType::kString),
      width_(width),
      row_bytes_(width * ElementSize(dtype)),
      first_shift_(std::bit_width(kFirstSlabBytes / 2 / std::max<uint64_t>(row_bytes_, 1))) {}

Column::~Column() {
  for (int64_t row = 0; is_string_ && row < row_count_; ++row) Release(row);
  for (size_t slab = 0; slab < slab_count_; ++slab) FreeSlab(slabs_[slab], SlabBytes(slab));
}

int64_t Column::slack_bytes() const {
  if (slab_count_ == 0) return 0;
  const size_t slab_bytes = SlabBytes(slab_count_ - 1);
  // Once a column has shrunk, its first slabs lie among freed memory, and keep the rest of their
  // pages resident.
  const int64_t gaps = texts_.gap_bytes() +
                       std::min<int64_t>((most_rows_ - row_count_) * row_bytes_, 3 * kPageBytes);
  if (slab_bytes < kPagedSlabBytes) return gaps + slab_bytes - LastSlabUsedBytes();
  return gaps + (slab_bytes < kEagerSlabBytes ? 2 * kPageBytes : 2 * kHugePageBytes);
}

void Column::Grow() {
  if (row_count_ == FirstRowOf(slab_count_)) {
    slabs_[slab_count_] = AllocateSlab(SlabBytes(slab_count_));
    ++slab_count_;
    huge_bytes_ = 0;
  }
  if (is_string_) {
    std::uninitialized_value_construct_n(reinterpret_cast<absl::string_view*>(Address(row_count_)),
                                         width_);
  }
  most_rows_ = std::max(most_rows_, ++row_count_);
  if (SlabBytes(slab_count_ - 1) >= kHugePageBytes) AdvanceHugePages();
}

void Column::AdvanceHugePages() {
  const size_t slab_bytes = SlabBytes(slab_count_ - 1);
  const bool is_eager = slab_bytes >= kEagerSlabBytes;
  // An eager slab keeps one whole page ready beyond the one that is being filled.
  const size_t wanted =
      RoundDown(std::min(LastSlabUsedBytes() + (is_eager ? 2 * kHugePageBytes : 0), slab_bytes));
  for (; huge_bytes_ < wanted; huge_bytes_ += kHugePageBytes) {
    std::byte* page = slabs_[slab_count_ - 1] + huge_bytes_;
    if (wants_pages_ == nullptr) wants_pages_ = std::make_shared<char>();
    if (!is_eager) madvise(page, kHugePageBytes, MADV_HUGEPAGE);
    AdviseSoon(page, is_eager ? MADV_POPULATE_WRITE : kCollapse, wants_pages_);
  }
}

void Column::Move(RowNumber from, RowNumber to) {
  std::memcpy(Address(to), Address(from), row_bytes_);
  if (is_string_)
    std::fill_n(reinterpret_cast<absl::string_view*>(Address(from)), width_, absl::string_view());
}

void Column::Truncate(int64_t count) {
  if (count == row_count_) return;
  row_count_ = count;
  rows_to_pack_ = std::min(rows_to_pack_, count);
  wants_pages_ = nullptr;
  for (; slab_count_ > 0 && FirstRowOf(slab_count_ - 1) >= count; --slab_count_)
    FreeSlab(slabs_[slab_count_ - 1], SlabBytes(slab_count_ - 1));
  if (slab_count_ == 0) return;
  std::byte* slab = slabs_[slab_count_ - 1];
  const size_t slab_bytes = SlabBytes(slab_count_ - 1);
  size_t kept = LastSlabUsedBytes();
  huge_bytes_ = RoundDown(kept);
  if (slab_bytes >= kEagerSlabBytes) {
    kept = std::min(RoundUp(kept), slab_bytes);
  } else if (slab_bytes >= kHugePageBytes) {
    // Without this, the kernel would in time refill the discarded range to make a huge page.
    madvise(slab + huge_bytes_, RoundUp(slab_bytes) - huge_bytes_, MADV_NOHUGEPAGE);
  }
  if (slab_bytes >= kPagedSlabBytes) DiscardPages(slab + kept, slab_bytes - kept);
}

void Column::Pack(int64_t most_bytes) {
  if (rows_to_pack_ == 0) {
    texts_.BeginPacking();
    rows_to_pack_ = row_count_;
  }
  while (rows_to_pack_ > 0 && most_bytes > 0) {
    auto* cells = reinterpret_cast<absl::string_view*>(Address(--rows_to_pack_));
    for (absl::string_view& cell : absl::MakeSpan(cells, width_)) {
      constexpr int64_t kCostOfMove = 256;  // In bytes that could be copied in that time.
      most_bytes -= kCostOfMove + cell.size();
      if (!cell.empty()) cell = {texts_.Move(cell.data(), cell.size()), cell.size()};
    }
  }
}

void Column::StoreStrings(RowNumber row, const std::byte* elements) {
  auto* cells = reinterpret_cast<absl::string_view*>(Address(row));
  const auto* texts = reinterpret_cast<const absl::string_view*>(elements);
  for (int64_t i = 0; i < width_; ++i) {
    if (!cells[i].empty()) {
      text_bytes_ -= cells[i].size() + kStringOverheadBytes;
      texts_.Free(cells[i].data(), cells[i].size());
    }
    cells[i] = {};
    if (texts == nullptr || texts[i].empty()) continue;
    char* copy = texts_.Allocate(texts[i].size());
    std::copy(texts[i].begin(), texts[i].end(), copy);
    cells[i] = {copy, texts[i].size()};
    text_bytes_ += texts[i].size() + kStringOverheadBytes;
  }
}

}  // namespace tensoryard
