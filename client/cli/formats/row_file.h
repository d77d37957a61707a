// Files that hold a table's rows.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/table.h"

namespace tensoryard::cli {

using client::TableLayout;

struct Rows : client::Rows {
  std::optional<Tensor> slots = {};  // The optimizer's state, which only safetensors hold.
};

// About what a reader puts in one page.
inline constexpr int64_t kPageBytes = 2 << 20;

struct ReadOptions {
  // What the user asked for. It wins over what a text file says of itself.
  std::optional<DType> key_dtype;
  std::optional<DType> value_dtype;
  std::optional<Shape> value_shape;
  // Of the table that is being replaced. It fills in what nothing else settles.
  std::optional<TableLayout> existing;

  // For text.
  std::optional<char> separator;  // ' ' is any run of spaces and tabs.
  std::optional<char> decimal;
  std::optional<bool> header;
  int64_t skip_lines = 0;

  // For safetensors.
  std::string tensor;
  std::string keys_path;

  // Told what the reader skipped or assumed.
  std::function<void(const std::string&)> note = [](const std::string&) {};
};

class RowReader {
 public:
  virtual ~RowReader() = default;

  virtual const TableLayout& layout() const = 0;
  // Empty at the end, which is when checks on the file as a whole can still fail.
  virtual absl::StatusOr<std::optional<Rows>> NextPage() = 0;
  // How much of the file lies behind, for a progress bar.
  virtual int64_t bytes_read() const = 0;
};

// The file appears under its name only on Finish, and whole.
class RowWriter {
 public:
  virtual ~RowWriter() = default;

  virtual absl::Status Write(const Rows& page) = 0;
  virtual absl::Status Finish() = 0;
};

}  // namespace tensoryard::cli
