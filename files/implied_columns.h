// The columns that a Parquet or Arrow file has without storing them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "arrow/result.h"
#include "arrow/type_fwd.h"
#include "files/columns.h"

namespace tensoryard {

class ImpliedColumns {
 public:
  // pandas keeps an index of evenly spaced integers only in the schema's metadata. `rows` counts
  // the file's rows.
  void FindIndex(const arrow::Schema& schema, const std::function<int64_t()>& rows);
  // Spark and pandas keep the columns that they partition by only in the names of folders.
  void FindPartitions(const arrow::Schema& schema, const std::string& path);

  void AppendTo(std::vector<FileColumn>& columns) const;
  bool Has(const std::string& name) const { return columns_.contains(name); }
  arrow::Result<std::shared_ptr<arrow::Array>> Read(const std::string& name, int64_t first_row,
                                                    int64_t rows, arrow::MemoryPool* pool) const;

 private:
  struct Implied {
    FileColumn column;
    std::string text;  // A partition's value.
    int64_t start = 0;
    int64_t step = 0;
  };

  std::map<std::string, Implied> columns_;
};

}  // namespace tensoryard
