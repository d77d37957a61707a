// Records as bytes: the length of a storage.Record, that message, and then its attachments.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "resources/catalog.h"
#include "resources/commit/receipt.h"
#include "resources/commit/request_ledger.h"
#include "resources/durability/stream_position.h"
#include "resources/encoded.h"
#include "storage/byte_stream.h"
#include "storage/record.pb.h"
#include "wire/conversion.h"

namespace tensoryard {

// Builds one record for writing. It shares the tensors that it is given instead of copying them.
class RecordBuilder {
 public:
  explicit RecordBuilder(MemoryBudget& budget, const std::string& container = "");

  storage::Record& header() { return header_; }

  // Adds a binding of the entry's name to its generation. With `creates`, the spec is included.
  storage::Binding& AddBinding(const Entry& entry, bool creates);
  void AddChange(uint64_t generation, const Encoded& effect);
  void AddReceipt(const Receipt& receipt);

  // Returns the record's bytes in pieces, which are valid while the builder exists. Nothing may be
  // added afterwards.
  absl::StatusOr<std::vector<absl::string_view>> Finish();
  // Releases the shared tensors, which invalidates the result of Finish.
  void ReleaseTensors() { attachments_.clear(); }
  absl::Status WriteTo(storage::ByteSink& sink);
  absl::StatusOr<std::string> ToString();

 private:
  void Add(const Encoded& encoded, storage::Encoded& proto);

  const Allocator allocator_;
  storage::Record header_;
  Attachments attachments_;
  std::string header_bytes_;
  absl::Status status_;
};

// A record that has been read. Nothing in it is trusted.
struct Record {
  // Reads only the header, and leaves `source` at the start of the attachments.
  static absl::StatusOr<Record> ReadHeader(storage::ByteSource& source, const Allocator& allocator);
  static absl::StatusOr<Record> Read(storage::ByteSource& source, const Allocator& allocator);

  // For use after ReadHeader: writes `header`, with any edits, and then copies the attachments from
  // `source`.
  absl::Status Forward(storage::ByteSource& source, storage::ByteSink& sink) const;

  // Decodes `proto`, moving its tensors out of `attachments`. Each attachment can be taken once.
  absl::StatusOr<Encoded> Take(const storage::Encoded& proto, const Allocator& allocator);

  storage::Record header;
  Attachments attachments;
  int64_t bytes = 0;  // The number of bytes read.
  Reservation memory;
};

// `by_default` is the daemon's default durability. If the default has changed to or from `memory`
// since the position was stored, the folder holds a different set of containers, so FromProto
// returns a `history` of 0, which matches no other daemon.
storage::StreamPosition ToProto(const StreamPosition& position, Durability by_default);
StreamPosition FromProto(const storage::StreamPosition& proto, Durability by_default);
// Encodes a record that holds only `position`. In a cluster, such a record ends a journal entry.
std::string EncodePosition(const StreamPosition& position, Durability by_default);

absl::StatusOr<Receipt> FromProto(const storage::Receipt& proto, const Allocator& allocator);

void NoteForgotten(const RequestLedger::Contents& ledger, storage::Start& start);
// Adds the receipts in `header` to `ledger`, with the header's note of receipts that were dropped.
absl::Status AddReceipts(const storage::Record& header, const Allocator& allocator,
                         RequestLedger& ledger);

}  // namespace tensoryard
