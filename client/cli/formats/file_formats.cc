#include "client/cli/formats/file_formats.h"

#include "tensor/status.h"

namespace tensoryard::cli {

absl::StatusOr<std::unique_ptr<RowReader>> OpenReader(const std::string& path,
                                                      const ReadOptions& options) {
  if (IsSafetensors(path)) return OpenSafetensors(path, options);
  if (!options.tensor.empty() || !options.keys_path.empty()) {
    return Invalid("--tensor and --keys are for safetensors files, and this is not one");
  }
  return OpenText(path, options);
}

absl::StatusOr<std::unique_ptr<RowWriter>> CreateWriter(const std::string& path,
                                                        const std::string& format,
                                                        const TableLayout& layout,
                                                        int64_t slot_width) {
  if (path == "-") return Invalid("export writes a file, not stdout; give it a name");
  if (format == "safetensors") return CreateSafetensors(path, layout, slot_width);
  if (format == "csv") return CreateText(path, ',', layout);
  if (format == "tsv" || format == "txt") return CreateText(path, '\t', layout);
  if (format == "vec") return CreateText(path, ' ', layout);
  return Invalid("end its name in .safetensors, .csv, .tsv or .vec, or pass --format");
}

}  // namespace tensoryard::cli
