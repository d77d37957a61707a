#include "resources/durability/record.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tensoryard {
namespace {

constexpr uint32_t kMaxHeaderBytes = 1 << 30;
// The most memory that one byte of a header can turn into.
constexpr int64_t kHeaderExpansion = 128;
constexpr int64_t kMaxEstimatedHeaderBytes = 4096;
constexpr int64_t kAttachmentOverheadBytes = 512;

std::string Serialize(const storage::Record& header) {
  const std::string message = header.SerializeAsString();
  const auto length = static_cast<uint32_t>(message.size());
  return absl::StrCat(absl::string_view(reinterpret_cast<const char*>(&length), sizeof(length)),
                      message);
}

}  // namespace

RecordBuilder::RecordBuilder(MemoryBudget& budget, const std::string& container)
    : allocator_{.budget = &budget, .overdraw = true} {
  header_.set_container(container);
}

void RecordBuilder::Add(const Encoded& encoded, storage::Encoded& proto) {
  proto.set_type(encoded.type);
  for (const Tensor& tensor : encoded.tensors) {
    status_.Update(ToProto(tensor, v1::ATTACHED, allocator_, *proto.add_tensors(), attachments_));
  }
}

storage::Binding& RecordBuilder::AddBinding(const Entry& entry, bool creates) {
  const Resource& resource = *entry.resource;
  storage::Binding& binding = *header_.add_bindings();
  binding.set_generation(resource.generation());
  binding.set_name(entry.destination.value_or(entry.handle).name);
  binding.set_kind(resource.kind());
  if (!entry.destination) binding.set_incarnation(entry.handle.incarnation);
  if (IsCommitScope(entry.handle.scope)) {
    binding.set_commit(entry.handle.scope);
    binding.set_draft_name(entry.handle.name);
  }
  if (creates) Add(resource.EncodeSpec(), *binding.mutable_spec());
  return binding;
}

void RecordBuilder::AddChange(uint64_t generation, const Encoded& effect) {
  storage::Change& change = *header_.add_changes();
  change.set_generation(generation);
  Add(effect, *change.mutable_effect());
}

void RecordBuilder::AddReceipt(const Receipt& receipt) {
  storage::Receipt& proto = *header_.add_receipts();
  proto.set_client(receipt.id.client);
  proto.set_sequence(receipt.id.sequence);
  proto.set_acknowledged(receipt.id.acknowledged);
  proto.set_ops_done(receipt.ops_done);
  for (const auto& [ops_done, hash_slots] : receipt.progress) {
    storage::Receipt::Reach& reach = *proto.add_reaches();
    reach.set_ops_done(ops_done);
    reach.set_slots(HashSlotsToBytes(hash_slots));
  }
  for (const auto& [op, outputs] : receipt.results) {
    storage::Receipt::Result& result = *proto.add_results();
    result.set_op(op);
    // Not attached, so that a backup can leave receipts out by editing the header alone.
    for (const Value& value : outputs) {
      status_.Update(ToProto(value, v1::PACKED, allocator_, *result.add_outputs(), attachments_));
    }
  }
}

absl::StatusOr<std::vector<absl::string_view>> RecordBuilder::Finish() {
  TY_RETURN_IF_ERROR(status_);
  std::vector<absl::string_view> pieces(1);
  for (const Tensor& attachment : attachments_) {
    header_.add_attachment_sizes(attachment.size());
    pieces.emplace_back(reinterpret_cast<const char*>(attachment.data()), attachment.size());
  }
  if (header_.ByteSizeLong() > kMaxHeaderBytes) {
    return absl::ResourceExhaustedError("this changes more resources than one record can name");
  }
  pieces.front() = header_bytes_ = Serialize(header_);
  return pieces;
}

absl::Status RecordBuilder::WriteTo(storage::ByteSink& sink) {
  TY_ASSIGN_OR_RETURN(const std::vector<absl::string_view> pieces, Finish());
  for (const absl::string_view piece : pieces) TY_RETURN_IF_ERROR(sink.Write(piece));
  return absl::OkStatus();
}

absl::StatusOr<std::string> RecordBuilder::ToString() {
  TY_ASSIGN_OR_RETURN(const std::vector<absl::string_view> pieces, Finish());
  return absl::StrJoin(pieces, "");
}

storage::StreamPosition ToProto(const StreamPosition& position, Durability by_default) {
  storage::StreamPosition proto;
  proto.set_history(position.history);
  proto.set_sequence(position.sequence);
  proto.set_term(position.term);
  proto.set_last_write(position.last_write);
  proto.set_default_is_memory(by_default == Durability::kMemory);
  return proto;
}

StreamPosition FromProto(const storage::StreamPosition& proto, Durability by_default) {
  const bool stores_alike = proto.default_is_memory() == (by_default == Durability::kMemory);
  return {stores_alike ? proto.history() : 0, proto.sequence(), proto.term(), proto.last_write()};
}

