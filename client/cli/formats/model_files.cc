#include "client/cli/formats/model_files.h"

#include <algorithm>

#include "base/text.h"
#include "client/cli/formats/safetensors_header.h"
#include "client/cpp/internal/files.h"
#include "files/file_reader.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

absl::Status ReadModelFile(const std::string& path, client::Components& tensors) {
  TY_ASSIGN_OR_RETURN(std::shared_ptr<InputFile> file, InputFile::Open(path));
  TY_ASSIGN_OR_RETURN(const auto reader, FileReader::Create(file));
  TY_ASSIGN_OR_RETURN(file, reader->Unpack());
  TY_ASSIGN_OR_RETURN(const StoredArrays stored, ReadSafetensorsHeader(file));
  for (const auto& [name, array] : stored.arrays) {
    TY_ASSIGN_OR_RETURN(const DType dtype, Annotate(array.dtype, "tensor " + Quote(name)));
    TY_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, array.shape));
    TY_RETURN_IF_ERROR(file->ReadAllAt(array.offset, tensor.data_bytes(), tensor.mutable_data()));
    if (!tensors.emplace(name, std::move(tensor)).second)
      return Invalid("an earlier file has the tensor %s too; name the files of one model",
                     Quote(name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<client::Components> ReadModelFiles(const StringList& paths) {
  client::Components tensors;
  for (const std::string& path : paths)
    TY_RETURN_IF_ERROR(Annotate(ReadModelFile(path, tensors), Printable(path)));
  if (tensors.empty()) return Invalid("there are no tensors to import");
  return tensors;
}

absl::Status WriteModelFile(const std::string& path, const client::Components& tensors) {
  StoredArrays header;
  std::vector<std::pair<std::string, Tensor>> in_order(tensors.begin(), tensors.end());
  for (const auto& [name, tensor] : in_order) {
    if (tensor.dtype() == DType::kComplex128 || name == "__metadata__")
      return Invalid("safetensors cannot hold the tensor %s, which is %s", Quote(name),
                     tensor.spec());
    header.arrays[name] = {tensor.dtype(), tensor.shape()};
  }
  // With the wider elements first, each tensor starts at a multiple of its element's size.
  std::ranges::stable_sort(in_order, std::greater(),
                           [](const auto& each) { return ElementSize(each.second.dtype()); });
  const int64_t header_bytes = EncodedHeaderBytes(header);
  int64_t offset = header_bytes;
  for (const auto& [name, tensor] : in_order)
    header.arrays[name].offset = std::exchange(offset, offset + tensor.data_bytes());
  TY_ASSIGN_OR_RETURN(const auto file, client::OutputFile::Create(path));
  TY_RETURN_IF_ERROR(file->Append(EncodeHeader(header, header_bytes)));
  for (const auto& [name, tensor] : in_order)
    TY_RETURN_IF_ERROR(file->Append(
        {reinterpret_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.data_bytes())}));
  return file->Commit();
}

}  // namespace tensoryard::cli
