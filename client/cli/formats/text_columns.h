// Tells what each column of a text file holds, for the key rule in column_choice.h.
#pragma once

#include <vector>

#include "client/cli/formats/column_choice.h"

namespace tensoryard::cli {

// The columns of a file whose header declares a key and then `count` numbers.
std::vector<ColumnFacts> KeyAndNumbers(size_t count);

// `rows` are the file's first. Those of another width, and repeats of the header, are passed over.
std::vector<ColumnFacts> SurveyColumns(std::vector<StringList> rows, const StringList& names,
                                       size_t width);

}  // namespace tensoryard::cli
