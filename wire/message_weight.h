// Estimates the memory that parsing a protobuf message would take, before it is parsed. Measuring a
// serialized message in this way is called weighing it.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/message.h"
#include "tensor/memory.h"

namespace tensoryard {

// A field of two bytes can parse into an object of a hundred, so the number of fields has a limit
// of its own. A packed list of elements counts as one field, but each axis of a shape counts too.
inline constexpr int64_t kMaxMessageFields = 1 << 20;

struct Weight {
  int64_t fields = 0;
  int64_t varint_bytes = 0;  // In packed lists, where one byte can become an eight-byte number.
};

google::protobuf::io::CodedInputStream Reading(absl::string_view bytes);

// Adds the fields of a serialized `type` message, nested ones included, to `weight`. Returns false
// if the message is malformed or has too many fields.
bool Weigh(google::protobuf::io::CodedInputStream& input, const google::protobuf::Descriptor& type,
           Weight& weight);

// Weighs the message in `input`, which is `bytes` long, and reserves the memory to parse it. `what`
// names the message in errors.
absl::StatusOr<Reservation> ReserveToParse(absl::string_view what,
                                           google::protobuf::io::CodedInputStream& input,
                                           int64_t bytes, const google::protobuf::Descriptor& type,
                                           const Allocator& allocator);

// Weighs and parses `bytes`, and returns a reservation for the memory that `message` takes. `what`
// names the message in errors.
absl::StatusOr<Reservation> ParseWeighed(absl::string_view what, absl::string_view bytes,
                                         const Allocator& allocator,
                                         google::protobuf::Message& message);

}  // namespace tensoryard
