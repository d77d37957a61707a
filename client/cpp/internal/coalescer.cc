#include "client/cpp/internal/coalescer.h"

#include <condition_variable>
#include <future>
#include <vector>

#include "tensor/status.h"

namespace tensoryard::client {
namespace {

// With two, the daemon works on one request while the callers of the other wake.
constexpr int kMaxInFlight = 2;
// The longest that a group waits for an earlier request to finish before it is sent anyway.
constexpr std::chrono::milliseconds kPatience(2);

}  // namespace

struct Coalescer::Group {
  std::vector<Tensor> keys;
  std::condition_variable may_go;
  absl::StatusOr<Tensor> rows;
  // Unlike a latch, a promise wakes all waiters with one system call and does not spin.
  std::promise<void> answer;
  const std::shared_future<void> answered = answer.get_future();
};

absl::StatusOr<Tensor> Coalescer::Send(uint64_t table, const Tensor& keys, const Finder& find) {
  absl::StatusOr<Tensor> rows = find(keys);
  const std::lock_guard lock(mu_);
  Queue& queue = queues_[table];
  --queue.in_flight;
  if (queue.next != nullptr) {
    queue.next->may_go.notify_one();
  } else if (queue.in_flight == 0) {
    queues_.erase(table);
  }
  return rows;
}

absl::StatusOr<Tensor> Coalescer::Find(uint64_t table, const Tensor& key, const Finder& find) {
  std::unique_lock lock(mu_);
  Queue& queue = queues_[table];
  if (queue.next == nullptr && queue.in_flight < kMaxInFlight) {
    ++queue.in_flight;
    lock.unlock();
    return Send(table, key, find);
  }
  if (queue.next == nullptr) queue.next = std::make_shared<Group>();
  const std::shared_ptr<Group> group = queue.next;
  const int64_t place = std::ssize(group->keys);
  group->keys.push_back(key.Flatten());
  if (place == 0) {
    group->may_go.wait_for(lock, kPatience,
                           [&] { return queues_[table].in_flight < kMaxInFlight; });
    queues_[table] = {queues_[table].in_flight + 1, nullptr};
    lock.unlock();
    group->rows = Send(table, Tensor::Concatenate(group->keys).value(), find);
    group->answer.set_value();
  } else {
    lock.unlock();
    group->answered.wait();
  }
  const absl::Status& status = group->rows.status();
  if (absl::IsDeadlineExceeded(status) || absl::IsUnavailable(status)) return status;
  // Retry alone: another caller's key, or the size of the group, may have caused the error.
  if (!status.ok()) return find(key);
  TY_ASSIGN_OR_RETURN(const Tensor row, group->rows->Rows(place, place + 1).Clone());
  return row.Reshape(Concat(key.shape(), Dims(row.shape()).subspan(1)));
}

}  // namespace tensoryard::client
