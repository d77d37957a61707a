#include "client/cli/formats/read_ahead.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "tensor/status.h"

namespace tensoryard::cli {

absl::Status ReadAhead(
    ImportedRows& rows, std::optional<Rows> first,
    const std::function<absl::Status(const Rows&, int64_t bytes_read)>& consume) {
  constexpr size_t kPagesAhead = 4;
  struct Read {
    absl::StatusOr<std::optional<Rows>> page;
    int64_t bytes_read;
  };
  if (!first) return absl::OkStatus();
  std::mutex mu;
  std::condition_variable_any changed;
  std::deque<Read> ready = {{std::move(first), rows.bytes_read()}};
  const std::jthread reader([&](const std::stop_token& stop) {
    for (bool has_more = true; has_more;) {
      Read read = {rows.NextPage(), rows.bytes_read()};
      has_more = read.page.ok() && read.page->has_value();
      std::unique_lock lock(mu);
      changed.wait(lock, stop, [&] { return ready.size() < kPagesAhead; });
      if (stop.stop_requested()) return;
      ready.push_back(std::move(read));
      changed.notify_all();
    }
  });
  while (true) {
    std::unique_lock lock(mu);
    changed.wait(lock, [&] { return !ready.empty(); });
    Read read = std::move(ready.front());
    ready.pop_front();
    changed.notify_all();
    lock.unlock();
    TY_ASSIGN_OR_RETURN(const std::optional<Rows> page, std::move(read.page));
    if (!page) return absl::OkStatus();
    TY_RETURN_IF_ERROR(consume(*page, read.bytes_read));
  }
}

}  // namespace tensoryard::cli
