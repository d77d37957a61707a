// An input is a series of ExecuteRequests, each as field 1 of a message.
#include "base/await.h"
#include "google/protobuf/unknown_field_set.h"
#include "server/native/execute_request.h"
#include "tests/fuzz/mutator.h"
#include "tests/fuzz/yard.h"

namespace tensoryard::fuzz {
namespace {

using google::protobuf::UnknownField;
using google::protobuf::UnknownFieldSet;

std::vector<std::string> Split(absl::string_view input) {
  UnknownFieldSet fields;
  fields.ParseFromArray(input.data(), input.size());
  std::vector<std::string> requests;
  for (int i = 0; i < fields.field_count(); ++i) {
    if (fields.field(i).type() == UnknownField::TYPE_LENGTH_DELIMITED)
      requests.push_back(fields.field(i).length_delimited());
  }
  return requests;
}

std::string Join(const std::vector<std::string>& requests) {
  UnknownFieldSet fields;
  for (const std::string& request : requests) fields.AddLengthDelimited(1, request);
  std::string input;
  fields.SerializeToString(&input);
  return input;
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  Mutator mutator(seed);
  std::vector<std::string> requests = Split(AsText(data, size));
  if (requests.empty()) requests.emplace_back();
  std::string& chosen = requests[mutator.Below(requests.size())];
  v1::ExecuteRequest request;
  if (mutator.Below(8) == 0) {
    chosen = requests[mutator.Below(requests.size())];
  } else if (mutator.Below(8) == 0 || !request.ParseFromString(chosen)) {
    Mutator::Mutate(chosen);
  } else {
    mutator.Mutate(request);
    chosen = request.SerializeAsString();
  }
  return Mutator::Deliver(Join(requests), data, size, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static Activity activity({});
  const std::atomic<Phase> phase = Phase::kServing;
  const Gate gate(phase, activity, nullptr);
  OpenCalls calls(1);
  Yard yard;
  const Backend backend = {yard.manager(), yard.datasets(), gate, activity, calls, 1 << 20};
  v1::ExecuteRequest overrides;
  overrides.set_scope(yard.manager().OpenScope());
  overrides.set_timeout_micros(20'000);
  for (const std::string& text : Split(AsText(data, size))) {
    const grpc::Slice slice(text + overrides.SerializeAsString());
    grpc::ByteBuffer bytes(&slice, 1);
    ExecuteRequest request(backend, Access::Unrestricted());
    if (!request.Parse(bytes).ok()) continue;
    const auto cancellation =
        request.MakeCancellation(std::chrono::system_clock::now() + std::chrono::seconds(1));
    Await<ExecuteRequest::Reply>([&](const auto& done) { request.Run(cancellation, done); });
  }
  return 0;
}

}  // namespace tensoryard::fuzz
