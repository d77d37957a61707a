#include "client/cli/formats/imported_rows.h"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "client/cli/formats/records.h"
#include "client/cli/formats/safetensors_header.h"
#include "files/conversion.h"
#include "files/paths.h"
#include "nlohmann/json.hpp"
#include "tensor/arithmetic.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

// The files that model.safetensors.index.json names.
absl::StatusOr<StringList> ShardsOfIndex(const std::filesystem::path& index) {
  std::set<std::string> paths;
  try {
    const auto shallow = [](int depth, nlohmann::json::parse_event_t, nlohmann::json&) {
      return depth <= 2;
    };
    const auto root = nlohmann::json::parse(std::ifstream(index), shallow);
    for (const auto& name : root.at("weight_map"))
      paths.insert(index.parent_path() / name.get<std::string>());
  } catch (const nlohmann::json::exception& error) {
    return Invalid("%s: it is missing, or is no index of shards: %s", Printable(index.string()),
                   Quote(error.what()));
  }
  return StringList(paths.begin(), paths.end());
}

}  // namespace

absl::StatusOr<ImportFiles> ImportFiles::Find(const StringList& patterns, bool is_read_twice) {
  ImportFiles files;
  for (const std::string& pattern : patterns) {
    // Beside its parts, a folder may have a README, a checksum or a model's settings.
    const ExtensionGroups extensions = {{".safetensors"},
                                        {".parquet", ".pq", ".arrow", ".feather", ".jsonl",
                                         ".ndjson", ".npz", ".npy", ".csv", ".tsv", ".vec"},
                                        {".json"}};
    TY_ASSIGN_OR_RETURN(const StringList found,
                        absl::EndsWith(pattern, ".index.json")
                            ? ShardsOfIndex(pattern)
                            : FindFiles(".", pattern, extensions, &files.left_out_));
    files.paths_.insert(files.paths_.end(), found.begin(), found.end());
  }
  for (const std::string& path : files.paths_) {
    std::error_code missing;
    if (!is_read_twice || (path != "-" && std::filesystem::is_regular_file(path, missing)))
      continue;
    TY_ASSIGN_OR_RETURN(auto file, Annotate(InputFile::Open(path), Printable(path)));
    TY_ASSIGN_OR_RETURN(const auto reader, FileReader::Create(std::move(file)));
    TY_ASSIGN_OR_RETURN(files.copies_[path], reader->Unpack());
  }
  TY_RETURN_IF_ERROR(files.JoinShards());
  return files;
}

absl::Status ImportFiles::JoinShards() {
  const auto is_safetensors = [](const std::string& path) {
    return absl::EndsWith(path, ".safetensors");
  };
  if (paths_.size() < 2 || !std::ranges::all_of(paths_, is_safetensors)) return absl::OkStatus();
  StoredArrays joined;
  for (const std::string& path : paths_) {
    TY_ASSIGN_OR_RETURN(const auto file, Annotate(InputFile::Open(path), Printable(path)));
    TY_ASSIGN_OR_RETURN(StoredArrays stored,
                        Annotate(ReadSafetensorsHeader(file), Printable(path)));
    for (auto& [name, array] : stored.arrays) {
      array.open = [path] { return InputFile::Open(path); };
      if (!joined.arrays.emplace(name, array).second) return absl::OkStatus();
    }
  }
  shards_ = std::move(joined);
  return absl::OkStatus();
}

int64_t ImportFiles::bytes(size_t index) const {
  std::error_code unknown;
  return std::max<int64_t>(
      0, static_cast<int64_t>(std::filesystem::file_size(paths_[index], unknown)));
}

ReaderOrError ImportFiles::Open(size_t index, const ReadOptions& options) const {
  if (shards_) return OpenArrays(*shards_, options);
  const auto copy = copies_.find(paths_[index]);
  TY_ASSIGN_OR_RETURN(auto file,
                      copy != copies_.end() ? copy->second : InputFile::Open(paths_[index]));
  return OpenReader(std::move(file), options);
}

ImportedRows::ImportedRows(const ImportFiles& files, ReadOptions options)
    : files_(files), options_(std::move(options)) {
  options_.note = [this, note = options_.note](const std::string& text) {
    note(absl::StrCat(Printable(files_.path(next_file_ - 1)), ": ", text));
  };
}

