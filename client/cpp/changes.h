// A container's change feed, which Container::ReadChanges reads.
#pragma once

#include <string>
#include <vector>

#include "client/cpp/table.h"

namespace tensoryard::client {

struct Change {
  enum class Type {
    kStored,   // A table has `rows`, which are as they were when the change was read.
    kRemoved,  // A table has lost `rows.keys`, by removal, eviction or expiry.
    kChanged,  // The resource is new, or has changed in another way: read it again.
    kDeleted,
  };

  Type type = Type::kChanged;
  Handle handle;
  Rows rows;
  std::string position;  // From which to go on after this change.
};

struct ChangePage {
  std::vector<Change> changes;
  std::string position;
  bool caught_up = false;  // Whether every write that had been acknowledged is now behind it.
};

}  // namespace tensoryard::client
