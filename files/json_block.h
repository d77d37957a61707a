// Collects lines of JSON for Arrow's parser, and refuses those that would harm it.
#pragma once

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"

namespace tensoryard {

class JsonBlock {
 public:
  // Only the top-level fields in `kept` are kept, or all if that is empty. It must outlive the
  // block.
  explicit JsonBlock(const absl::flat_hash_set<std::string>& kept) : kept_(kept) {}

  // Appends `line`, with null for each NaN, which Python writes although JSON has none. Fails
  // unless it is one object, nested within kMaxNesting, since Arrow recurses into what it has
  // parsed.
  absl::Status Append(absl::string_view line);

  const std::string& text() const { return text_; }
  int64_t fields() const { return std::ssize(fields_); }
  // Arrow gives each field a cell in every object, so this grows quadratically if keys rarely
  // repeat.
  bool is_full() const { return cells() > kMaxCells / 8; }

 private:
  static constexpr int64_t kMaxCells = 16 << 20;

  int64_t cells() const { return fields() * objects_; }

  const absl::flat_hash_set<std::string>& kept_;
  std::string text_;
  absl::flat_hash_set<size_t> fields_;  // The hashes of their paths.
  int64_t objects_ = 0;
};

}  // namespace tensoryard
