#include <iostream>

#include "client/cpp/client.h"
#include "tensor/status.h"

using tensoryard::DType;
using tensoryard::Tensor;
namespace client = tensoryard::client;

absl::Status Run(const std::string& address) {
  TY_ASSIGN_OR_RETURN(const auto yard, client::Client::Connect(address));
  const client::Container ads = yard.container("ads");

  TY_ASSIGN_OR_RETURN(const auto users, ads.OpenOrCreateTable("users", {.value_shape = {2}}));
  TY_ASSIGN_OR_RETURN(const Tensor rows, Tensor::Vector<float>({1, 2, 3, 4}).Reshape({2, 2}));
  TY_RETURN_IF_ERROR(users.Insert(Tensor::Vector<int64_t>({7, 8}), rows));
  TY_ASSIGN_OR_RETURN(const Tensor row, users.Find(Tensor::Scalar<int64_t>(8)));
  std::cout << row.spec() << " starts with " << row.values<float>()[0] << "\n";

  TY_ASSIGN_OR_RETURN(const Tensor zeros, Tensor::Zeros(DType::kFloat32, {4, 8}));
  TY_ASSIGN_OR_RETURN(const auto weights, ads.OpenOrCreateVariable("weights", zeros));
  // weights[1:3, ::2] = 7, and then weights[1], in one round trip.
  const client::Slice part = {client::Range{1, 3}, client::Range{.step = 2}};
  TY_ASSIGN_OR_RETURN(
      const auto outputs,
      yard.Execute({weights.AssignSliceOp(part, Tensor::Scalar(7.0F)), weights.ReadSliceOp({1})}));
  for (const float weight : std::get<Tensor>(outputs[1][0]).values<float>()) std::cout << weight;
  std::cout << "\n";
  return absl::OkStatus();
}

int main(int argc, char** argv) {
  const absl::Status status = Run(argc > 1 ? argv[1] : "127.0.0.1:7470");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
