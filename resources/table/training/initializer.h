// Computes the initial values of the rows that a table creates.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "resources/table/table_settings.h"

namespace tensoryard {

// Fills a new row from the settings and the key's seedless hash alone. Users rely on getting the
// same bits from every daemon and version.
void InitializeRow(const TableSettings& settings, uint64_t key_hash, absl::Span<float> row);

// No element of a new row has a larger magnitude.
double InitialBound(const TableSettings& settings);

}  // namespace tensoryard
