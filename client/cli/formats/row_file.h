// The interfaces that each file format implements to import and export a table's rows.
// transfer_commands.cc chooses the format.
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
  std::optional<Tensor> slots = {};  // The optimizer slots. Only safetensors files hold them.
};

// The approximate size of the pages that a RowReader returns.
inline constexpr int64_t kPageBytes = 2 << 20;

struct ReadOptions {
  // The user's flags. They override what a text file's header says.
  std::optional<DType> key_dtype;
  std::optional<DType> value_dtype;
  std::optional<Shape> value_shape;
  // The layout of the table being replaced, if any. Used where neither the flags nor the file
  // decide.
  std::optional<TableLayout> existing;

  // For text.
  std::optional<char> separator;  // ' ' stands for any run of spaces and tabs.
  std::optional<char> decimal;
  std::optional<bool> header;
  int64_t skip_lines = 0;

  // For safetensors.
  std::string tensor;
  std::string keys_path;

  // Called with a message for the user when the reader skips or assumes something.
  std::function<void(const std::string&)> note = [](const std::string&) {};
};

class RowReader {
 public:
  virtual ~RowReader() = default;

  virtual const TableLayout& layout() const = 0;
  // Returns nullopt at the end. That last call also checks the file as a whole, and so can fail.
  virtual absl::StatusOr<std::optional<Rows>> NextPage() = 0;
  // How much of the file has been read, for a progress bar.
  virtual int64_t bytes_read() const = 0;
};

// Writes rows to a file, which appears under its name only when Finish succeeds.
class RowWriter {
 public:
  virtual ~RowWriter() = default;

  virtual absl::Status Write(const Rows& page) = 0;
  virtual absl::Status Finish() = 0;
};

}  // namespace tensoryard::cli
