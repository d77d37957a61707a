// The ops on a model's versions.
#include <utility>

#include "kernels/ops/waiting_kernel.h"
#include "resources/model/model.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

OpDef WithModelPage(OpDef def) {
  return def.AttrOr("max_bytes", int64_t{1 << 20}).ListOutput("data").Output("done");
}

absl::StatusOr<std::optional<int64_t>> OptionalInteger(const OpContext& ctx,
                                                       absl::string_view name) {
  if (!ctx.optional_input(name)) return std::nullopt;
  return ctx.IntegerInput(name);
}

Outputs IdentityOf(const ModelVersion& version) {
  return {Tensor::Scalar(version.number), Tensor::Scalar(version.stamp)};
}

absl::Status OpenModel(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const Handle handle, ctx.NamedHandle(Model::kKind));
  if (handle.name.empty()) return Invalid("a model needs a name");
  const int64_t keep = ctx.attr<int64_t>("keep");
  const auto create = [keep](const Handle& name, WritePlan& plan) {
    return Annotate(Model::Create(name, keep != 0 ? keep : Model::kDefaultKeep, plan.allocator()),
                    name.ToString());
  };
  const auto check = [keep](const Resource& model) {
    return keep == 0 ? absl::OkStatus()
                     : model.Named(CheckSameSpec(model.Describe().spec, {{"keep", keep}}));
  };
  ctx.manager().FindOrCreate(handle, create, ctx.origin(), ctx.ReturnOpened(check));
  return absl::OkStatus();
}
TY_REGISTER_OP(
    OpDef("OpenModel")
        .NameAttrs()
        .AttrOr("keep", int64_t{0})
        .PinnedOutput("model", Model::kKind)
        .Opens()
        .Doc("Creates a model that keeps its last `keep` versions, or opens the one of that name. "
             "A `keep` of 0 stands for 3, or for that of the existing model."),
    OpenModel);

absl::Status PublishModel(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto model, ctx.resource<Model>("model"));
  TY_ASSIGN_OR_RETURN(const auto upload, model->Named(OptionalInteger(ctx, "upload")));
  const TensorList& values = ctx.list_input("values");
  const std::optional<Tensor> numbers = ctx.optional_input("layout");
  ModelLayout layout = numbers ? ModelLayout{ctx.input("names"), *numbers}
                               : ModelLayout::Of(ctx.input("names"), values);
  const int64_t layout_bytes = layout.names.PackedBytes() + layout.numbers.PackedBytes();
  if (layout_bytes > ctx.max_message_bytes() / 4)
    return model->Named(MessageTooLarge("reply with its names and shapes", 4 * layout_bytes,
                                        ctx.max_message_bytes()));
  auto outputs = std::make_shared<Outputs>();
  const auto note = [outputs](const ModelVersion& version, WritePlan& plan) {
    plan.SetResult(*outputs = IdentityOf(version));
  };
  return ctx.Commit(model->Publish(std::move(layout), upload.value_or(0), values, note), outputs);
}
TY_REGISTER_OP(
    OpDef("ModelPublish")
        .Writes("model", Model::kKind)
        .Input("names")
        .ListInput("values")
        .OptionalInput("layout", DType::kInt64)
        .OptionalInput("upload", DType::kInt64)
        .Output("version")
        .Output("stamp")
        .Doc("Makes `values`, which hold numbers and are called `names`, the next version. With a "
             "`layout`, which has each tensor's dtype, rank and sizes, only the bytes of `values` "
             "count, and they follow those of `upload`. `stamp` is the version's random id."),
    PublishModel);

absl::Status UploadToModel(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto model, ctx.resource<Model>("model"));
  TY_ASSIGN_OR_RETURN(const int64_t upload, model->Named(ctx.IntegerInput("upload")));
  TY_ASSIGN_OR_RETURN(const int64_t start, model->Named(ctx.IntegerInput("start")));
  return ctx.Commit(model->Upload(upload, start, ctx.list_input("values")));
}
TY_REGISTER_OP(OpDef("ModelUpload")
                   .Writes("model", Model::kKind)
                   .Input("upload", DType::kInt64)
                   .Input("start", DType::kInt64)
                   .ListInput("values")
                   .Doc("For a version that does not fit one message: adds the bytes of `values` "
                        "to those of `upload`, a random number, which has `start` so far. ABORTED "
                        "if the upload has been dropped, as it is after 10 idle minutes, or after "
                        "30 idle seconds once another begins."),
               UploadToModel);

