#include "client/cpp/model.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

int64_t ScalarAt(const Outputs& outputs, size_t index) {
  return std::get<Tensor>(outputs.at(index)).values<int64_t>()[0];
}

// Allocates the tensors that ModelGet's `layout` describes.
absl::StatusOr<TensorList> AllocateLayout(Dims layout) {
  TensorList tensors;
  for (; !layout.empty(); layout.remove_prefix(2 + tensors.back().rank())) {
    TY_ASSIGN_OR_RETURN(const DType dtype, DTypeFromNumber(static_cast<int>(layout[0])));
    TY_ASSIGN_OR_RETURN(tensors.emplace_back(),
                        Tensor::Allocate(dtype, layout.subspan(2, layout.at(1))));
  }
  return tensors;
}

}  // namespace

absl::StatusOr<Model> Container::OpenModel(const std::string& name,
                                           const CallOptions& options) const {
  TY_ASSIGN_OR_RETURN(const ResourceInfo info,
                      connection_->Describe({name_, name, "model"}, options));
  return Model(connection_, info.handle);
}

absl::StatusOr<Model> Container::OpenOrCreateModel(const std::string& name, int64_t keep,
                                                   const CallOptions& options) const {
  const Op open = {"OpenModel", {}, {{"container", name_}, {"shared_name", name}, {"keep", keep}}};
  TY_ASSIGN_OR_RETURN(Handle handle, connection_->RunFor<Handle>(open, options));
  return Model(connection_, std::move(handle));
}

absl::StatusOr<Op> Model::Upload(const Components& tensors, const CallOptions& options) const {
  constexpr size_t kMaxPiecesInPage = 512;
  StringList names;
  std::vector<int64_t> layout;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.dtype() == DType::kString)
      return Invalid("%s: tensor %s must hold numbers, got strings", handle().ToString(),
                     Quote(name));
    names.push_back(name);
    layout.insert(layout.end(), {static_cast<int64_t>(tensor.dtype()), std::ssize(tensor.shape())});
    layout.insert(layout.end(), tensor.shape().begin(), tensor.shape().end());
  }
  const Tensor upload = RandomId();
  TensorList page;
  int64_t start = 0;
  int64_t end = 0;
  const auto send = [&] {
    const Op op = {"ModelUpload",
                   {{"model", handle()},
                    {"upload", upload},
                    {"start", Tensor::Scalar(std::exchange(start, end))},
                    {"values", std::exchange(page, {})}}};
    return connection_->Run(op, options).status();
  };
  for (const auto& [name, tensor] : tensors) {
    TY_ASSIGN_OR_RETURN(const Tensor bytes, tensor.Pack());
    for (int64_t done = 0; done < bytes.size();) {
      const int64_t count = std::min(bytes.size() - done, start + connection_->page_bytes() - end);
      page.push_back(bytes.Rows(done, done + count));
      done += count;
      end += count;
      if (end - start == connection_->page_bytes() || page.size() == kMaxPiecesInPage)
        TY_RETURN_IF_ERROR(send());
    }
  }
  TY_RETURN_IF_ERROR(send());
  return Op{"ModelPublish",
            {{"model", handle()},
             {"upload", upload},
             {"names", Tensor::Vector<absl::string_view>(
                           std::vector<absl::string_view>(names.begin(), names.end()))},
             {"layout", Tensor::Vector<int64_t>(layout)},
             {"values", TensorList()}}};
}

absl::StatusOr<int64_t> Model::Publish(const Components& tensors,
                                       const CallOptions& options) const {
  TY_ASSIGN_OR_RETURN(const Op publish, Upload(tensors, options));
  TY_ASSIGN_OR_RETURN(const Outputs outputs, connection_->Run(publish, options));
  return ScalarAt(outputs, 0);
}

absl::StatusOr<Weights> Model::Latest(const CallOptions& options) const {
  return Read(std::nullopt, options);
}

absl::StatusOr<Weights> Model::Get(int64_t version, const CallOptions& options) const {
  return Read(version, options);
}

absl::StatusOr<Weights> Model::Wait(const Weights& seen, const CallOptions& options) const {
  Op wait = {"ModelWait", {{"model", handle()}, {"newer_than", Tensor::Scalar(seen.version)}}};
  if (seen.stamp != 0) wait.inputs.emplace_back("stamp", Tensor::Scalar(seen.stamp));
  while (true) {
    TY_RETURN_IF_ERROR(connection_->RunWaiting(wait, options).status());
    // A rollback may have taken away the version that ended the wait.
    if (absl::StatusOr<Weights> latest = Latest(options); !absl::IsNotFound(latest.status()))
      return latest;
  }
}

absl::StatusOr<Weights> Model::Read(std::optional<int64_t> version,
                                    const CallOptions& options) const {
  // A restart or a rollback can take the version away before its last page.
  while (true) {
    if (absl::StatusOr<Weights> weights = TryToRead(version, options);
        !absl::IsAborted(weights.status()))
      return weights;
  }
}

absl::StatusOr<Weights> Model::TryToRead(std::optional<int64_t> version,
                                         const CallOptions& options) const {
  const Tensor reader = RandomId();
  Op get = {"ModelGet", {{"model", handle()}, {"reader", reader}}};
  if (version) get.inputs.emplace_back("version", Tensor::Scalar(*version));
  TY_ASSIGN_OR_RETURN(const Outputs first, connection_->Run(get, options));
  TY_ASSIGN_OR_RETURN(TensorList tensors,
                      AllocateLayout(std::get<Tensor>(first.at(3)).values<int64_t>()));
  Weights weights = {ScalarAt(first, 0), ScalarAt(first, 1)};
  TensorList page = std::get<TensorList>(first.at(4));
  size_t piece = 0;
  int64_t start = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (int64_t done = 0; done < tensors[i].data_bytes();) {
      if (piece == page.size()) {
        const Op read = {"ModelRead",
                         {{"model", handle()},
                          {"reader", reader},
                          {"stamp", Tensor::Scalar(weights.stamp)},
                          {"start", Tensor::Scalar(start)}}};
        TY_ASSIGN_OR_RETURN(page, connection_->RunFor<TensorList>(read, options));
        piece = 0;
      }
      Tensor& rest = page.at(piece);
      const int64_t count = std::min(rest.size(), tensors[i].data_bytes() - done);
      std::copy_n(rest.data(), count, tensors[i].mutable_data() + done);
      done += count;
      start += count;
      rest = rest.Rows(count, rest.size());
      if (rest.size() == 0) ++piece;
    }
    weights.tensors.emplace(std::get<Tensor>(first.at(2)).values<absl::string_view>().at(i),
                            tensors[i]);
  }
  return weights;
}

}  // namespace tensoryard::client
