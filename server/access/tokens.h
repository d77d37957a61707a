#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "resources/access/access.h"

namespace tensoryard {

// The tokens of a file, in the format of docs/access.md. It keeps only their digests. Immutable.
class Tokens {
 public:
  // Of one file. An error gives a line's number, and never any of its text.
  static absl::StatusOr<Tokens> Parse(const std::vector<std::string>& contents);

  // Null for an unknown token. The time that it takes tells nothing of the known ones.
  AccessPtr Find(absl::string_view token) const;

 private:
  using Digest = std::array<uint64_t, 4>;
  struct Entry {
    Digest digest;
    AccessPtr access;
  };

  static Digest DigestOf(absl::string_view token);
  absl::Status Add(absl::string_view line);

  absl::flat_hash_map<uint64_t, Entry> entries_;  // By the digest's first word.
};

}  // namespace tensoryard