absl::StatusOr<std::unique_ptr<ImportedRows>> ImportedRows::Open(const ImportFiles& files,
                                                                 ReadOptions options,
                                                                 bool may_number_rows) {
  if (files.size() == 0) return Invalid("there are no files to import");
  std::unique_ptr<ImportedRows> rows(new ImportedRows(files, std::move(options)));
  TY_RETURN_IF_ERROR(rows->OpenNextFile());
  if (rows->reader_ == nullptr) return rows->InFile(Invalid("it has no rows"));
  rows->layout_ = rows->reader_->layout();
  if (!rows->reader_->choice().key) TY_RETURN_IF_ERROR(rows->OpenKeys(may_number_rows));
  rows->options_.first_choice = rows->reader_->choice();
  rows->options_.existing = rows->layout_;
  return rows;
}

absl::Status ImportedRows::InFile(const absl::Status& status) const {
  const std::string& path = files_.path(next_file_ - 1);
  // A line of Python that converts the file can then be pasted as it is.
  const std::string message = absl::StrReplaceAll(status.message(), {{"(FILE", "(" + Quote(path)}});
  return Annotate(absl::Status(status.code(), message), Printable(path));
}

absl::Status ImportedRows::OpenNextFile() {
  for (reader_ = nullptr; reader_ == nullptr && next_file_ < files_.size(); rows_in_file_ = 0) {
    if (next_file_ > 0) finished_bytes_ += files_.bytes(next_file_ - 1);
    ReaderOrError opened = files_.Open(next_file_++, options_);
    TY_RETURN_IF_ERROR(InFile(opened.status()));
    reader_ = *std::move(opened);
  }
  if (reader_ == nullptr || !options_.first_choice) return absl::OkStatus();
  if (reader_->choice().key.has_value() != options_.first_choice->key.has_value())
    return InFile(Invalid("either it or the first file has keys, but not both"));
  if (reader_->layout().value_shape == layout_.value_shape) return absl::OkStatus();
  return InFile(Invalid("its rows have shape %s, but the first file's have %s",
                        ShapeString(reader_->layout().value_shape),
                        ShapeString(layout_.value_shape)));
}

