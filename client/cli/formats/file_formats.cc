#include "client/cli/formats/file_formats.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "client/cli/formats/safetensors_header.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

bool IsJsonArray(absl::string_view start) {
  start = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(start, "\xef\xbb\xbf"));
  return absl::ConsumePrefix(&start, "[") &&
         absl::StartsWith(absl::StripLeadingAsciiWhitespace(start), "{");
}

}  // namespace

absl::Status RowReader::ChooseLayout(const TableLayout& suggests, const ReadOptions& options) {
  layout_ = suggests;
  if (layout_.key_dtype != DType::kString && layout_.key_dtype != DType::kInt32)
    layout_.key_dtype = DType::kInt64;
  const int64_t numbers = NumElements(suggests.value_shape);
  if (const auto& existing = options.existing) {
    layout_.key_dtype = existing->key_dtype;
    // Numbers do not turn into strings unasked, nor strings into numbers.
    if ((existing->value_dtype == DType::kString) == (suggests.value_dtype == DType::kString))
      layout_.value_dtype = existing->value_dtype;
    if (suggests.value_shape.size() <= 1 && NumElements(existing->value_shape) == numbers)
      layout_.value_shape = existing->value_shape;
  }
  layout_.key_dtype = options.key_dtype.value_or(layout_.key_dtype);
  layout_.value_dtype = options.value_dtype.value_or(layout_.value_dtype);
  layout_.value_shape = options.value_shape.value_or(layout_.value_shape);
  TY_RETURN_IF_ERROR(CheckShape(layout_.value_shape));
  if (NumElements(layout_.value_shape) == numbers) return absl::OkStatus();
  return Invalid("its rows have %d numbers, which do not make shape %s", numbers,
                 ShapeString(layout_.value_shape));
}

std::string RoundingAdvice(DType dtype, bool is_chosen) {
  if (is_chosen) return "; pass a wider --value-dtype";
  return absl::StrCat("; for a new table of wider values pass --value-dtype ",
                      dtype == DType::kFloat64 ? "int64" : "float64",
                      ", or to round integers pass --value-dtype ", DTypeName(dtype));
}

ReaderOrError OpenReader(std::shared_ptr<InputFile> file, const ReadOptions& options) {
  TY_ASSIGN_OR_RETURN(std::unique_ptr<FileReader> reader, FileReader::Create(file));
  TY_ASSIGN_OR_RETURN(FileIdentity identity, reader->Identify());
  using enum FileKind;
  if (absl::EndsWithIgnoreCase(file->path(), ".safetensors") &&
      !absl::StartsWith(reader->window(), "version https://git-lfs"))
    identity.kind = kSafetensors;
  const FileKind kind = identity.kind;
  if (kind == kOther) return Invalid("it is %s", identity.description);
  if (kind == kText && IsJsonArray(reader->window()))
    return Invalid(
        "it is a JSON array; convert it in Python with: "
        "pandas.read_json(FILE, dtype=False, convert_dates=False, "
        "precise_float=True).to_parquet(\"rows.parquet\")");
  const bool has_arrays = kind == kSafetensors || kind == kNpy || kind == kZip;
  if (!has_arrays && !options.tensor.empty())
    return Invalid("--tensor is for safetensors and .npz files, and this is %s",
                   identity.description);
  if (kind == kText) return OpenText(std::move(reader), options);
  if (kind == kWord2VecBinary) return OpenWord2Vec(std::move(reader), options);
  if (kind != kJsonLines || file->is_pipe()) {
    TY_ASSIGN_OR_RETURN(file, reader->Unpack());
  }
  if (!has_arrays) return OpenColumns(std::move(file), kind, options);
  TY_ASSIGN_OR_RETURN(const StoredArrays stored, kind == kNpy   ? ReadNpyHeader(file)
                                                 : kind == kZip ? ReadNpzHeaders(file)
                                                                : ReadSafetensorsHeader(file));
  return OpenArrays(stored, options);
}

absl::StatusOr<std::unique_ptr<RowWriter>> CreateWriter(const std::string& path,
                                                        const TableLayout& layout,
                                                        const WriteOptions& options) {
  const std::string& format = options.format;
  if (path == "-") return Invalid("export writes a file, not stdout; give it a name");
  if (format == "safetensors") return CreateSafetensors(path, layout, options.slot_width);
  if (format == "parquet") return CreateParquet(path, layout, options.has_binary_strings);
  if (format == "csv") return CreateText(path, ',', layout);
  if (format == "tsv" || format == "txt") return CreateText(path, '\t', layout);
  if (format == "vec") return CreateText(path, ' ', layout);
  return Invalid("end its name in .safetensors, .parquet, .csv, .tsv or .vec, or pass --format");
}

}  // namespace tensoryard::cli
