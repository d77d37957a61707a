#include "client/cpp/internal/request_ids.h"

#include <algorithm>
#include <random>
#include <utility>

namespace tensoryard::client {

RequestIds::Loan::Loan(RequestIds& ids, v1::RequestId* id) : ids_(ids), id_(id) {
  if (id_ == nullptr) return;
  if (const std::lock_guard lock(ids_.mu_); !ids_.idle_.empty()) {
    lane_ = std::move(ids_.idle_.back());
    ids_.idle_.pop_back();
  }
  if (lane_.client.empty()) {
    std::random_device random;
    lane_.client.resize(15);  // The most that a std::string holds without an allocation.
    std::generate(lane_.client.begin(), lane_.client.end(), std::ref(random));
  }
  id_->set_client(lane_.client);
  id_->set_acknowledged(lane_.sequence);
  id_->set_sequence(++lane_.sequence);
}

RequestIds::Loan::~Loan() {
  if (id_ == nullptr) return;
  const std::lock_guard lock(ids_.mu_);
  ids_.idle_.push_back(std::move(lane_));
}

void RequestIds::Loan::MarkRetry() const {
  if (id_ == nullptr) return;
  const auto age = std::chrono::steady_clock::now() - first_sent_;
  id_->set_retry_age_micros(age / std::chrono::microseconds(1) + 1);
}

}  // namespace tensoryard::client
