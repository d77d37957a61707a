#include <algorithm>
#include <utility>
#include <vector>

#include "client/cli/formats/file_formats.h"
#include "client/cli/formats/safetensors_header.h"
#include "client/cpp/internal/files.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

class SafetensorsWriter final : public RowWriter {
 public:
  absl::Status Open(const std::string& path, const TableLayout& layout, int64_t slot_width) {
    settings_ = layout.settings;
    TY_RETURN_IF_ERROR(AddSections(path, "values", layout.value_dtype, layout.value_shape));
    TY_RETURN_IF_ERROR(AddSections(path, "keys", layout.key_dtype, layout.key_shape));
    if (slot_width > 0)
      TY_RETURN_IF_ERROR(AddSections(path, "slots", DType::kFloat32, {slot_width}));
    // Readers map the file, so each tensor must start at a multiple of its element's size. That
    // holds if the wider elements come first.
    for (Section& section : sections_) file_order_.push_back(&section);
    std::ranges::stable_sort(file_order_, std::greater(),
                             [](const Section* section) { return ElementSize(section->dtype); });
    return file_order_.front()->file->Append(std::string(EncodedHeaderBytes(settings_), ' '));
  }

  absl::Status Write(const Rows& page) override {
    auto section = sections_.begin();
    std::vector<Tensor> tensors = {page.values, page.keys};
    if (page.slots) tensors.push_back(*page.slots);
    for (const Tensor& tensor : tensors) {
      TY_ASSIGN_OR_RETURN(const Tensor packed, tensor.Pack());
      const absl::string_view bytes(reinterpret_cast<const char*>(packed.data()), packed.size());
      const size_t fixed = tensor.size() * ElementSize(section->dtype);
      TY_RETURN_IF_ERROR((section++)->Append(bytes.substr(0, fixed), tensor.shape()[0]));
      if (tensor.dtype() != DType::kString) continue;
      TY_RETURN_IF_ERROR((section++)->Append(bytes.substr(fixed), bytes.size() - fixed));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    client::OutputFile& file = *file_order_.front()->file;
    StoredArrays header = {.settings = settings_};
    int64_t offset = EncodedHeaderBytes(settings_);
    for (const Section* section : file_order_) {
      header.arrays[section->name] = {section->dtype, section->shape, offset};
      offset += NumElements(section->shape) * ElementSize(section->dtype);
      if (section->file.get() != &file) TY_RETURN_IF_ERROR(file.Append(*section->file));
    }
    TY_RETURN_IF_ERROR(file.OverwriteStart(EncodeHeader(header, EncodedHeaderBytes(settings_))));
    return file.Commit();
  }

 private:
  // One stored tensor. Each must be contiguous in the file, so all but the first go to temporary
  // files, which Finish appends.
  struct Section {
    absl::Status Append(absl::string_view bytes, int64_t rows) {
      shape[0] += rows;
      return file->Append(bytes);
    }

    std::string name;
    DType dtype;
    Shape shape;
    std::unique_ptr<client::OutputFile> file;
  };

  absl::Status AddSections(const std::string& path, const std::string& name, DType dtype,
                           Dims row_shape) {
    if (dtype == DType::kString) {
      TY_RETURN_IF_ERROR(AddSections(path, name + kLengthsSuffix, DType::kUint32, row_shape));
      return AddSections(path, name + kBytesSuffix, DType::kUint8, {});
    }
    TY_ASSIGN_OR_RETURN(std::unique_ptr<client::OutputFile> file, client::OutputFile::Create(path));
    sections_.push_back({name, dtype, Concat({0}, row_shape), std::move(file)});
    return absl::OkStatus();
  }

  std::vector<Section> sections_;
  std::vector<Section*> file_order_;
  Attrs settings_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowWriter>> CreateSafetensors(const std::string& path,
                                                             const TableLayout& layout,
                                                             int64_t slot_width) {
  auto writer = std::make_unique<SafetensorsWriter>();
  TY_RETURN_IF_ERROR(writer->Open(path, layout, slot_width));
  return writer;
}

}  // namespace tensoryard::cli
