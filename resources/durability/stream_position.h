// Positions in a shard's replication stream.
#pragma once

#include <cstdint>

namespace tensoryard {

// A place in the stream of records that a shard's primary sends to its standbys.
struct StreamPosition {
  // Whether two daemons at these positions hold the same stored data.
  bool IsAt(const StreamPosition& other) const {
    return history == other.history && sequence == other.sequence;
  }

  // A random id for a stretch of the stream. It changes with the primary, and after a write whose
  // outcome on the primary's disk is unknown. 0 matches no other daemon's.
  uint64_t history = 0;
  uint64_t sequence = 0;  // Counts all records, through every history.
  uint64_t term = 0;      // The term of the primary that made the record.
  // The sequence number of the last record that changed stored data. Together with `term` it says
  // which of two copies holds more, whatever `memory` containers have done since.
  uint64_t last_write = 0;
};

}  // namespace tensoryard
