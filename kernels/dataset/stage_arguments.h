// How a node of a graph becomes a stage.
#pragma once

#include <string>
#include <vector>

#include "kernels/dataset/stage.h"
#include "wire/graph_conversion.h"

namespace tensoryard {

// Gives a node's inputs in turn, and its attributes. After a bad or missing one it gives harmless
// stand-ins, and the stage that is built from them is thrown away.
class StageArguments {
 public:
  StageArguments(const graph::Node& node, FunctionPtr function, absl::Span<const GraphValue> inputs)
      : node_(node), function_(std::move(function)), rest_(inputs) {}

  StagePtr Input();
  Tensor AnyTensor(absl::string_view name);
  int64_t Integer(absl::string_view name, int64_t lowest = INT64_MIN, int64_t highest = INT64_MAX);
  std::vector<int64_t> Integers(absl::string_view name, int64_t max_count);
  bool Flag(absl::string_view name);
  // A string scalar or vector.
  Tensor Texts(absl::string_view name);
  std::string Text(absl::string_view name);
  Compression CompressionType();
  // All that come before the last `after`.
  GraphValues AllBut(size_t after);
  Element TensorsBut(absl::string_view name, size_t after);
  size_t remaining() const { return rest_.size(); }

  bool FlagAttr(const std::string& name, bool otherwise) const;
  DTypeList OutputTypes();
  const FunctionPtr& function() const { return function_; }

  void Refuse(const absl::Status& status) { status_.Update(status); }
  const absl::Status& status() const { return status_; }
  // Of the lists and texts that it has given.
  int64_t copied_bytes() const { return copied_bytes_; }

 private:
  // Null unless the next input is a tensor of that dtype and at most that rank.
  const Tensor* Typed(absl::string_view name, DType dtype, size_t max_rank);

  const graph::Node& node_;
  const FunctionPtr function_;
  absl::Span<const GraphValue> rest_;
  absl::Status status_;
  int64_t copied_bytes_ = 0;
};

struct StageDef {
  // It may leave hints at the end of its inputs unread.
  StagePtr (*build)(StageArguments&);
  std::string function_attr = {};  // Names the function that it calls, if any.
  bool reads_files = false;
};

// For TY_REGISTER_STAGE, which runs before main.
bool RegisterStage(std::initializer_list<std::string> ops, const StageDef& def);
#define TY_REGISTER_STAGE(...) \
  [[maybe_unused]] const bool TY_CONCAT(ty_registered_, __COUNTER__) = RegisterStage(__VA_ARGS__)

// Null if there is none.
const StageDef* FindStage(const std::string& op);

}  // namespace tensoryard