absl::Status DropModelUpload(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto model, ctx.resource<Model>("model"));
  TY_ASSIGN_OR_RETURN(const int64_t upload, model->Named(ctx.IntegerInput("upload")));
  return ctx.Commit(model->DropUpload(upload));
}
TY_REGISTER_OP(OpDef("ModelDropUpload")
                   .Writes("model", Model::kKind)
                   .Frees()
                   .Input("upload", DType::kInt64)
                   .Doc("Frees an upload that will not be published, if it exists."),
               DropModelUpload);

absl::Status GetModel(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto model, ctx.resource<Model>("model"));
  TY_ASSIGN_OR_RETURN(const auto number, model->Named(OptionalInteger(ctx, "version")));
  TY_ASSIGN_OR_RETURN(const auto reader, model->Named(OptionalInteger(ctx, "reader")));
  TY_ASSIGN_OR_RETURN(const int64_t max_bytes, ctx.PageBytes());
  TY_ASSIGN_OR_RETURN(Model::Page page, model->Get(number, reader.value_or(0), max_bytes));
  const auto& [names, numbers] = page.version->layout;
  Outputs outputs = IdentityOf(*page.version);
  outputs.insert(outputs.end(),
                 {names, numbers, std::move(page.data), Tensor::Scalar(page.is_last)});
  return ctx.Return(std::move(outputs));
}
TY_REGISTER_OP(
    WithModelPage(OpDef("ModelGet")
                      .Reads("model", Model::kKind)
                      .OptionalInput("version", DType::kInt64)
                      .OptionalInput("reader", DType::kInt64)
                      .Output("version")
                      .Output("stamp")
                      .Output("names")
                      .Output("layout"))
        .Doc("Begins to read `version`, or the latest, and is NOT_FOUND if there is none. `layout` "
             "is as for ModelPublish. The uint8 vectors `data` start the tensors' bytes, which lie "
             "back to back. Unless it is `done`, go on with ModelRead: the version is held for "
             "`reader`, a random number, until its last page or for two idle minutes."),
    GetModel);

absl::Status ReadModel(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const auto model, ctx.resource<Model>("model"));
  TY_ASSIGN_OR_RETURN(const int64_t stamp, model->Named(ctx.IntegerInput("stamp")));
  TY_ASSIGN_OR_RETURN(const int64_t start, model->Named(ctx.IntegerInput("start")));
  TY_ASSIGN_OR_RETURN(const auto reader, model->Named(OptionalInteger(ctx, "reader")));
  TY_ASSIGN_OR_RETURN(const int64_t max_bytes, ctx.PageBytes());
  TY_ASSIGN_OR_RETURN(Model::Page page, model->Read(stamp, reader.value_or(0), start, max_bytes));
  return ctx.Return({std::move(page.data), Tensor::Scalar(page.is_last)});
}
TY_REGISTER_OP(WithModelPage(OpDef("ModelRead")
                                 .Reads("model", Model::kKind)
                                 .Input("stamp", DType::kInt64)
                                 .Input("start", DType::kInt64)
                                 .OptionalInput("reader", DType::kInt64))
                   .Doc("The bytes from `start` on of the version with this `stamp`. ABORTED if "
                        "that version is gone."),
               ReadModel);

absl::Status WaitForModel(OpContext& ctx) {
  return CommitOrWait<Model>(
      ctx, "model", [&ctx](Model& model, Outputs& outputs) -> absl::StatusOr<Write> {
        TY_ASSIGN_OR_RETURN(const int64_t newer_than, model.Named(ctx.IntegerInput("newer_than")));
        TY_ASSIGN_OR_RETURN(const auto stamp, model.Named(OptionalInteger(ctx, "stamp")));
        return model.Wait(newer_than, stamp, [&outputs](const ModelVersion& version, WritePlan&) {
          outputs = IdentityOf(version);
        });
      });
}
TY_REGISTER_OP(
    OpDef("ModelWait")
        .Reads("model", Model::kKind)
        .Input("newer_than", DType::kInt64)
        .OptionalInput("stamp", DType::kInt64)
        .Output("version")
        .Output("stamp")
        .Waits()
        .Doc("Waits until the latest version is above `newer_than`. Given that version's `stamp`, "
             "it also ends if a rollback has made another version the latest."),
    WaitForModel);

}  // namespace
}  // namespace tensoryard
