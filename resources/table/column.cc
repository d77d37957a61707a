#include "resources/table/column.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "resources/thread_pool.h"

namespace tensoryard {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;
constexpr uint64_t kFirstSlabBytes = 1024;

size_t RoundUp(size_t bytes) { return (bytes + kHugePageBytes - 1) & ~(kHugePageBytes - 1); }

std::byte* AllocateSlab(size_t bytes) {
  if (bytes < kHugePageBytes) return new (std::align_val_t{64}) std::byte[bytes];
  // Maps a huge page too much, and trims both ends to get the alignment.
  bytes = RoundUp(bytes);
  void* mapped = mmap(nullptr, bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t lead = RoundUp(address) - address;
  std::byte* slab = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(slab + bytes, kHugePageBytes - lead);
  madvise(slab, bytes, MADV_HUGEPAGE);
  return slab;
}

// Faults a huge page in on another thread. Doing so on first use takes up to milliseconds in a
// virtual machine, all of them under the table's lock. It changes no contents, so it does no harm
// if the slab is freed first; and where the kernel lacks it, first use does the work.
void PopulateSoon(std::byte* page) {
  static auto* populator = new ThreadPool(1);
  populator->Schedule([page] { madvise(page, kHugePageBytes, MADV_POPULATE_WRITE); });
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

void Column::Grow() {
  const int64_t capacity = ((int64_t{1} << slab_count_) - 1) << first_shift_;
  if (row_count_ == capacity) {
    slabs_[slab_count_] = AllocateSlab(SlabBytes(slab_count_));
    ++slab_count_;
    populated_bytes_ = kHugePageBytes;
  }
  // Keeps one whole huge page ready beyond the one that is being filled.
  std::byte* slab = slabs_[slab_count_ - 1];
  if (populated_bytes_ < SlabBytes(slab_count_ - 1) &&
      Address(row_count_) + kHugePageBytes >= slab + populated_bytes_) {
    PopulateSoon(slab + populated_bytes_);
    populated_bytes_ += kHugePageBytes;
  }
  if (is_string_) {
    std::uninitialized_value_construct_n(reinterpret_cast<absl::string_view*>(Address(row_count_)),
                                         width_);
  }
  ++row_count_;
}

void Column::Discard(int64_t begin, int64_t end) {
  static const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  for (size_t slab = 0; slab < slab_count_; ++slab) {
    const int64_t first = std::max(begin, ((int64_t{1} << slab) - 1) << first_shift_);
    const int64_t last = std::min(end, ((int64_t{2} << slab) - 1) << first_shift_);
    if (first >= last) continue;
    // Or the kernel would in time fill the gap, to make a huge page of it again.
    if (SlabBytes(slab) >= kHugePageBytes)
      madvise(slabs_[slab], RoundUp(SlabBytes(slab)), MADV_NOHUGEPAGE);
    void* start = Address(first);
    size_t bytes = (last - first) * row_bytes_;
    if (std::align(page_bytes, page_bytes, start, bytes) != nullptr)
      madvise(start, bytes / page_bytes * page_bytes, MADV_DONTNEED);
  }
}

void Column::StoreStrings(RowNumber row, const std::byte* elements) {
  auto* cells = reinterpret_cast<absl::string_view*>(Address(row));
  const auto* texts = reinterpret_cast<const absl::string_view*>(elements);
  for (int64_t i = 0; i < width_; ++i) {
    if (!cells[i].empty()) text_bytes_ -= cells[i].size() + kStringOverheadBytes;
    delete[] cells[i].data();
    cells[i] = {};
    if (texts == nullptr || texts[i].empty()) continue;
    char* copy = new char[texts[i].size()];
    std::copy(texts[i].begin(), texts[i].end(), copy);
    cells[i] = {copy, texts[i].size()};
    text_bytes_ += texts[i].size() + kStringOverheadBytes;
  }
}

}  // namespace tensoryard
