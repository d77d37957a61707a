// The interfaces that each file format implements to import and export a table's rows.
// file_formats.cc chooses the format.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/table.h"

namespace tensoryard::cli {

using client::TableLayout;

struct Rows : client::Rows {
  std::optional<Tensor> slots = {};  // The optimizer slots. Only safetensors files hold them.
};

// The approximate size of the pages that a RowReader returns.
inline constexpr int64_t kPageBytes = 2 << 20;

// Which columns of a file make the key and the row.
struct ColumnChoice {
  StringList names;  // Of all the file's columns, or empty if it has no header.
  size_t width = 0;  // The number of the file's columns.
  std::optional<size_t> key;
  std::vector<size_t> values;
  // The names of `values`, if those are several and the file has a name for each that it alone has.
  StringList value_names;
  // Whether the first file's keys are whole numbers, and whether it writes them as floats.
  bool has_whole_keys = false;
  bool has_float_keys = false;
};

// The names that a table keeps for the columns of its rows. Empty if it has none.
inline StringList ColumnNamesOf(const TableLayout& layout) {
  const auto found = layout.settings.find("columns");
  return found != layout.settings.end() ? std::get<StringList>(found->second) : StringList();
}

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

  // At most one of these three says where the keys are.
  std::optional<std::string> key_column;
  std::string keys_path;
  bool row_numbers = false;
  StringList value_columns;
  std::string tensor;  // For a file of named arrays.
  // For each file after the first: what was chosen in the first.
  std::optional<ColumnChoice> first_choice;

  Allocator allocator;  // For Arrow, whose files can claim any size.

  bool has_keys_elsewhere() const { return row_numbers || !keys_path.empty(); }

  // Called with a message for the user when the reader skips or assumes something.
  std::function<void(const std::string&)> note = [](const std::string&) {};
};

// Reads one file. Errors name the line or the row, but not the file.
class RowReader {
 public:
  virtual ~RowReader() = default;

  // The table that the file makes. Pages may have other dtypes and shapes, which convert to it.
  const TableLayout& layout() const { return layout_; }
  // Without a key column, the keys of the pages and of the layout mean nothing.
  const ColumnChoice& choice() const { return choice_; }

  // Returns nullopt at the end. That last call also checks the file as a whole, and so can fail.
  virtual absl::StatusOr<std::optional<Rows>> NextPage() = 0;
  // How much of the file has been read, for a progress bar.
  virtual int64_t bytes_read() const = 0;

 protected:
  // Sets the layout from the flags, or else the existing table, or else what the file `suggests`.
  absl::Status ChooseLayout(const TableLayout& suggests, const ReadOptions& options);

  TableLayout layout_;
  ColumnChoice choice_;
};

// Writes rows to a file, which appears under its name only when Finish succeeds.
class RowWriter {
 public:
  virtual ~RowWriter() = default;

  virtual absl::Status Write(const Rows& page) = 0;
  virtual absl::Status Finish() = 0;
};

}  // namespace tensoryard::cli
