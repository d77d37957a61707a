#include "files/implied_columns.h"

#include <filesystem>

#include "absl/strings/numbers.h"
#include "arrow/array/builder_primitive.h"
#include "arrow/array/util.h"
#include "arrow/scalar.h"
#include "arrow/type.h"
#include "arrow/util/key_value_metadata.h"
#include "arrow/util/uri.h"
#include "nlohmann/json.hpp"

namespace tensoryard {

void ImpliedColumns::FindIndex(const arrow::Schema& schema, const std::function<int64_t()>& rows) {
  if (schema.metadata() == nullptr) return;
  const std::string text = schema.metadata()->Get("pandas").ValueOr("");
  try {
    const auto is_needed = [](int depth, nlohmann::json::parse_event_t event,
                              const nlohmann::json& key) {
      return depth <= 3 &&
             (depth != 1 || event != nlohmann::json::parse_event_t::key || key == "index_columns");
    };
    const nlohmann::json index =
        nlohmann::json::parse(text.size() < 16 << 20 ? text : "", is_needed)
            .at("index_columns")
            .at(0);
    const bool is_named = !index.at("name").is_null();
    const std::string name = is_named ? index.at("name").get<std::string>() : "__index_level_0__";
    Implied range = {
        .column = {{name}, DType::kInt64}, .start = index.at("start"), .step = index.at("step")};
    using enum FileColumn::Origin;
    range.column.origin = is_named                              ? kNamedIndex
                          : range.start == 0 && range.step == 1 ? kRowNumbers
                                                                : kUnnamedIndex;
    // The metadata outlives a filter or a concatenation of the table, and is then wrong.
    if (range.step != 0 && schema.GetAllFieldIndices(name).empty() &&
        RangeLength(range.start, index.at("stop"), range.step) == rows())
      columns_.emplace(name, range);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has no such index.
  }
}

void ImpliedColumns::FindPartitions(const arrow::Schema& schema, const std::string& path) {
  for (const std::filesystem::path& folder : std::filesystem::path(path).parent_path()) {
    const size_t equals = folder.native().find('=');
    if (equals == 0 || equals == std::string::npos) continue;
    const std::string name = arrow::util::UriUnescape(folder.native().substr(0, equals));
    Implied partition = {.column = {.path = {name}, .origin = FileColumn::Origin::kPartition},
                         .text = arrow::util::UriUnescape(folder.native().substr(equals + 1))};
    partition.column.has_nulls = partition.text == "__HIVE_DEFAULT_PARTITION__";
    if (int64_t number = 0; !partition.column.has_nulls)
      partition.column.dtype =
          absl::SimpleAtoi(partition.text, &number) && std::to_string(number) == partition.text
              ? DType::kInt64
              : DType::kString;
    if (schema.GetAllFieldIndices(name).empty()) columns_[name] = partition;
  }
}

void ImpliedColumns::AppendTo(std::vector<FileColumn>& columns) const {
  for (const auto& [name, implied] : columns_) columns.push_back(implied.column);
}

arrow::Result<std::shared_ptr<arrow::Array>> ImpliedColumns::Read(const std::string& name,
                                                                  int64_t first_row, int64_t rows,
                                                                  arrow::MemoryPool* pool) const {
  const Implied& implied = columns_.at(name);
  if (implied.column.has_nulls) return arrow::MakeArrayOfNull(arrow::null(), rows, pool);
  if (implied.column.origin == FileColumn::Origin::kPartition)
    return arrow::MakeArrayFromScalar(arrow::BinaryScalar(implied.text), rows, pool);
  arrow::Int64Builder indices(pool);
  for (uint64_t row = first_row; indices.length() < rows; ++row)
    ARROW_RETURN_NOT_OK(indices.Append(static_cast<int64_t>(implied.start + row * implied.step)));
  return indices.Finish();
}

}  // namespace tensoryard
