// An input is a series of records, as a backup or the journal holds them. It gets its checksums
// here, since no mutation would pass them.
#include <filesystem>

#include "base/await.h"
#include "resources/durability/backup.h"
#include "resources/durability/record.h"
#include "resources/durability/store.h"
#include "storage/backup_file.h"
#include "storage/byte_stream.h"
#include "tests/fuzz/mutator.h"
#include "tests/fuzz/yard.h"

namespace tensoryard::fuzz {
namespace {

// As many as can be read.
std::vector<Record> Split(absl::string_view input) {
  static MemoryBudget budget(32 << 20);
  storage::FunctionSource source(input);
  std::vector<Record> records;
  while (true) {
    absl::StatusOr<Record> record = Record::Read(source, {.budget = &budget});
    if (!record.ok()) return records;
    records.push_back(*std::move(record));
  }
}

std::string Serialize(const Record& record) {
  const uint32_t length = record.header.ByteSizeLong();
  std::string bytes(reinterpret_cast<const char*>(&length), sizeof(length));
  bytes += record.header.SerializeAsString();
  for (const Tensor& each : record.attachments)
    bytes.append(reinterpret_cast<const char*>(each.data()), each.size());
  return bytes;
}

void MutateAttachment(Mutator& mutator, Tensor& attachment) {
  v1::Tensor wrapped;
  wrapped.set_data(attachment.data(), attachment.size());
  mutator.Mutate(wrapped);
  std::copy_n(wrapped.data().data(), std::min<size_t>(wrapped.data().size(), attachment.size()),
              reinterpret_cast<char*>(attachment.mutable_data()));
}

// Gives whether it was taken, and then has the resources store themselves again.
bool Restore(absl::string_view file) {
  Yard yard;
  storage::FunctionSource source(file);
  const auto accept = [](const auto&...) { return absl::OkStatus(); };
  if (!RestoreBackup(yard.manager(), {*Access::Unrestricted(), "box"}, source, accept).ok())
    return false;
  for (const EntryPtr& entry : yard.manager().catalog().SharedEntries("box")) {
    Describe(*entry);
    const Resource::PageReader next_page = entry->resource->StartDump().next_page;
    while (next_page(4096, {}).value()) continue;
  }
  return true;
}

void RecoverFrom(const std::vector<Record>& records) {
  const std::string path = ScratchFolder() + "/data";
  std::filesystem::remove_all(path);
  {
    Yard yard;
    const auto folder = storage::DataFolder::Open(path, /*create=*/true).value();
    storage::Database database(folder->database_path());
    storage::JournalFiles files(*folder, database);
    const storage::DiskRoom room(*folder, /*capacity=*/0);
    Recover(*folder, database, files, yard.manager()).value();
    const auto journal = storage::Journal::Start(*folder, database, files, room, 0, 0).value();
    for (const Record& record : records) {
      const std::string bytes = Serialize(record);
      Await<absl::StatusOr<uint64_t>>([&](const auto& done) {
        journal->Append({.pieces = {bytes}, .done = done});
      }).value();
    }
  }
  Store::Verify(path).IgnoreError();
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  Mutator mutator(seed);
  std::string bytes(AsText(data, size));
  std::vector<Record> records = Split(bytes);
  if (records.empty() || mutator.Below(10) == 0) {
    Mutator::Mutate(bytes);
    return Mutator::Deliver(bytes, data, size, max_size);
  }
  Record& chosen = records[mutator.Below(records.size())];
  if (!chosen.attachments.empty() && mutator.Below(2) == 0) {
    MutateAttachment(mutator, chosen.attachments[mutator.Below(chosen.attachments.size())]);
  } else if (mutator.Below(8) == 0) {
    std::swap(chosen, records[mutator.Below(records.size())]);
  } else {
    mutator.Mutate(chosen.header);
  }
  bytes.clear();
  for (const Record& record : records) bytes += Serialize(record);
  return Mutator::Deliver(bytes, data, size, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string file;
  storage::BackupWriter writer([&](const std::string& bytes) {
    file += bytes;
    return absl::OkStatus();
  });
  writer.Write(AsText(data, size)).IgnoreError();
  writer.Close().IgnoreError();
  // As a file whose header is followed by anything.
  const std::string unframed =
      file.substr(0, file.find('\n') + 5) + std::string(AsText(data, size));
  storage::FunctionSource source(unframed);
  storage::BackupReader(source).Skip().IgnoreError();
  // Recovery trusts the sizes in its checksummed files, so it gets what fits the memory limit.
  if (Restore(file) && std::hash<std::string>()(file) % 8 == 0)
    RecoverFrom(Split(AsText(data, size)));
  return 0;
}

}  // namespace tensoryard::fuzz
