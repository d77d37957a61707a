// The ops with which TensorFlow saves and restores its checkpoints.
#include <filesystem>

#include "base/text.h"
#include "kernels/bundle/data_file.h"
#include "kernels/op_context.h"
#include "resources/names.h"
#include "wire/graph_conversion.h"

namespace tensoryard::bundle {
namespace {

using Texts = absl::Span<const absl::string_view>;

absl::StatusOr<Texts> TextsInput(const OpContext& ctx, absl::string_view name, int64_t count) {
  const Tensor& tensor = ctx.input(name);
  if (tensor.dtype() == DType::kString && tensor.size() == count)
    return tensor.values<absl::string_view>();
  return Invalid("%s must be %d strings, got %s", name, count, tensor.spec());
}

absl::StatusOr<std::string> PrefixInput(const OpContext& ctx, absl::string_view name) {
  TY_ASSIGN_OR_RETURN(const Texts texts, TextsInput(ctx, name, 1));
  return std::string(texts.front());
}

// Makes a kernel that runs `kWork` as long work, with the root confined to the caller's folders.
template <absl::StatusOr<Outputs> (*kWork)(OpContext&, const FileRoot&), Right kRight>
absl::Status UnderRoot(OpContext& ctx) {
  TY_RETURN_IF_ERROR(ctx.access().Check(kRight, kDefaultContainer));
  if (ctx.checkpoint_root() == nullptr)
    return absl::UnimplementedError("only TensorFlow's programs can use its checkpoints");
  return ctx.Compute(INT64_MAX, [&ctx] {
    return kWork(ctx, ctx.checkpoint_root()->ConfinedTo(ctx.access().folders()));
  });
}

Entry EntryFor(DType dtype, Dims shape) {
  Entry entry;
  entry.set_dtype(static_cast<int>(dtype));
  ToProto(PartialShape{ToShape(shape)}, *entry.mutable_shape());
  return entry;
}

// Returns the key for the entry of `tensor`. If `tensor` is a slice, also lists it in `index`.
absl::StatusOr<std::string> KeyFor(const std::string& name, absl::string_view shape_and_slice,
                                   const Tensor& tensor, Index& index) {
  if (shape_and_slice.empty()) return name;
  TY_ASSIGN_OR_RETURN(const auto part, ShapeAndSlice::Parse(shape_and_slice));
  if (part.box.shape != tensor.shape())
    return Invalid("the slice %s does not fit %s", Quote(shape_and_slice), tensor.spec());
  if (part.box.shape == part.shape) return name;
  Entry whole = EntryFor(tensor.dtype(), part.shape);
  *whole.add_slices() = part.slice;
  TY_RETURN_IF_ERROR(index.Add(name, std::move(whole)));
  return SliceKey(name, part.slice);
}

absl::StatusOr<Outputs> Save(OpContext& ctx, const FileRoot& root) {
  const TensorList& tensors = ctx.list_input("tensors");
  TY_ASSIGN_OR_RETURN(const std::string prefix, PrefixInput(ctx, "prefix"));
  TY_ASSIGN_OR_RETURN(const Texts names, TextsInput(ctx, "tensor_names", std::ssize(tensors)));
  TY_ASSIGN_OR_RETURN(const Texts slices, TextsInput(ctx, "shape_and_slices", std::ssize(tensors)));
  TY_ASSIGN_OR_RETURN(const auto file, root.StartFile(DataPath(prefix, 0, 1)));
  Index index = {.file_count = 1};
  int64_t offset = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::string name(names[i]);
    TY_ASSIGN_OR_RETURN(const std::string key,
                        Annotate(KeyFor(name, slices[i], tensors[i], index), Quote(name)));
    Entry entry = EntryFor(tensors[i].dtype(), tensors[i].shape());
    entry.set_offset(offset);
    TY_RETURN_IF_ERROR(WriteElements(tensors[i], *file, entry));
    offset += entry.size();
    TY_RETURN_IF_ERROR(index.Add(key, std::move(entry)));
  }
  TY_RETURN_IF_ERROR(file->Publish());
  TY_RETURN_IF_ERROR(index.Write(root, prefix));
  return Outputs();
}
TY_REGISTER_OP(OpDef("SaveV2")
                   .Input("prefix")
                   .Input("tensor_names")
                   .Input("shape_and_slices")
                   .ListInput("tensors")
                   .RunsAlone()
                   .Doc("For TensorFlow's programs: writes the tensors as a checkpoint under the "
                        "daemon's `--checkpoint-root`."),
               UnderRoot<Save, Right::kWrite>);

// The entries that hold the elements of the tensor `name`, each with its part of the tensor.
absl::StatusOr<std::vector<std::pair<Box, const Entry*>>> PartsOf(const Index& index,
                                                                  const std::string& name,
                                                                  Dims shape) {
  const Entry& whole = index.entries.at(name);
  std::vector<std::pair<Box, const Entry*>> parts;
  if (whole.slices().empty()) parts.emplace_back(Box::Whole(shape), &whole);
  for (const Slice& slice : whole.slices()) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    TY_ASSIGN_OR_RETURN(const Box box, Box::Of(slice, shape));
    const auto found = index.entries.find(SliceKey(name, slice));
    if (found == index.entries.end()) return absl::DataLossError("a slice of it has no entry");
    if (std::ranges::any_of(parts, [&](auto& part) { return box.Overlap(part.first).has_value(); }))
      return absl::DataLossError("two slices of it overlap");
    parts.emplace_back(box, &found->second);
  }
  return parts;
}

