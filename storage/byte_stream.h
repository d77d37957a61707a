// Streams of bytes that are stored or sent in chunks.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace tensoryard::storage {

class ByteSink;

// A stream of bytes to read. A subclass supplies the chunks. Not thread-safe.
class ByteSource {
 public:
  virtual ~ByteSource() = default;

  // DATA_LOSS if fewer than `count` bytes are left.
  absl::Status Read(void* destination, size_t count);
  absl::StatusOr<bool> AtEnd();
  // Returns some bytes, which are valid until the next call. They are empty only at the end.
  absl::StatusOr<absl::string_view> ReadSome();
  // Reads to the end, and keeps nothing.
  absl::Status Skip();
  // Reads to the end, and writes all the remaining bytes to `sink`.
  absl::Status CopyTo(ByteSink& sink);

 protected:
  // Returns the next chunk, which is valid until the next call. It is empty only at the end.
  virtual absl::StatusOr<absl::string_view> NextChunk() = 0;

 private:
  absl::string_view unread_;
};

// A stream of bytes to write. It buffers them, and passes a subclass whole chunks. Not thread-safe.
class ByteSink {
 public:
  // Large enough to spread the cost of a chunk, and small enough to stay in the processor's cache.
  static constexpr size_t kChunkBytes = 256 << 10;

  virtual ~ByteSink() = default;

  absl::Status Write(absl::string_view bytes);
  // Writes the last chunk. Nothing may be written afterwards.
  absl::Status Close() { return WriteChunk(buffer_, /*last=*/true); }

 protected:
  // Only the last chunk is shorter than kChunkBytes.
  virtual absl::Status WriteChunk(absl::string_view chunk, bool last) = 0;

 private:
  std::string buffer_;
};

// Gets its chunks from a function.
class FunctionSource final : public ByteSource {
 public:
  explicit FunctionSource(std::function<absl::StatusOr<absl::string_view>()> next)
      : next_(std::move(next)) {}
  // Reads from `bytes`, which must outlive this object.
  explicit FunctionSource(absl::string_view bytes)
      : next_([bytes]() mutable { return std::exchange(bytes, {}); }) {}

 private:
  absl::StatusOr<absl::string_view> NextChunk() override { return next_(); }

  const std::function<absl::StatusOr<absl::string_view>()> next_;
};

// Gives its chunks to a function.
class FunctionSink final : public ByteSink {
 public:
  explicit FunctionSink(std::function<absl::Status(absl::string_view)> take)
      : take_(std::move(take)) {}

 private:
  absl::Status WriteChunk(absl::string_view chunk, bool /*last*/) override {
    return chunk.empty() ? absl::OkStatus() : take_(chunk);
  }

  const std::function<absl::Status(absl::string_view)> take_;
};

}  // namespace tensoryard::storage
