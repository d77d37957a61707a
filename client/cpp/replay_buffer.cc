#include "client/cpp/replay_buffer.h"

#include <utility>

#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "tensor/status.h"

namespace tensoryard::client {

absl::StatusOr<ReplayBuffer> Container::OpenReplayBuffer(const std::string& name,
                                                         const CallOptions& options) const {
  TY_ASSIGN_OR_RETURN(const ResourceInfo info,
                      connection_->Describe({name_, name, "replay_buffer"}, options));
  return ReplayBuffer(connection_, info);
}

absl::StatusOr<ReplayBuffer> Container::OpenOrCreateReplayBuffer(const std::string& name,
                                                                 const ReplayLayout& layout,
                                                                 const CallOptions& options) const {
  const Op open = {"OpenReplayBuffer",
                   {},
                   {{"container", name_},
                    {"shared_name", name},
                    {"dtypes", layout.dtypes},
                    {"names", layout.names},
                    {"capacity", layout.capacity},
                    {"priority_exponent", layout.priority_exponent},
                    {"min_size", layout.min_size},
                    {"samples_per_insert", layout.samples_per_insert},
                    {"rate_slack", layout.rate_slack}}};
  TY_RETURN_IF_ERROR(connection_->Run(open, options).status());
  return OpenReplayBuffer(name, options);
}

absl::StatusOr<Op> ReplayBuffer::AddOp(const Components& batch,
                                       absl::Span<const double> priorities) const {
  TensorList values;
  for (const std::string& name : names_) {
    if (const auto found = batch.find(name); found != batch.end()) values.push_back(found->second);
  }
  if (values.size() != names_.size() || batch.size() != names_.size())
    return Invalid("%s: a batch must have exactly the components %s", handle().ToString(),
                   AttrString(names_));
  Op op = {"ReplayBufferAdd", {{"buffer", handle()}, {"values", std::move(values)}}};
  if (!priorities.empty()) op.inputs.emplace_back("priorities", Tensor::Vector(priorities));
  return op;
}

absl::StatusOr<int64_t> ReplayBuffer::Add(const Components& batch,
                                          absl::Span<const double> priorities,
                                          const CallOptions& options) const {
  TY_ASSIGN_OR_RETURN(const Op op, AddOp(batch, priorities));
  TY_ASSIGN_OR_RETURN(const Outputs outputs, connection_->RunWaiting(op, options));
  return std::get<Tensor>(outputs.at(0)).values<int64_t>()[0];
}

absl::StatusOr<ReplayBatch> ReplayBuffer::Sample(int64_t count, const CallOptions& options) const {
  const Op op = {"ReplayBufferSample", {{"buffer", handle()}}, {{"count", count}}};
  TY_ASSIGN_OR_RETURN(const Outputs outputs, connection_->RunWaiting(op, options));
  const auto keys = std::get<Tensor>(outputs.at(0)).values<int64_t>();
  const auto probabilities = std::get<Tensor>(outputs.at(1)).values<double>();
  ReplayBatch batch = {.keys = {keys.begin(), keys.end()},
                       .probabilities = {probabilities.begin(), probabilities.end()},
                       .buffer_size = std::get<Tensor>(outputs.at(3)).values<int64_t>()[0]};
  for (size_t i = 0; i < names_.size(); ++i)
    batch.components.emplace(names_[i], std::get<TensorList>(outputs.at(2)).at(i));
  return batch;
}

Op ReplayBuffer::UpdatePrioritiesOp(absl::Span<const int64_t> keys,
                                    absl::Span<const double> priorities) const {
  return {"ReplayBufferUpdatePriorities",
          {{"buffer", handle()},
           {"keys", Tensor::Vector(keys)},
           {"priorities", Tensor::Vector(priorities)}}};
}

absl::Status ReplayBuffer::UpdatePriorities(absl::Span<const int64_t> keys,
                                            absl::Span<const double> priorities,
                                            const CallOptions& options) const {
  return connection_->Run(UpdatePrioritiesOp(keys, priorities), options).status();
}

}  // namespace tensoryard::client
