// The token file of --tokens.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "resources/access/access.h"

namespace tensoryard {

// Maps each token of a token file (see docs/access.md) to its rights. It keeps only the tokens'
// SHA-256 digests. Immutable.
class Tokens {
 public:
  // Parses the one file in `contents`. An error gives the line's number but never its text, which
  // may hold a secret.
  static absl::StatusOr<Tokens> Parse(const std::vector<std::string>& contents);

  // Returns null for an unknown token. The lookup's timing reveals nothing about valid tokens.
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
