// A container's change feed, which Container::ReadChanges reads.
#pragma once

#include <string>
#include <vector>

#include "client/cpp/table.h"

namespace tensoryard::client {

struct Change {
  enum class Type {
    kStored,   // A table stored `rows`. The values are as of when the feed was read.
    kRemoved,  // A table has lost `rows.keys`, by removal, eviction or expiry.
    kChanged,  // The resource is new, or has changed in another way: read it again.
    kDeleted,
    // These come only from ReadChangesForMirror.
    kAssigned,     // A variable has the value `rows.values`.
    kModified,     // A variable that is too large for a page was written outside any transaction.
    kTransaction,  // A transaction has a share in this page.
  };

  Type type = Type::kChanged;
  Handle handle;
  Rows rows;
  std::string position;  // Pass this to ReadChanges to continue after this change.
};

struct ChangePage {
  std::vector<Change> changes;
  std::string position;
  bool caught_up = false;  // Whether `position` is past every write acknowledged so far.
  // Whether a follower that has applied this page may have only a part of a transaction.
  bool is_torn = false;
};

}  // namespace tensoryard::client
