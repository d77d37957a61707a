#include "client/cpp/variable.h"

#include <algorithm>

#include "client/cpp/internal/connection.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

Op SliceOp(std::string name, const Handle& handle, const Slice& slice) {
  std::vector<int64_t> begin;
  std::vector<int64_t> end;
  std::vector<int64_t> strides;
  Attrs masks;
  for (const auto& entry : slice) {
    const auto mark = [&](const char* mask) {
      // Clamping the shift is harmless: the daemon refuses a slice with nearly this many entries.
      const int64_t bit = int64_t{1} << std::min<size_t>(begin.size(), 62);
      std::get<int64_t>(masks.try_emplace(mask, int64_t{0}).first->second) |= bit;
    };
    Range range;
    if (const auto* index = std::get_if<int64_t>(&entry)) {
      mark("shrink_axis_mask");
      range.begin = *index;
    } else if (std::holds_alternative<Range>(entry)) {
      range = std::get<Range>(entry);
      if (!range.begin) mark("begin_mask");
      if (!range.end) mark("end_mask");
    } else {
      mark(std::holds_alternative<Ellipsis>(entry) ? "ellipsis_mask" : "new_axis_mask");
    }
    begin.push_back(range.begin.value_or(0));
    end.push_back(range.end.value_or(0));
    strides.push_back(range.step);
  }
  return {std::move(name),
          {{"ref", handle},
           {"begin", Tensor::Vector<int64_t>(begin)},
           {"end", Tensor::Vector<int64_t>(end)},
           {"strides", Tensor::Vector<int64_t>(strides)}},
          std::move(masks)};
}

}  // namespace

Op Variable::ReadOp() const {
  return {"ReadVariableOp", {{"resource", handle()}}, {{"dtype", dtype_}}};
}

Op Variable::ReadSliceOp(const Slice& slice) const {
  return SliceOp("ResourceStridedSlice", handle(), slice);
}

Op Variable::AssignOp(const Tensor& value) const {
  return {
      "AssignVariableOp", {{"resource", handle()}, {"value", value}}, {{"validate_shape", true}}};
}

Op Variable::AssignAddOp(const Tensor& value) const {
  return {"AssignAddVariableOp", {{"resource", handle()}, {"value", value}}};
}

Op Variable::ExpectOp(const Tensor& value) const {
  return {"ExpectVariableOp", {{"resource", handle()}, {"value", value}}};
}

Op Variable::AssignSliceOp(const Slice& slice, const Tensor& value) const {
  Op op = SliceOp("ResourceStridedSliceAssign", handle(), slice);
  op.inputs.emplace_back("value", value);
  return op;
}

absl::StatusOr<Shape> Variable::GetShape(const CallOptions& options) const {
  const Op op = {"VariableShape", {{"input", handle()}}, {{"out_type", DType::kInt64}}};
  TY_ASSIGN_OR_RETURN(const Tensor shape, connection_->RunFor<Tensor>(op, options));
  return ToShape(shape.values<int64_t>());
}

absl::StatusOr<Tensor> Variable::Read(const CallOptions& options) const {
  return Download(ReadOp(), options);
}

absl::StatusOr<Tensor> Variable::ReadSlice(const Slice& slice, const CallOptions& options) const {
  return Download(ReadSliceOp(slice), options);
}

absl::StatusOr<Tensor> Variable::Gather(const Tensor& indices, const CallOptions& options) const {
  Op op = {"ResourceGather", {{"resource", handle()}, {"indices", indices}}, {{"dtype", dtype_}}};
  return Download(std::move(op), options);
}

absl::Status Variable::Assign(const Tensor& value, const CallOptions& options) const {
  if (!FitsOneMessage(value)) return Upload(value, /*keep_existing=*/false, options);
  return connection_->Run(AssignOp(value), options).status();
}

absl::Status Variable::AssignAdd(const Tensor& value, const CallOptions& options) const {
  return connection_->Run(AssignAddOp(value), options).status();
}

