// The latest failures of ops and calls, for the status page.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "resources/access/access.h"
#include "resources/commit/effect.h"
#include "tensor/value.h"

namespace tensoryard {

// Whether a status means that something went wrong. A client that cancels has what it wanted, and
// OUT_OF_RANGE is how an op that `waits` learns of a close.
bool IsFailure(absl::StatusCode code, bool waits);

// Names the sender for people, by its token and its address as far as they are known.
std::string DescribeSender(const Sender& sender);

// A call's failure names its resource only in words. These two carry the resource beside them.
absl::Status WithSubject(absl::Status status, const Handle& subject);
std::optional<Handle> SubjectIn(const absl::Status& status);

// Counts repeats of a failure in one entry, and keeps few entries for each op, so that a client
// that fails in a loop does not push out a rare failure. Thread-safe.
class FailureLog {
 public:
  static constexpr int kMaxEntriesOfOp = 8;
  static constexpr size_t kMaxEntries = 256;
  static constexpr size_t kMaxMessageBytes = 600;

  struct Entry {
    // These four are the same in all repeats.
    std::string op;
    Handle subject;  // Only its container and its name. Both may be empty.
    absl::StatusCode code = absl::StatusCode::kOk;
    std::optional<std::string> token;  // The name of the sender's Access, if it had any.

    // The container that the message is about, or "*" if it could be about any.
    std::string container;
    std::string message;
    std::string sender;
    Instant latest;
    int64_t count = 1;
  };

  void Add(const Sender& sender, const std::optional<Handle>& subject, std::string container,
           const absl::Status& status);
  // The failures of the viewer's own token and of the containers that it may read, latest first.
  std::vector<Entry> VisibleTo(const Access& viewer) const;

 private:
  mutable Mutex mu_;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mu_);  // Latest first.
};

}  // namespace tensoryard
