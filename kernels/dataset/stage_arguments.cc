#include "kernels/dataset/stage_arguments.h"

#include <map>

namespace tensoryard {
namespace {

std::map<std::string, StageDef>& Registry() {
  static auto* const registry = new std::map<std::string, StageDef>;
  return *registry;
}

}  // namespace

bool RegisterStage(std::initializer_list<std::string> ops, const StageDef& def) {
  for (const std::string& op : ops) Registry().emplace(op, def);
  return true;
}

const StageDef* FindStage(const std::string& op) {
  const auto found = Registry().find(op);
  return found != Registry().end() ? &found->second : nullptr;
}

StagePtr StageArguments::Input() {
  const auto* opaque =
      rest_.empty() ? nullptr : std::get_if<std::shared_ptr<Opaque>>(&rest_.front());
  rest_ = rest_.subspan(rest_.empty() ? 0 : 1);
  if (opaque != nullptr) return std::static_pointer_cast<Stage>(*opaque);
  Refuse(Invalid("its input must be a dataset"));
  return std::make_shared<Stage>();
}

Tensor StageArguments::AnyTensor(absl::string_view name) {
  const auto* tensor = rest_.empty() ? nullptr : std::get_if<Tensor>(&rest_.front());
  rest_ = rest_.subspan(rest_.empty() ? 0 : 1);
  if (tensor != nullptr) return *tensor;
  Refuse(Invalid("%s must be a tensor", name));
  return {};
}

const Tensor* StageArguments::Typed(absl::string_view name, DType dtype, size_t max_rank) {
  const auto* tensor = rest_.empty() ? nullptr : std::get_if<Tensor>(&rest_.front());
  const std::string spec = AnyTensor(name).spec();
  if (tensor != nullptr && tensor->dtype() == dtype && tensor->rank() <= max_rank) return tensor;
  Refuse(Invalid("%s must be a%s of %s, got %s", name, max_rank == 0 ? " scalar" : " vector",
                 DTypeName(dtype), spec));
  return nullptr;
}

int64_t StageArguments::Integer(absl::string_view name, int64_t lowest, int64_t highest) {
  const Tensor* tensor = Typed(name, DType::kInt64, 0);
  const int64_t value = tensor != nullptr ? tensor->values<int64_t>()[0] : lowest;
  if (value < lowest) Refuse(Invalid("%s must be at least %d, got %d", name, lowest, value));
  if (value > highest) Refuse(Invalid("%s must be at most %d, got %d", name, highest, value));
  return std::clamp(value, lowest, highest);
}

std::vector<int64_t> StageArguments::Integers(absl::string_view name, int64_t max_count) {
  const Tensor* tensor = Typed(name, DType::kInt64, 1);
  if (tensor != nullptr && tensor->size() > max_count)
    Refuse(Invalid("%s may have at most %d entries", name, max_count));
  if (!status_.ok()) return {};
  copied_bytes_ += tensor->data_bytes();
  return {tensor->values<int64_t>().begin(), tensor->values<int64_t>().end()};
}

bool StageArguments::Flag(absl::string_view name) {
  const Tensor* tensor = Typed(name, DType::kBool, 0);
  return tensor != nullptr && tensor->values<bool>()[0];
}

Tensor StageArguments::Texts(absl::string_view name) {
  const Tensor* tensor = Typed(name, DType::kString, 1);
  return tensor != nullptr ? *tensor : Tensor();
}

std::string StageArguments::Text(absl::string_view name) {
  const Tensor* tensor = Typed(name, DType::kString, 0);
  constexpr int64_t kMaxBytes = 4096;
  if (tensor != nullptr && tensor->TextBytes() > kMaxBytes)
    Refuse(Invalid("%s may have at most %d bytes", name, kMaxBytes));
  if (!status_.ok()) return "";
  copied_bytes_ += tensor->TextBytes();
  return std::string(tensor->values<absl::string_view>()[0]);
}

Compression StageArguments::CompressionType() {
  const absl::StatusOr<Compression> compression = CompressionFromName(Text("compression_type"));
  Refuse(compression.status());
  return compression.value_or(Compression::kNone);
}

GraphValues StageArguments::AllBut(size_t after) {
  const auto taken = rest_.first(rest_.size() - std::min(after, rest_.size()));
  rest_.remove_prefix(taken.size());
  return {taken.begin(), taken.end()};
}

Element StageArguments::TensorsBut(absl::string_view name, size_t after) {
  Element tensors;
  do {
    tensors.push_back(AnyTensor(name));
  } while (rest_.size() > after);
  return tensors;
}

bool StageArguments::FlagAttr(const std::string& name, bool otherwise) const {
  const auto found = node_.attrs().find(name);
  return found != node_.attrs().end() ? found->second.bool_value() : otherwise;
}

StringList StageArguments::TextsAttr(const std::string& name) {
  const auto found = node_.attrs().find(name);
  if (found == node_.attrs().end()) return {};
  const auto& texts = found->second.list().strings();
  for (const std::string& text : texts)
    copied_bytes_ += 4 * (int64_t{sizeof(std::string)} + std::ssize(text));
  return {texts.begin(), texts.end()};
}

DTypeList StageArguments::OutputTypes() {
  const auto found = node_.attrs().find("output_types");
  if (found == node_.attrs().end()) return {};
  const absl::StatusOr<AttrValue> dtypes = FromProto(found->second, AttrType::kDTypeList);
  Refuse(dtypes.status());
  return dtypes.ok() ? std::get<DTypeList>(*dtypes) : DTypeList();
}

}  // namespace tensoryard