absl::Status Variable::AssignSub(const Tensor& value, const CallOptions& options) const {
  const Op op = {"AssignSubVariableOp", {{"resource", handle()}, {"value", value}}};
  return connection_->Run(op, options).status();
}

absl::Status Variable::AssignSlice(const Slice& slice, const Tensor& value,
                                   const CallOptions& options) const {
  return connection_->Run(AssignSliceOp(slice, value), options).status();
}

absl::Status Variable::ScatterAdd(const Tensor& indices, const Tensor& updates,
                                  const CallOptions& options) const {
  const Op op = {"ResourceScatterAdd",
                 {{"resource", handle()}, {"indices", indices}, {"updates", updates}}};
  return connection_->Run(op, options).status();
}

bool Variable::FitsOneMessage(const Tensor& value) const {
  return value.PackedBytes() <= connection_->max_message_bytes() / 2;
}

absl::Status Variable::Upload(const Tensor& value, bool keep_existing,
                              const CallOptions& options) const {
  return connection_->StartOverAfterOutage([&]() -> absl::Status {
    TY_ASSIGN_OR_RETURN(const auto scope, connection_->OpenScope(options));
    const Attrs attrs = {
        {"dtype", value.dtype()}, {"shape", PartialShape{value.shape()}}, {"validate_shape", true}};
    const Op start = {"VariableDraft", {{"resource", handle()}}, attrs};
    TY_ASSIGN_OR_RETURN(const Handle draft,
                        connection_->RunFor<Handle>(start, options, scope->id()));
    const Tensor flat = value.Flatten();
    for (int64_t begin = 0, end = 0; begin < flat.size(); begin = end) {
      end = begin + flat.Rows(begin, flat.size()).RowsWithin(connection_->page_bytes());
      const Tensor values = flat.Rows(begin, end);
      const Op page = {"VariableAssignRange",
                       {{"resource", draft}, {"start", Tensor::Scalar(begin)}, {"values", values}}};
      TY_RETURN_IF_ERROR(connection_->Run(page, options).status());
    }
    const Op commit = {"CommitDraft", {{"draft", draft}}, {{"keep_existing", keep_existing}}};
    return connection_->Run(commit, options).status();
  });
}

absl::StatusOr<Tensor> Variable::Download(Op read, const CallOptions& options) const {
  absl::StatusOr<Tensor> whole = connection_->RunFor<Tensor>(read, options);
  if (!absl::IsResourceExhausted(whole.status())) return whole;

  return connection_->StartOverAfterOutage([&]() -> absl::StatusOr<Tensor> {
    TY_ASSIGN_OR_RETURN(const auto scope, connection_->OpenScope(options));
    read.discard_outputs = true;
    const Op hold = {"HoldTensor", {{"value", OutputRef{}}}, {{"container", handle().container}}};
    std::vector<Outputs> outputs;
    TY_RETURN_IF_ERROR(connection_->Execute({read, hold}, scope->id(), options, outputs));
    const Variable held(connection_, std::get<Handle>(outputs.at(1).at(0)), dtype_);
    TY_ASSIGN_OR_RETURN(const Shape shape, held.GetShape(options));
    TY_ASSIGN_OR_RETURN(Tensor value, Tensor::Allocate(dtype_, shape));
    std::vector<Tensor> texts;  // The pages that string elements point into.
    for (int64_t start = 0; start < value.size();) {
      const Op op = {"VariableReadRange",
                     {{"resource", held.handle()}, {"start", Tensor::Scalar(start)}}};
      TY_ASSIGN_OR_RETURN(const Tensor page, connection_->RunFor<Tensor>(op, options));
      std::copy_n(page.data(), page.data_bytes(),
                  value.mutable_data() + start * ElementSize(dtype_));
      start += page.size();
      if (dtype_ == DType::kString) texts.push_back(page);
    }
    return std::move(value).OwnText();
  });
}

}  // namespace tensoryard::client
