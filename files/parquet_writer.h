// Writes tensors as the columns of a Parquet file.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tensor/value.h"

namespace tensoryard {

class ParquetWriter {
 public:
  struct Field {
    std::string name;
    DType dtype;  // Neither complex nor bfloat16, which Parquet lacks.
    Shape shape;  // Of a cell. Each axis becomes a level of lists of fixed size.
    // Whether strings are marked as text. Readers then require them to be UTF-8.
    bool is_text = true;
  };
  using Sink = std::function<absl::Status(absl::string_view bytes)>;

  static absl::StatusOr<std::unique_ptr<ParquetWriter>> Create(const std::vector<Field>& fields,
                                                               Sink sink);
  virtual ~ParquetWriter() = default;

  // Takes a tensor for each field, with the rows along its first axis.
  virtual absl::Status Write(const TensorList& columns) = 0;
  virtual absl::Status Finish() = 0;
};

}  // namespace tensoryard