absl::StatusOr<Tensor> RestoreOne(const OpContext& ctx, const FileRoot& root,
                                  const std::string& prefix, const Index& index,
                                  const std::string& name, absl::string_view shape_and_slice,
                                  DType dtype) {
  const auto found = index.entries.find(name);
  if (found == index.entries.end()) return absl::NotFoundError("not found in checkpoint");
  const Shape shape = FromProto(found->second.shape()).dims;
  TY_RETURN_IF_ERROR(CheckShape(shape));
  TY_ASSIGN_OR_RETURN(const DType stored_dtype, DTypeFromNumber(found->second.dtype()));
  ShapeAndSlice wanted = {.shape = shape, .box = Box::Whole(shape)};
  if (!shape_and_slice.empty()) {
    TY_ASSIGN_OR_RETURN(wanted, ShapeAndSlice::Parse(shape_and_slice));
  }
  if (dtype != stored_dtype || wanted.shape != shape) {
    return Invalid("expected %s, but the checkpoint has %s", SpecString(dtype, wanted.shape),
                   SpecString(stored_dtype, shape));
  }
  TY_ASSIGN_OR_RETURN(const auto parts, PartsOf(index, name, shape));
  TY_ASSIGN_OR_RETURN(Tensor result, Tensor::Zeros(dtype, wanted.box.shape, ctx.allocator()));
  TensorList texts;
  int64_t count = 0;
  for (const auto& [box, entry] : parts) {
    const std::optional<Box> overlap = box.Overlap(wanted.box);
    if (!overlap) continue;
    count += NumElements(overlap->shape);
    const std::string path = DataPath(prefix, entry->file(), index.file_count);
    TY_ASSIGN_OR_RETURN(const auto file, root.Open(path));
    TY_ASSIGN_OR_RETURN(texts.emplace_back(), Annotate(ReadElements(*file, *entry, box, wanted.box,
                                                                    result, ctx.scratch()),
                                                       "in the file " + Quote(path)));
  }
  if (count != result.size())
    return Invalid("the checkpoint has only %d of its %d elements", count, result.size());
  return std::move(result).OwnText(ctx.allocator());
}

