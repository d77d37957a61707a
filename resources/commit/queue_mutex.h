// The lock of a target's queue of writes.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "base/mutex.h"

namespace tensoryard {

// A mutex that can be *joined* with others, after which they are one mutex for good. A write to
// several targets joins their mutexes, and can then enter all their queues at one instant. That
// keeps the queues' orders consistent, and so rules out deadlock. Targets that no chain of writes
// connects never share a lock. Thread-safe.
class QueueMutex {
 public:
  std::unique_lock<Mutex> Lock() {
    while (true) {
      Node& root = Root();
      std::unique_lock lock(root.mu);
      if (root.parent == nullptr) return lock;
    }
  }

  // The caller must hold neither mutex.
  void Join(QueueMutex& other) {
    while (true) {
      Node* larger = &Root();
      Node* smaller = &other.Root();
      if (larger == smaller) return;
      const std::scoped_lock both(larger->mu, smaller->mu);
      if (larger->parent != nullptr || smaller->parent != nullptr) continue;
      if (larger->size < smaller->size) std::swap(larger, smaller);
      larger->size += smaller->size;
      smaller->owned_parent = larger->shared_from_this();
      smaller->parent = larger;
    }
  }

 private:
  // Joined mutexes form a tree, and use the `mu` of its root.
  struct Node : std::enable_shared_from_this<Node> {
    Mutex mu;
    std::atomic<Node*> parent = nullptr;  // Set once, under `mu`.
    std::shared_ptr<Node> owned_parent;
    int64_t size = 1;  // Of the tree. Putting the smaller tree below the larger keeps paths short.
  };

  Node& Root() {
    Node* node = node_.get();
    while (Node* parent = node->parent) node = parent;
    return *node;
  }

  const std::shared_ptr<Node> node_ = std::make_shared<Node>();
};

}  // namespace tensoryard
