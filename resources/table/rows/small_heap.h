// An allocator whose owner can defragment it, so that a table that shrinks gives memory back.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

namespace tensoryard {

// Memory for the many small arrays of one owner, such as a column's strings. Not thread-safe.
//
// Arrays come from malloc, which cannot give a page back while any array lies on it. So once many
// have been freed, the owner *packs* the rest: it calls BeginPacking, and then Move for each array,
// which copies the array into a block that has no gaps. The owner must free every array before
// destroying the heap.
class SmallHeap {
 public:
  char* Allocate(size_t bytes);
  void Free(const void* array, size_t bytes);

  bool needs_packing() const { return IsWorthFreeing(peak_bytes_ - bytes_ + gap_bytes()); }
  void BeginPacking();
  // Gives the array's new address, which may be the old one.
  char* Move(const void* array, size_t bytes);

  // The bytes in blocks that no live array uses.
  int64_t gap_bytes() const { return block_bytes_ - packed_bytes_; }

 private:
  struct Block {
    std::unique_ptr<char[]> start;
    size_t size = 0;
    size_t filled = 0;
    int64_t array_count = 0;
  };
  using Blocks = std::map<const void*, Block>;

  bool IsWorthFreeing(int64_t bytes) const;
  // The block that holds `array`, or blocks_.end() if the array came straight from malloc.
  Blocks::iterator BlockOf(const void* array);
  char* AllocateInBlock(size_t bytes);

  // These count the small arrays only. The peak is since the last packing began.
  int64_t bytes_ = 0;
  int64_t peak_bytes_ = 0;
  int64_t packed_bytes_ = 0;
  int64_t block_bytes_ = 0;
  int64_t unmoved_bytes_ = 0;
  Blocks blocks_;  // By their start.
  Block* open_block_ = nullptr;
  // Whether this packing moves arrays out of blocks and back to malloc. It does so when arrays are
  // being replaced rather than freed, because malloc reuses their room and a block cannot.
  bool moves_to_malloc_ = false;
};

}  // namespace tensoryard