std::string EncodePosition(const StreamPosition& position, Durability by_default) {
  storage::Record header;
  *header.mutable_stream() = ToProto(position, by_default);
  return Serialize(header);
}

absl::StatusOr<Record> Record::ReadHeader(storage::ByteSource& source, const Allocator& allocator) {
  uint32_t length = 0;
  TY_RETURN_IF_ERROR(source.Read(&length, sizeof(length)));
  if (length > kMaxHeaderBytes) return absl::DataLossError("a record's header is too long");
  Record record{.bytes = int64_t{sizeof(length)} + length};
  TY_ASSIGN_OR_RETURN(record.memory, allocator.Reserve(length * kHeaderExpansion));
  std::string message(length, '\0');
  TY_RETURN_IF_ERROR(source.Read(message.data(), length));
  if (!record.header.ParseFromString(message)) {
    return absl::DataLossError("a record's header cannot be parsed");
  }
  return record;
}

absl::StatusOr<Record> Record::Read(storage::ByteSource& source, const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(Record record, ReadHeader(source, allocator));
  const int64_t overhead = record.header.attachment_sizes_size() * kAttachmentOverheadBytes;
  // A large header is mostly the outputs in its receipts, which parsing does not expand. Measuring
  // is slower than estimating, so only such a header is measured.
  const int64_t header_bytes = record.bytes > kMaxEstimatedHeaderBytes
                                   ? 2 * static_cast<int64_t>(record.header.SpaceUsedLong())
                                   : record.bytes * kHeaderExpansion;
  record.memory = {};
  TY_ASSIGN_OR_RETURN(record.memory, allocator.Reserve(header_bytes + overhead));
  for (const int64_t size : record.header.attachment_sizes()) {
    TY_ASSIGN_OR_RETURN(Tensor attachment, Tensor::Allocate(DType::kUint8, {size}, allocator));
    TY_RETURN_IF_ERROR(source.Read(attachment.mutable_data(), size));
    record.attachments.push_back(std::move(attachment));
    record.bytes += size;
  }
  return record;
}

absl::Status Record::Forward(storage::ByteSource& source, storage::ByteSink& sink) const {
  TY_RETURN_IF_ERROR(sink.Write(Serialize(header)));
  std::string buffer;
  for (int64_t left : header.attachment_sizes()) {
    for (; left > 0; left -= std::ssize(buffer)) {
      buffer.resize(std::min<size_t>(left, storage::ByteSink::kChunkBytes));
      TY_RETURN_IF_ERROR(source.Read(buffer.data(), buffer.size()));
      TY_RETURN_IF_ERROR(sink.Write(buffer));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Encoded> Record::Take(const storage::Encoded& proto, const Allocator& allocator) {
  Encoded encoded = {proto.type()};
  for (const v1::Tensor& tensor : proto.tensors()) {
    if (!tensor.has_attachment()) return absl::DataLossError("a record's tensor is not attached");
    TY_ASSIGN_OR_RETURN(encoded.tensors.emplace_back(), FromProto(tensor, attachments, allocator));
    attachments[tensor.attachment()] = Tensor();
  }
  return encoded;
}

absl::StatusOr<Receipt> FromProto(const storage::Receipt& proto, const Allocator& allocator) {
  Receipt receipt = {{proto.client(), proto.sequence(), proto.acknowledged()}, proto.ops_done()};
  for (const storage::Receipt::Result& result : proto.results()) {
    Outputs& outputs = receipt.results.emplace_back(Receipt::Result{result.op()}).outputs;
    for (const v1::Value& value : result.outputs()) {
      TY_ASSIGN_OR_RETURN(outputs.emplace_back(), FromProto(value, {}, allocator));
    }
  }
  for (const storage::Receipt::Reach& reach : proto.reaches()) {
    TY_ASSIGN_OR_RETURN(const HashSlotSet hash_slots, HashSlotsFromBytes(reach.slots()));
    receipt.progress.push_back({reach.ops_done(), hash_slots});
  }
  return receipt;
}

void NoteForgotten(const RequestLedger::Contents& ledger, storage::Start& start) {
  if (ledger.forgotten_ago)
    start.set_forgotten_micros_ago(*ledger.forgotten_ago / std::chrono::microseconds(1));
}

absl::Status AddReceipts(const storage::Record& header, const Allocator& allocator,
                         RequestLedger& ledger) {
  if (header.start().has_forgotten_micros_ago())
    ledger.NoteForgotten(std::chrono::microseconds(header.start().forgotten_micros_ago()));
  for (const storage::Receipt& proto : header.receipts()) {
    TY_ASSIGN_OR_RETURN(const Receipt receipt, FromProto(proto, allocator));
    ledger.Add(receipt);
  }
  return absl::OkStatus();
}

}  // namespace tensoryard
