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

// A record on its way out. It shares the tensors that it is given.
class RecordBuilder {
 public:
  explicit RecordBuilder(MemoryBudget& budget, const std::string& container = "");

  storage::Record& header() { return header_; }

  // `creates` adds the resource's spec.
  storage::Binding& AddBinding(const Entry& entry, bool creates);
  void AddChange(uint64_t generation, const Encoded& effect);
  void AddReceipt(const Receipt& receipt);

  // The record's bytes, valid while this exists. Nothing may be added afterwards.
  absl::StatusOr<std::vector<absl::string_view>> Finish();
  // Lets go of the tensors, and so ends the bytes' life.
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
  // Leaves `source` before the attachments.
  static absl::StatusOr<Record> ReadHeader(storage::ByteSource& source, const Allocator& allocator);
  static absl::StatusOr<Record> Read(storage::ByteSource& source, const Allocator& allocator);

  // Writes the header as it is now, and copies the attachments, which have not been read.
  absl::Status Forward(storage::ByteSource& source, storage::ByteSink& sink) const;

  // Each attachment can be taken once.
  absl::StatusOr<Encoded> Take(const storage::Encoded& proto, const Allocator& allocator);

  storage::Record header;
  Attachments attachments;
  int64_t bytes = 0;  // That have been read.
  Reservation memory;
};

// These take the daemon's default durability. A position that was stored under one that keeps other
// containers on the disk comes back without its history.
storage::StreamPosition ToProto(const StreamPosition& position, Durability by_default);
StreamPosition FromProto(const storage::StreamPosition& proto, Durability by_default);
// The bytes of a record that has only `position`, to end a journal entry with.
std::string EncodePosition(const StreamPosition& position, Durability by_default);

absl::StatusOr<Receipt> FromProto(const storage::Receipt& proto, const Allocator& allocator);

void NoteForgotten(const RequestLedger::Contents& ledger, storage::Start& start);
// Gives `ledger` the receipts that a record has, and what it says of those that were given up.
absl::Status AddReceipts(const storage::Record& header, const Allocator& allocator,
                         RequestLedger& ledger);

}  // namespace tensoryard