absl::StatusOr<Outputs> Restore(OpContext& ctx, const FileRoot& root) {
  const auto& dtypes = ctx.attr<DTypeList>("dtypes");
  TY_ASSIGN_OR_RETURN(const std::string prefix, PrefixInput(ctx, "prefix"));
  TY_ASSIGN_OR_RETURN(const Texts names, TextsInput(ctx, "tensor_names", std::ssize(dtypes)));
  TY_ASSIGN_OR_RETURN(const Texts slices, TextsInput(ctx, "shape_and_slices", std::ssize(dtypes)));
  TY_ASSIGN_OR_RETURN(const Index index, Index::Read(root, prefix, ctx.scratch()));
  TensorList tensors;
  for (size_t i = 0; i < dtypes.size(); ++i) {
    const std::string name(names[i]);
    TY_ASSIGN_OR_RETURN(tensors.emplace_back(),
                        Annotate(RestoreOne(ctx, root, prefix, index, name, slices[i], dtypes[i]),
                                 "tensor " + Quote(name)));
  }
  return Outputs{std::move(tensors)};
}
TY_REGISTER_OP(OpDef("RestoreV2")
                   .Input("prefix")
                   .Input("tensor_names")
                   .Input("shape_and_slices")
                   .Attr("dtypes", AttrType::kDTypeList)
                   .ListOutput("tensors")
                   .RunsAlone()
                   .Doc("For TensorFlow's programs: reads tensors, or slices of them, from a "
                        "checkpoint under the daemon's `--checkpoint-root`."),
               UnderRoot<Restore, Right::kRead>);

absl::StatusOr<Outputs> Merge(OpContext& ctx, const FileRoot& root) {
  TY_ASSIGN_OR_RETURN(const Texts given, TextsInput(ctx, "checkpoint_prefixes",
                                                    ctx.input("checkpoint_prefixes").size()));
  TY_ASSIGN_OR_RETURN(const std::string destination, PrefixInput(ctx, "destination_prefix"));
  TY_ASSIGN_OR_RETURN(const auto merged_path, root.Resolve(IndexPath(destination)));
  Index merged;
  std::vector<std::pair<std::string, int>> sources;  // Each prefix, and its number of data files.
  for (const absl::string_view text : given) {
    const std::string prefix(text);
    absl::StatusOr<Index> index = Index::Read(root, prefix, ctx.scratch());
    if (absl::IsNotFound(index.status())) {
      if (ctx.attr<bool>("allow_missing_files")) continue;
      return Annotate(index.status(), "every task must see the checkpoint's folder at one path");
    }
    TY_RETURN_IF_ERROR(index.status());
    for (auto& [key, entry] : index->entries) {
      if (entry.file() < 0 || entry.file() >= index->file_count)
        return absl::DataLossError(Quote(prefix) + " has an entry without a data file");
      entry.set_file(entry.file() + merged.file_count);
      TY_RETURN_IF_ERROR(merged.Add(key, std::move(entry)));
    }
    std::ranges::move(index->memory, std::back_inserter(merged.memory));
    merged.file_count += index->file_count;
    sources.emplace_back(prefix, index->file_count);
  }
  if (sources.empty()) return Invalid("there is no checkpoint to merge");

  int number = 0;
  for (const auto& [prefix, count] : sources) {
    for (int file = 0; file < count; ++file) {
      TY_RETURN_IF_ERROR(root.Rename(DataPath(prefix, file, count),
                                     DataPath(destination, number++, merged.file_count)));
    }
  }
  TY_RETURN_IF_ERROR(merged.Write(root, destination));
  for (const auto& [prefix, count] : sources) {
    TY_ASSIGN_OR_RETURN(const auto path, root.Resolve(IndexPath(prefix)));
    if (path != merged_path) root.TryToRemove(path);
    if (ctx.attr<bool>("delete_old_dirs")) root.TryToRemove(path.parent_path());
  }
  return Outputs();
}
TY_REGISTER_OP(OpDef("MergeV2Checkpoints")
                   .Input("checkpoint_prefixes")
                   .Input("destination_prefix")
                   .AttrOr("delete_old_dirs", true)
                   .AttrOr("allow_missing_files", false)
                   .RunsAlone()
                   .Doc("For TensorFlow's programs: makes one checkpoint of those that several "
                        "tasks have saved, by moving their data files."),
               UnderRoot<Merge, Right::kWrite>);

}  // namespace
}  // namespace tensoryard::bundle
