// What Arrow needs from us to read a file: its bytes, memory, and a way back for errors.
#pragma once

#include <exception>
#include <memory>
#include <type_traits>

#include "arrow/io/interfaces.h"
#include "arrow/memory_pool.h"
#include "arrow/result.h"
#include "files/input_file.h"
#include "tensor/memory.h"

namespace tensoryard {

// Lets Arrow read one file, with memory that is charged to an allocator. It must outlive the Arrow
// objects that use its pool or its file. Use it from one thread at a time.
class ArrowIo {
 public:
  // `file` may be null, if only the pool is needed.
  ArrowIo(std::shared_ptr<InputFile> file, const Allocator& allocator);
  ~ArrowIo();

  arrow::MemoryPool* pool() const;
  std::shared_ptr<arrow::io::RandomAccessFile> file() const;
  const Allocator& allocator() const { return allocator_; }
  int64_t bytes_read() const { return bytes_read_; }

  // Calls `call`, which returns an arrow::Status or arrow::Result and may throw, and converts the
  // result. Our own refusals of memory and reads come back as they were. Other errors are
  // DATA_LOSS.
  template <typename Function>
  auto Call(const Function& call) {
    using Result = decltype(call());
    Result result = [&]() -> Result {
      try {
        return call();
      } catch (const std::exception& error) {
        return arrow::Status::Invalid(error.what());
      }
    }();
    if constexpr (std::is_same_v<Result, arrow::Status>) {
      return Convert(result);
    } else {
      using Converted = absl::StatusOr<typename Result::ValueType>;
      return result.ok() ? Converted(std::move(result).ValueUnsafe()) : Convert(result.status());
    }
  }

 private:
  class Pool;
  class File;

  absl::Status Convert(const arrow::Status& status);
  // Notes our own error for Convert, and returns its stand-in for Arrow.
  arrow::Status Refuse(const absl::Status& status);

  const Allocator allocator_;
  const std::unique_ptr<Pool> pool_;
  const std::shared_ptr<File> file_;
  absl::Status refusal_;
  int64_t bytes_read_ = 0;
};

}  // namespace tensoryard