absl::Status ImportedRows::OpenKeys(bool may_number_rows) {
  DType usual = DType::kInt64;
  if (const std::string& path = options_.keys_path; !path.empty()) {
    const auto open = [&]() -> absl::Status {
      TY_ASSIGN_OR_RETURN(auto file, InputFile::Open(path));
      TY_ASSIGN_OR_RETURN(key_lines_, FileReader::Create(file));
      TY_ASSIGN_OR_RETURN(const FileIdentity identity, key_lines_->Identify());
      if (identity.kind == FileKind::kJsonLines) {
        return Invalid(
            "it is JSON, not one key on each line; convert a vocabulary in Python with: v = "
            "json.load(open(%s)); "
            "numpy.save(\"keys.npy\", sorted(v, key=v.get))",
            Quote(path));
      }
      if (identity.kind != FileKind::kNpy) return key_lines_->StartText();
      TY_ASSIGN_OR_RETURN(file, std::exchange(key_lines_, nullptr)->Unpack());
      TY_ASSIGN_OR_RETURN(const StoredArrays stored, ReadNpyHeader(file));
      TY_ASSIGN_OR_RETURN(key_array_, ArrayCursor::Open(stored, "values"));
      return key_array_->row_shape().empty() ? absl::OkStatus()
                                             : Invalid("it must be a vector of keys");
    };
    TY_RETURN_IF_ERROR(Annotate(open(), Printable(path)));
    if (!key_array_ || key_array_->dtype() == DType::kString) usual = DType::kString;
  } else if (!options_.row_numbers) {
    if (!may_number_rows || (options_.existing && options_.existing->key_dtype == DType::kString))
      return InFile(Invalid("it has no keys; pass --keys with a file of them, or --row-numbers"));
    options_.note("it has no keys and --keys is not given, so keys are row numbers");
  }
  layout_.key_dtype =
      options_.key_dtype.value_or(options_.existing ? options_.existing->key_dtype : usual);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Rows>> ImportedRows::NextPage() {
  while (reader_ != nullptr) {
    absl::StatusOr<std::optional<Rows>> page = reader_->NextPage();
    TY_RETURN_IF_ERROR(InFile(page.status()));
    if (std::optional<Rows>& rows = *page) {
      absl::StatusOr<Rows> complete = Complete(*std::move(rows));
      TY_RETURN_IF_ERROR(InFile(complete.status()));
      return *std::move(complete);
    }
    TY_RETURN_IF_ERROR(OpenNextFile());
  }
  TY_RETURN_IF_ERROR(InFile(CheckNoKeysLeft()));
  return std::nullopt;
}

absl::StatusOr<Rows> ImportedRows::Complete(Rows page) {
  const int64_t count = page.values.shape()[0];
  const bool has_keys = reader_->choice().key.has_value();
  if (!has_keys) {
    TY_ASSIGN_OR_RETURN(page.keys, NextKeys(count));
  }
  const auto key_place = [&](int64_t i) {
    return absl::StrCat("the key of row ",
                        (has_keys ? rows_in_file_ : rows_) + i / (page.keys.size() / count) + 1);
  };
  const auto value_place = [&](int64_t i) {
    return absl::StrCat("row ", rows_in_file_ + i / (page.values.size() / count) + 1);
  };
  // As in the clients, an unsigned hash is the int64 key that has its bits.
  const bool is_hash = page.keys.dtype() == DType::kUint64 && layout_.key_dtype == DType::kInt64;
  TY_ASSIGN_OR_RETURN(page.keys,
                      is_hash ? Cast(page.keys, DType::kInt64, {})
                              : ConvertExactly(page.keys, layout_.key_dtype, false, key_place));
  const absl::StatusOr<Tensor> values = ConvertExactly(
      page.values, layout_.value_dtype, options_.value_dtype.has_value(), value_place);
  if (!values.ok())
    return Invalid("%s%s", values.status().message(),
                   IsFloating(layout_.value_dtype)
                       ? RoundingAdvice(layout_.value_dtype, options_.value_dtype.has_value())
                       : "");
  TY_ASSIGN_OR_RETURN(page.values, values->Reshape(Concat({count}, layout_.value_shape)));
  rows_in_file_ += count;
  rows_ += count;
  return page;
}

absl::StatusOr<Tensor> ImportedRows::NextKeys(int64_t count) {
  const auto too_few = [&](int64_t found) {
    return Invalid("it has more rows, but %s has %d keys", Printable(options_.keys_path), found);
  };
  if (key_array_)
    return count <= key_array_->rows_left() ? key_array_->Read(count)
                                            : too_few(key_array_->row_count());
  TY_ASSIGN_OR_RETURN(
      Tensor keys,
      Tensor::Allocate(key_lines_ != nullptr ? DType::kString : DType::kInt64, {count}));
  if (key_lines_ == nullptr) {
    std::iota(keys.mutable_values<int64_t>().begin(), keys.mutable_values<int64_t>().end(), rows_);
    return keys;
  }
  std::deque<std::string> texts;
  for (absl::string_view& key : keys.mutable_values<absl::string_view>()) {
    TY_ASSIGN_OR_RETURN(const auto line, key_lines_->NextLine());
    if (!line) return too_few(rows_ + std::ssize(texts));
    key = texts.emplace_back(*line);
  }
  const auto has_columns = [](const std::string& text) {
    const size_t digits = text.find_first_not_of("0123456789");
    return absl::StrContains(text, '\t') ||
           (digits > 0 && digits != text.npos && text[digits] == ',');
  };
  const auto is_whole_float = [](const std::string& text) {
    int64_t whole = 0;
    return KindOfCell(text, whole) == CellKind::kWholeFloat;
  };
  if (rows_ == 0 && std::ranges::all_of(texts, has_columns))
    return Invalid("each line of %s has several columns; cut out the keys",
                   Printable(options_.keys_path));
  // np.savetxt writes the id 101 as 1.01e+02.
  if (rows_ == 0) has_float_key_lines_ = std::ranges::all_of(texts, is_whole_float);
  if (!has_float_key_lines_) return std::move(keys).OwnText();
  return ConvertExactly(keys, DType::kInt64, false,
                        [&](int64_t i) { return absl::StrCat("the key of row ", rows_ + i + 1); });
}

absl::Status ImportedRows::CheckNoKeysLeft() {
  bool has_more = key_array_ && key_array_->rows_left() > 0;
  while (key_lines_ != nullptr && !has_more) {
    TY_ASSIGN_OR_RETURN(const auto line, key_lines_->NextLine());
    if (!line) break;
    has_more = !line->empty();
  }
  return has_more ? Invalid("there are %d rows, but %s has more keys", rows_,
                            Printable(options_.keys_path))
                  : absl::OkStatus();
}

}  // namespace tensoryard::cli
