#include "server/cluster/routing/surveys.h"

#include "resources/replication/shard_contents.h"
#include "wire/conversion.h"

namespace tensoryard::cluster {
namespace {

auto NameOf(const Handle& handle) { return std::tuple(handle.container, handle.name, handle.kind); }

bool IsSharded(const ResourceInfo& info) { return info.spec.contains("sharded"); }

// Converts a shard's description of a resource, and adds the shard's name to its `state`.
absl::StatusOr<ResourceInfo> Located(const v1::ResourceInfo& proto, const std::string& shard) {
  TY_ASSIGN_OR_RETURN(ResourceInfo info, FromProto(proto));
  if (IsSharded(info)) {
    info.state.insert({{"shards", StringList{shard}}, {"shard_sizes", IntList{info.size}}});
  } else {
    info.state.insert({{"shard", shard}, {"slot", int64_t{HashSlotOfName(info.handle)}}});
  }
  return info;
}

void AddPiece(const ResourceInfo& piece, ResourceInfo& table) {
  // A sharded table and a whole one have just replaced each other.
  if (!IsSharded(piece) || !IsSharded(table)) return;
  table.size += piece.size;
  auto& shards = std::get<StringList>(table.state.at("shards"));
  auto& sizes = std::get<IntList>(table.state.at("shard_sizes"));
  const std::string& shard = std::get<StringList>(piece.state.at("shards")).front();
  const auto place = std::ranges::lower_bound(shards, shard) - shards.begin();
  // A shard that has just been handed hash slots is asked twice.
  if (place < std::ssize(shards) && shards[place] == shard) {
    sizes[place] += piece.size;
    return;
  }
  shards.insert(shards.begin() + place, shard);
  sizes.insert(sizes.begin() + place, piece.size);
  table.bytes += piece.bytes;
  for (const char* counter : {"hits", "misses", "evicted", "expired", "capped_bytes"}) {
    if (table.state.contains(counter) && piece.state.contains(counter))
      std::get<int64_t>(table.state.at(counter)) += std::get<int64_t>(piece.state.at(counter));
  }
}

peer::Survey SurveyFor(const Access& access, size_t limit) {
  peer::Survey survey;
  for (const Grant& grant : access.grants()) survey.add_readable(grant.pattern);
  survey.set_limit(limit);
  return survey;
}

}  // namespace

absl::StatusOr<std::vector<Surveys::Reply>> Surveys::Ask(const peer::Survey& survey,
                                                         const HashSlotSet& hash_slots) {
  std::vector<Reply> replies;
  if (!context_.directory.view()->is_assigned()) {
    TY_ASSIGN_OR_RETURN(const ViewPtr view, context_.shards.AwaitLatestView());
    if (!view->is_assigned()) return replies;
  }
  // Allow enough time for a failover, but no more: the call occupies a worker thread, which cannot
  // tell whether its client is still there.
  const absl::Status status = context_.shards.AskAndWait<peer::Survey, peer::SurveyReply>(
      "Survey", hash_slots,
      [&](const ShardCaller::Part& part, peer::Survey& sent) {
        (sent = survey).set_slots(HashSlotsToBytes(part.hash_slots));
      },
      [&](const ShardCaller::Part& part, peer::SurveyReply& reply) {
        replies.push_back({part, std::move(reply)});
      },
      std::make_shared<Cancellation>(Now() + 3 * context_.settings().lease()));
  if (absl::IsDeadlineExceeded(status)) return absl::UnavailableError(status.message());
  TY_RETURN_IF_ERROR(status);
  return replies;
}

absl::StatusOr<Surveys::Pieces> Surveys::FindPieces(const Handle& table) {
  peer::Survey survey;
  ToProto(table, *survey.mutable_piece());
  TY_ASSIGN_OR_RETURN(const std::vector<Reply> replies, Ask(survey, AllHashSlots()));
  Pieces pieces = {.lacking = AllHashSlots()};
  for (const auto& [part, message] : replies) {
    if (message.resources().empty()) continue;
    TY_ASSIGN_OR_RETURN(pieces.infos.emplace_back(), Located(message.resources(0), part.shard));
    pieces.definition = message.definition();
    pieces.lacking &= ~part.hash_slots;
  }
  return pieces;
}

absl::StatusOr<ResourceInfo> Surveys::Describe(const Handle& handle) {
  peer::Survey survey;
  ToProto(handle, *survey.mutable_resource());
  TY_ASSIGN_OR_RETURN(const std::vector<Reply> replies,
                      Ask(survey, OneHashSlot(HashSlotOfName(handle))));
  if (replies.empty() || replies[0].message.resources().empty()) {
    TY_RETURN_IF_ERROR(context_.manager.FindEntry(handle).status());
    return Error(absl::StatusCode::kNotFound, "%s does not exist", handle.ToString());
  }
  TY_ASSIGN_OR_RETURN(ResourceInfo info,
                      Located(replies[0].message.resources(0), replies[0].part.shard));
  if (!IsSharded(info)) return info;
  TY_ASSIGN_OR_RETURN(Pieces pieces, FindPieces(info.handle));
  if (pieces.lacking.any()) {
    return Error(
        absl::StatusCode::kNotFound,
        "%s is not on every shard: it has just been deleted, or a shard has restarted and lost it "
        "at the durability memory. Creating it again gives that shard an empty part",
        info.handle.ToString());
  }
  for (const ResourceInfo& piece : absl::MakeSpan(pieces.infos).subspan(1))
    AddPiece(piece, pieces.infos[0]);
  return pieces.infos[0];
}

absl::StatusOr<std::vector<ResourceInfo>> Surveys::ListResources(const Access& access,
                                                                 const std::string& container,
                                                                 const Handle& after,
                                                                 size_t limit) {
  peer::Survey survey = SurveyFor(access, limit);
  survey.set_container(container);
  ToProto(after, *survey.mutable_resources_after());
  std::vector<ResourceInfo> listed;
  while (true) {
    TY_ASSIGN_OR_RETURN(const std::vector<Reply> replies, Ask(survey, AllHashSlots()));
    std::map<decltype(NameOf(after)), ResourceInfo> found;
    std::optional<Handle> cut;  // Beyond this name, some shard may have more.
    for (const auto& [part, message] : replies) {
      const Handle last = FromProto(message.cut());
      if (message.has_cut() && (!cut || NameOf(last) < NameOf(*cut))) cut = last;
      for (const v1::ResourceInfo& proto : message.resources()) {
        TY_ASSIGN_OR_RETURN(const ResourceInfo info, Located(proto, part.shard));
        if (const auto [place, is_new] = found.emplace(NameOf(info.handle), info); !is_new)
          AddPiece(info, place->second);
      }
    }
    for (auto& [name, info] : found) {
      if (listed.size() < limit && (!cut || name <= NameOf(*cut)))
        listed.push_back(std::move(info));
    }
    if (!cut || listed.size() == limit) return listed;
    ToProto(*cut, *survey.mutable_resources_after());
  }
}

absl::StatusOr<ContainerInfo> Surveys::DescribeContainer(const std::string& container) {
  peer::Survey survey;
  survey.set_container(container);
  TY_ASSIGN_OR_RETURN(const std::vector<Reply> replies, Ask(survey, AllHashSlots()));
  ContainerInfo total = {container, 0, 0, context_.manager.catalog().default_durability()};
  for (const auto& [part, message] : replies) {
    for (const v1::ContainerInfo& proto : message.containers()) {
      const ContainerInfo info = FromProto(proto);
      total = {container, total.resource_count + info.resource_count, total.bytes + info.bytes,
               info.durability, info.has_own_durability};
    }
  }
  return total;
}

absl::StatusOr<std::vector<ContainerInfo>> Surveys::ListContainers(const Access& access,
                                                                   const std::string& after,
                                                                   size_t limit) {
  peer::Survey survey = SurveyFor(access, limit);
  survey.set_containers_after(after);
  TY_ASSIGN_OR_RETURN(const std::vector<Reply> replies, Ask(survey, AllHashSlots()));
  std::map<std::string, ContainerInfo> found;
  for (const auto& [part, message] : replies) {
    for (const v1::ContainerInfo& proto : message.containers()) {
      const auto [place, is_new] = found.emplace(proto.name(), FromProto(proto));
      if (is_new) continue;
      place->second.resource_count += proto.resource_count();
      place->second.bytes += proto.bytes();
    }
  }
  std::vector<ContainerInfo> listed;
  for (const auto& [name, info] : found) {
    if (listed.size() < limit) listed.push_back(info);
  }
  return listed;
}

absl::Status Surveys::Answer(const peer::Survey& survey, peer::SurveyReply& reply) const {
  const ResourceManager& manager = context_.manager;
  TY_ASSIGN_OR_RETURN(const HashSlotSet hash_slots, HashSlotsFromBytes(survey.slots()));
  const bool is_of_one = survey.has_resource() || survey.has_piece();
  const Handle handle = FromProto(survey.has_piece() ? survey.piece() : survey.resource());
  Admission::Claim claim = {.hash_slots = hash_slots, .container = survey.container()};
  if (is_of_one) {
    claim.container = ContainerOrDefault(handle.container);
    claim.name = handle.name;
  }
  TY_ASSIGN_OR_RETURN(const Admission::PermitPtr permit, context_.admission.Enter(claim));
  std::vector<Grant> grants;
  for (const std::string& pattern : survey.readable()) grants.push_back({Right::kRead, pattern});
  const Access access("", "", {std::move(grants)});
  const auto add = [&](const EntryPtr& entry) {
    if (const auto info = entry != nullptr ? DescribeIn(*entry, hash_slots) : std::nullopt)
      ToProto(*info, *reply.add_resources());
  };

  absl::Status status;
  if (survey.has_resource()) {
    const absl::StatusOr<EntryPtr> entry = manager.FindEntry(handle);
    status = entry.status();
    add(entry.value_or(nullptr));
  } else if (survey.has_piece()) {
    const EntryPtr piece = FindPiece(manager, handle);
    add(piece);
    if (piece != nullptr) {
      TY_ASSIGN_OR_RETURN(*reply.mutable_definition(), EncodeDefinition(*piece, manager.budget()));
    }
  } else if (survey.has_resources_after()) {
    const std::vector<EntryPtr> entries = manager.ListEntries(
        access, survey.container(), FromProto(survey.resources_after()), survey.limit());
    std::ranges::for_each(entries, add);
    if (!entries.empty() && entries.size() >= survey.limit())
      ToProto(entries.back()->handle, *reply.mutable_cut());
  } else if (survey.has_containers_after()) {
    for (const ContainerInfo& info :
         manager.ListContainers(access, survey.containers_after(), survey.limit()))
      ToProto(DescribeIn(manager, info.name, hash_slots), *reply.add_containers());
  } else {
    ToProto(DescribeIn(manager, survey.container(), hash_slots), *reply.add_containers());
  }
  TY_RETURN_IF_ERROR(permit->Check(status));
  return status;
}

}  // namespace tensoryard::cluster
