// How a node of a graph becomes a stage.
#pragma once

#include <string>
#include <vector>

#include "kernels/dataset/stage.h"
#include "wire/graph_conversion.h"

namespace tensoryard {

// Reads a node's inputs in order, and its attributes, for a function that builds a stage. A bad or
// missing input sets status() and yields a harmless stand-in, so builders need no error checks; the
// stage is then thrown away. Each `name` is only for error messages.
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
  // Both take all remaining inputs except the last `after`. TensorsBut requires at least one.
  GraphValues AllBut(size_t after);
  Element TensorsBut(absl::string_view name, size_t after);
  size_t remaining() const { return rest_.size(); }

  bool FlagAttr(const std::string& name, bool otherwise) const;
  StringList TextsAttr(const std::string& name);
  DTypeList OutputTypes();
  const FunctionPtr& function() const { return function_; }

  void Refuse(const absl::Status& status) { status_.Update(status); }
  const absl::Status& status() const { return status_; }
  // The bytes of the lists and strings that Integers and Text have copied.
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
  // Builds the stage. It may leave trailing inputs unread, such as performance hints.
  StagePtr (*build)(StageArguments&);
  std::string function_attr = {};  // The attribute that names the stage's function, if any.
  bool reads_files = false;
};

// For TY_REGISTER_STAGE, which runs before main.
bool RegisterStage(std::initializer_list<std::string> ops, const StageDef& def);
#define TY_REGISTER_STAGE(...) \
  [[maybe_unused]] const bool TY_CONCAT(ty_registered_, __COUNTER__) = RegisterStage(__VA_ARGS__)

// Null if no stage is registered for `op`.
const StageDef* FindStage(const std::string& op);

}  // namespace tensoryard
