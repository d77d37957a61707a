// Imports and exports tables as safetensors files. docs/files.md describes their tensors.
#pragma once

#include <memory>
#include <string>

#include "client/cli/formats/row_file.h"

namespace tensoryard::cli {

// Decides by the file's extension or its first bytes.
bool IsSafetensors(const std::string& path);

absl::StatusOr<std::unique_ptr<RowReader>> OpenSafetensors(const std::string& path,
                                                           const ReadOptions& options);

// Each page must have optimizer slots unless `slot_width` is 0.
absl::StatusOr<std::unique_ptr<RowWriter>> CreateSafetensors(const std::string& path,
                                                             const TableLayout& layout,
                                                             int64_t slot_width);

}  // namespace tensoryard::cli
