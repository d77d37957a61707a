#include "tests/fuzz/mutator.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "google/protobuf/text_format.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace tensoryard::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

std::vector<const FieldDescriptor*> SetFields(const Message& message) {
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return fields;
}

void Collect(Message& message, std::vector<Message*>& all) {
  all.push_back(&message);
  const Reflection& reflection = *message.GetReflection();
  for (const FieldDescriptor* field : SetFields(message)) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) Collect(*reflection.MutableMessage(&message, field), all);
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      Collect(*reflection.MutableRepeatedMessage(&message, field, i), all);
    }
  }
}

}  // namespace

void Mutator::Mutate(std::string& bytes) {
  const size_t size = bytes.size();
  bytes.resize(size + 16);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size, bytes.size()));
}

size_t Mutator::Deliver(const std::string& mutated, uint8_t* data, size_t size, size_t max_size) {
  if (mutated.size() > max_size) return size;
  std::ranges::copy(mutated, data);
  return mutated.size();
}

int64_t Mutator::Number(int64_t old) {
  const std::array<int64_t, 9> choices = {0,
                                          -1,
                                          old ^ 1,
                                          static_cast<int64_t>(Below(8)),
                                          static_cast<int64_t>(Below(32)) - 8,
                                          int64_t{1} << Below(63),
                                          INT64_MAX >> Below(63),
                                          INT64_MIN,
                                          INT32_MIN};
  return choices.at(Below(choices.size()));
}

void Mutator::Mutate(Message& message) {
  std::vector<Message*> all;
  Collect(message, all);
  Message& chosen = *all[Below(all.size())];
  const google::protobuf::Descriptor& type = *chosen.GetDescriptor();
  if (Below(5) == 0) {
    std::erase_if(all, [&](const Message* each) { return each->GetDescriptor() != &type; });
    chosen.ParsePartialFromString(all[Below(all.size())]->SerializePartialAsString());
    return;
  }
  if (type.field_count() == 0) return;
  const std::vector<const FieldDescriptor*> set = SetFields(chosen);
  const FieldDescriptor& field = set.empty() || Below(5) == 0
                                     ? *type.field(Below(type.field_count()))
                                     : *set[Below(set.size())];
  if (Below(10) == 0) {
    chosen.GetReflection()->ClearField(&chosen, &field);
  } else if (field.is_repeated()) {
    MutateList(chosen, field);
  } else if (field.message_type() != nullptr) {
    Mutate(*chosen.GetReflection()->MutableMessage(&chosen, &field));
  } else {
    MutateScalar(chosen, field, -1);
  }
}

void Mutator::MutateList(Message& message, const FieldDescriptor& field) {
  const Reflection& reflection = *message.GetReflection();
  const int size = reflection.FieldSize(message, &field);
  const int index = size > 0 ? static_cast<int>(Below(size)) : 0;
  if (size > 0 && Below(3) == 0) {
    reflection.SwapElements(&message, &field, index, size - 1);
    if (Below(2) == 0) reflection.RemoveLast(&message, &field);
  } else if (field.message_type() != nullptr) {
    Message& added = *reflection.AddMessage(&message, &field);
    added.CopyFrom(reflection.GetRepeatedMessage(message, &field, index));
    Mutate(added);
  } else if (size == 0 || Below(3) == 0) {
    const bool is_text = field.cpp_type() == FieldDescriptor::CPPTYPE_STRING;
    google::protobuf::TextFormat::ParseFieldValueFromString(is_text ? "''" : "1", &field, &message);
  } else {
    MutateScalar(message, field, index);
  }
}

void Mutator::MutateScalar(Message& message, const FieldDescriptor& field, int index) {
  const Reflection& reflection = *message.GetReflection();
  const std::array<double, 6> reals = {0, -1, 1e-9, NAN, INFINITY, static_cast<double>(Number(2))};
  const double real = reals.at(Below(reals.size()));
#define TY_GET(Type)                                 \
  (index < 0 ? reflection.Get##Type(message, &field) \
             : reflection.GetRepeated##Type(message, &field, index))
#define TY_SET(Type, value)                                        \
  return index < 0 ? reflection.Set##Type(&message, &field, value) \
                   : reflection.SetRepeated##Type(&message, &field, index, value)
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      TY_SET(Int32, Number(TY_GET(Int32)));
    case FieldDescriptor::CPPTYPE_INT64:
      TY_SET(Int64, Number(TY_GET(Int64)));
    case FieldDescriptor::CPPTYPE_UINT32:
      TY_SET(UInt32, Number(TY_GET(UInt32)));
    case FieldDescriptor::CPPTYPE_UINT64:
      TY_SET(UInt64, Number(TY_GET(UInt64)));
    case FieldDescriptor::CPPTYPE_ENUM:
      TY_SET(EnumValue, Below(25));
    case FieldDescriptor::CPPTYPE_BOOL:
      TY_SET(Bool, !TY_GET(Bool));
    case FieldDescriptor::CPPTYPE_FLOAT:
      TY_SET(Float, real);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      TY_SET(Double, real);
    default:
      break;
  }
  std::string text = TY_GET(String);
  // A tensor's bytes must keep their length to be of use.
  if (const int64_t number = Number(0);
      field.type() == FieldDescriptor::TYPE_BYTES && text.size() >= 4 && Below(2) == 0) {
    const size_t width = text.size() % 8 == 0 ? 8 : 4;
    text.replace(Below(text.size() / width) * width, width, reinterpret_cast<const char*>(&number),
                 width);
  } else {
    Mutate(text);
  }
  TY_SET(String, text);
}

}  // namespace tensoryard::fuzz
