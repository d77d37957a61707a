#include "files/arrow_io.h"

#include <algorithm>
#include <utility>

#include "arrow/buffer.h"
#include "arrow/util/future.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {

class ArrowIo::Pool final : public arrow::MemoryPool {
 public:
  explicit Pool(ArrowIo& owner) : owner_(owner), held_(owner.allocator_.budget) {}

  arrow::Status Allocate(int64_t size, int64_t alignment, uint8_t** out) override {
    return Grow(size, [&] { return system_.Allocate(size, alignment, out); });
  }
  arrow::Status Reallocate(int64_t old_size, int64_t size, int64_t alignment,
                           uint8_t** bytes) override {
    ARROW_RETURN_NOT_OK(
        Grow(size, [&] { return system_.Reallocate(old_size, size, alignment, bytes); }));
    held_.Resize(bytes_ -= old_size);
    return arrow::Status::OK();
  }
  void Free(uint8_t* bytes, int64_t size, int64_t alignment) override {
    system_.Free(bytes, size, alignment);
    held_.Resize(bytes_ -= size);
  }

  int64_t bytes_allocated() const override { return bytes_; }
  int64_t total_bytes_allocated() const override { return system_.total_bytes_allocated(); }
  int64_t num_allocations() const override { return system_.num_allocations(); }
  std::string backend_name() const override { return system_.backend_name(); }

 private:
  arrow::Status Grow(int64_t size, const auto& allocate) {
    if (size < 0 || size > int64_t{1} << 48)
      return arrow::Status::Invalid("a size of ", size, " bytes is impossible");
    const absl::StatusOr<Reservation> room = owner_.allocator_.Reserve(size);
    if (!room.ok()) return owner_.Refuse(room.status());
    ARROW_RETURN_NOT_OK(allocate());
    held_.Resize(bytes_ += size);
    return arrow::Status::OK();
  }

  ArrowIo& owner_;
  arrow::MemoryPool& system_ = *arrow::system_memory_pool();
  Reservation held_;
  int64_t bytes_ = 0;
};

class ArrowIo::File final : public arrow::io::RandomAccessFile {
 public:
  File(ArrowIo& owner, std::shared_ptr<InputFile> file) : owner_(owner), file_(std::move(file)) {}

  arrow::Result<int64_t> Read(int64_t count, void* out) override {
    const absl::StatusOr<int64_t> done = file_->ReadAt(position_, count, out);
    if (!done.ok()) return owner_.Refuse(done.status());
    position_ += *done;
    owner_.bytes_read_ += *done;
    return *done;
  }
  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t count) override {
    if (!file_->is_pipe()) count = std::min(count, std::max<int64_t>(0, file_->size() - position_));
    ARROW_ASSIGN_OR_RAISE(auto buffer, arrow::AllocateResizableBuffer(count, owner_.pool()));
    ARROW_ASSIGN_OR_RAISE(count, Read(count, buffer->mutable_data()));
    ARROW_RETURN_NOT_OK(buffer->Resize(count, /*shrink_to_fit=*/false));
    return buffer;
  }
  // Arrow's own would start a pool of threads.
  arrow::Future<std::shared_ptr<arrow::Buffer>> ReadAsync(const arrow::io::IOContext&,
                                                          int64_t position, int64_t count,
                                                          bool allow_short_read) override {
    return ReadAt(position, count, allow_short_read);
  }
  arrow::Status Seek(int64_t position) override {
    position_ = position;
    return position < 0 ? arrow::Status::Invalid("an offset is negative") : arrow::Status::OK();
  }
  arrow::Result<int64_t> Tell() const override { return position_; }
  arrow::Result<int64_t> GetSize() override { return file_->size(); }
  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }

 private:
  ArrowIo& owner_;
  const std::shared_ptr<InputFile> file_;
  int64_t position_ = 0;
};

ArrowIo::ArrowIo(std::shared_ptr<InputFile> file, const Allocator& allocator)
    : allocator_(allocator),
      pool_(std::make_unique<Pool>(*this)),
      file_(std::make_shared<File>(*this, std::move(file))) {}

ArrowIo::~ArrowIo() = default;

arrow::MemoryPool* ArrowIo::pool() const { return pool_.get(); }
std::shared_ptr<arrow::io::RandomAccessFile> ArrowIo::file() const { return file_; }

arrow::Status ArrowIo::Refuse(const absl::Status& status) {
  refusal_ = status;
  return arrow::Status::IOError(std::string(status.message()));
}

absl::Status ArrowIo::Convert(const arrow::Status& status) {
  const absl::Status refusal = std::exchange(refusal_, absl::OkStatus());
  if (status.ok()) return absl::OkStatus();
  if (!refusal.ok()) return refusal;
  const absl::string_view message = status.message();
  return absl::DataLossError(Printable(Truncate(message.substr(0, message.find('\n')), 500)));
}

}  // namespace tensoryard
