#include "server/cluster/replication/snapshot_copies.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "storage/backup_file.h"

namespace tensoryard::cluster {
namespace {

using SnapshotPart = storage::SnapshotFiles::Part;

absl::StatusOr<std::unique_ptr<storage::ByteSource>> OpenPartAt(const Context& context,
                                                                const state::Member& member,
                                                                SnapshotPart part) {
  TY_ASSIGN_OR_RETURN(
      const std::shared_ptr<PeerStream> stream,
      context.shards.OpenStream(member, "ReadSnapshot", kLongestOutage, absl::OkStatus));
  peer::SnapshotPart request;
  request.set_snapshot(part.snapshot);
  request.set_part(part.number);
  TY_RETURN_IF_ERROR(stream->Send(request));
  auto source = std::make_unique<storage::FunctionSource>(
      [stream, reply = peer::TaskReply()]() mutable -> absl::StatusOr<absl::string_view> {
        TY_ASSIGN_OR_RETURN(const bool came, stream->Receive(reply));
        return came ? reply.data() : absl::string_view();
      });
  TY_RETURN_IF_ERROR(source->AtEnd().status());  // Finds out whether the daemon has the file.
  return source;
}

// Copies the file, and checks it on the way.
absl::Status FetchPart(const Context& context, SnapshotPart part,
                       const std::function<absl::Status()>& on_progress) {
  const storage::SnapshotFiles& files = context.store.snapshot_files();
  if (files.Has(part)) return absl::OkStatus();
  TY_ASSIGN_OR_RETURN(const auto original, OpenSnapshotPart(context, part));
  TY_ASSIGN_OR_RETURN(const auto copy, files.Create());
  storage::FunctionSource copied([&]() -> absl::StatusOr<absl::string_view> {
    TY_ASSIGN_OR_RETURN(const absl::string_view bytes, original->ReadSome());
    TY_RETURN_IF_ERROR(copy->Append(bytes));
    TY_RETURN_IF_ERROR(on_progress());
    return bytes;
  });
  TY_RETURN_IF_ERROR(storage::BackupReader(copied).Skip());
  return copy->Publish(part);
}

}  // namespace

absl::StatusOr<std::unique_ptr<storage::ByteSource>> OpenSnapshotPart(const Context& context,
                                                                      SnapshotPart part) {
  if (context.store.snapshot_files().Has(part)) return context.store.snapshot_files().Open(part);
  absl::Status failure;
  const ViewPtr view = context.directory.view();
  for (const auto& [id, member] : view->members) {
    if (id == context.directory.self().id()) continue;
    auto source = OpenPartAt(context, member, part);
    if (source.ok()) return source;
    if (!absl::IsNotFound(source.status())) failure.Update(source.status());
  }
  TY_RETURN_IF_ERROR(failure);
  // The daemons of a shard without a primary are probably restarting.
  if (std::ranges::count(view->owners, nullptr, &View::Owner::primary) > 0)
    return absl::UnavailableError("a shard that may have the snapshot is not serving");
  return Error(absl::StatusCode::kNotFound, "no running daemon has snapshots/%016x-%d",
               part.snapshot, part.number);
}

absl::Status FetchMissingSnapshotParts(const Context& context) {
  const ViewPtr view = context.directory.view();
  const HashSlotSet kept = view->HashSlotsOf(context.shard()) | view->PlannedFor(context.shard());
  absl::Status status;
  for (const storage::Snapshot& snapshot : view->generation.snapshots().snapshots()) {
    for (uint32_t number = 0; std::cmp_less(number, snapshot.parts_size()); ++number) {
      if (!kept[snapshot.parts(static_cast<int>(number)) % kHashSlotCount]) continue;
      status.Update(Annotate(FetchPart(context, {snapshot.id(), number}, absl::OkStatus),
                             "snapshot " + Quote(snapshot.info().name())));
    }
  }
  return status;
}

absl::Status ServeReadSnapshot(const Context& context, const peer::SnapshotPart& part,
                               BlockingCall& call) {
  TY_ASSIGN_OR_RETURN(const auto file,
                      context.store.snapshot_files().Open({part.snapshot(), part.part()}));
  peer::TaskReply reply;
  storage::FunctionSink sink([&](absl::string_view bytes) {
    reply.set_data(bytes.data(), bytes.size());
    return call.Write(reply);
  });
  TY_RETURN_IF_ERROR(file->CopyTo(sink));
  return sink.Close();
}

absl::Status ServeFetchSnapshot(const Context& context, const peer::SnapshotPart& part,
                                BlockingCall& call) {
  // A daemon whose view lacks the snapshot would remove the file again.
  TY_RETURN_IF_ERROR(context.directory.ViewFrom(part.revision()).status());
  return FetchPart(context, {part.snapshot(), part.part()},
                   [&] { return call.Write(peer::TaskReply()); });
}

}  // namespace tensoryard::cluster
