// Reads an import's pages while the daemon takes earlier ones.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "client/cli/formats/imported_rows.h"

namespace tensoryard::cli {

// Passes `first`, which has been read already, and the rest of `rows` to `consume`, each with
// ImportedRows::bytes_read. A thread of its own reads a few pages ahead. Stops at the first error.
absl::Status ReadAhead(ImportedRows& rows, std::optional<Rows> first,
                       const std::function<absl::Status(const Rows&, int64_t bytes_read)>& consume);

}  // namespace tensoryard::cli
