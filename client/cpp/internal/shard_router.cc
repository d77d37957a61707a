#include "client/cpp/internal/shard_router.h"

#include <algorithm>
#include <list>

#include "tensor/status.h"

namespace tensoryard::client {
namespace {

constexpr size_t kMaxTables = 100'000;

auto KeyOf(const Handle& handle) {
  return std::tuple(handle.container, handle.name,
                    handle.scope != 0 ? handle.scope : handle.incarnation);
}

// Returns the hash slots of the resources that `ops` name. Returns nullopt if any op names no
// resource, names a private one, or uses another op's output.
std::optional<HashSlotSet> HashSlotsOfNames(absl::Span<const Op> ops) {
  HashSlotSet hash_slots;
  for (const Op& op : ops) {
    bool names_any = false;
    for (const auto& [name, input] : op.inputs) {
      const auto* handle = std::get_if<Handle>(&input);
      if (std::holds_alternative<OutputRef>(input) || (handle != nullptr && handle->scope != 0))
        return std::nullopt;
      if (handle != nullptr) hash_slots.set(HashSlotOfName(*handle));
      names_any |= handle != nullptr;
    }
    if (!names_any) return std::nullopt;
  }
  return hash_slots;
}

// One shard's share of a request.
struct Part {
  Part(DaemonConnection& daemon, std::vector<Op> given)
      : daemon(daemon), ops(std::move(given)), request(ops, 0) {}

  DaemonConnection& daemon;
  const std::vector<Op> ops;
  Request request;
  grpc::ByteBuffer bytes;
  std::unique_ptr<Stream> stream;
};

// Sends every part before waiting for any reply, so that the shards work in parallel.
absl::Status ExchangeAll(std::list<Part>& parts, absl::Time deadline) {
  const auto blame = [](Part& part, const absl::Status& status) {
    if (absl::IsUnavailable(status)) part.daemon.is_dropped = true;
    return status;
  };
  for (Part& part : parts) {
    part.stream = part.daemon.streams().Borrow(part.request.needs_grpc(), deadline);
    TY_RETURN_IF_ERROR(blame(part, part.stream->Send(part.bytes, deadline)));
  }
  for (Part& part : parts) {
    TY_RETURN_IF_ERROR(blame(part, part.request.AwaitReply(*part.stream, deadline)));
    part.daemon.streams().Return(std::move(part.stream));
  }
  return absl::OkStatus();
}

// Joins the shards' outputs into `whole`, up to the first op that failed on any shard.
absl::Status Join(absl::Span<const KeyedOp> ops, absl::Span<const HashSlotSet> hash_slots,
                  const std::list<Part>& parts, Request& whole) {
  const Request& shortest =
      std::ranges::min_element(parts, {}, [](const Part& part) {
        return std::pair(!absl::IsUnavailable(part.request.status), part.request.outputs.size());
      })->request;
  whole.status = shortest.status;
  whole.outputs.clear();
  for (size_t op = 0; op < shortest.outputs.size() && !absl::IsUnavailable(whole.status); ++op) {
    Outputs& outputs = whole.outputs.emplace_back();
    if (shortest.outputs[op].empty()) continue;
    std::vector<Tensor> tensors;
    for (const Part& part : parts)
      tensors.push_back(std::get<Tensor>(part.request.outputs.at(op).at(0)));
    TY_ASSIGN_OR_RETURN(outputs.emplace_back(), ops.at(op).Join(hash_slots, tensors));
  }
  return absl::OkStatus();
}

}  // namespace

void ShardRouter::NoteTable(const ResourceInfo& info) {
  if (!info.spec.contains("sharded")) return;
  const std::lock_guard lock(mu_);
  // Forgetting a table is safe: the home daemon then splits the ops on it.
  if (sharded_.size() >= kMaxTables) sharded_.clear();
  sharded_[KeyOf(info.handle)] = {std::get<PartialShape>(info.spec.at("key_shape")).dims,
                                  std::get<PartialShape>(info.spec.at("value_shape")).dims,
                                  std::get<DType>(info.spec.at("value_dtype"))};
}

const SplitRules* ShardRouter::Rules(absl::Time deadline) {
  const absl::Time now = absl::Now();
  {
    const std::lock_guard lock(mu_);
    if (rules_) return &*rules_;
    if (now < next_rules_attempt_) return nullptr;
    next_rules_attempt_ = now + absl::Seconds(5);
  }
  // Without the rules, the home daemon splits the ops. So a silent one gets only a moment.
  const absl::StatusOr<v1::ListOpsResponse> ops =
      cluster_map_.home()->AskForOps(now + std::min((deadline - now) / 2, absl::Seconds(1)));
  if (!ops.ok()) return nullptr;
  const std::lock_guard lock(mu_);
  if (!rules_) rules_ = SplitRulesOf(*ops);
  return &*rules_;
}

std::vector<KeyedOp> ShardRouter::AsKeyed(absl::Span<const Op> ops, absl::Time deadline) {
  std::vector<KeyedOp> keyed;
  for (const Op& op : ops) {
    const Handle* table = op.is_in_transaction ? nullptr : KeyedOp::TableOf(op);
    std::unique_lock lock(mu_);
    const auto found = table != nullptr ? sharded_.find(KeyOf(*table)) : sharded_.end();
    if (found == sharded_.end()) return {};
    const KeyedOp::Layout layout = found->second;
    lock.unlock();
    const SplitRules* rules = Rules(deadline);
    if (rules == nullptr || !rules->contains(op.name)) return {};
    std::optional<KeyedOp> one = KeyedOp::Of(op, rules->at(op.name), layout);
    if (!one) return {};
    keyed.push_back(*std::move(one));
  }
  return keyed;
}

std::optional<absl::Status> ShardRouter::TryDirect(Request& request, absl::Time deadline,
                                                   absl::Duration grace) {
  if (request.proto.scope() != 0) return std::nullopt;
  const std::vector<KeyedOp> keyed = AsKeyed(request.ops, deadline);
  HashSlotSet wanted =
      keyed.empty() ? HashSlotsOfNames(request.ops).value_or(HashSlotSet()) : HashSlotSet();
  for (const KeyedOp& op : keyed) wanted |= op.hash_slots();
  if (wanted.none()) return std::nullopt;
  const std::shared_ptr<const Routes> map = cluster_map_.RoutesFor(wanted, deadline);
  // Go direct only once for each revision of the map: a shard that refused the request would refuse
  // it again.
  if (std::exchange(request.revision, map->revision) == map->revision || map->IsCutOffFrom(wanted))
    return std::nullopt;

  std::list<Part> parts;
  std::vector<HashSlotSet> hash_slots;
  const auto send = [&]() -> absl::Status {
    int64_t bytes = 0;
    for (const Routes::Shard& shard : map->shards) {
      if ((shard.hash_slots & wanted).none()) continue;
      std::vector<Op> ops;
      if (keyed.empty()) ops.assign(request.ops.begin(), request.ops.end());
      for (const KeyedOp& op : keyed) {
        TY_ASSIGN_OR_RETURN(ops.emplace_back(), op.PartFor(shard.hash_slots));
      }
      Part& part = parts.emplace_back(*shard.primary, std::move(ops));
      v1::ExecuteRequest& proto = part.request.proto;
      *proto.mutable_id() = request.proto.id();
      proto.set_waited_micros(request.proto.waited_micros());
      keyed.empty() ? proto.set_direct(true) : proto.set_slots(HashSlotsToBytes(shard.hash_slots));
      TY_RETURN_IF_ERROR(part.request.Encode(deadline, max_message_bytes_, part.bytes));
      bytes += part.bytes.Length();
      hash_slots.push_back(shard.hash_slots);
    }
    // Check the size of the unsplit request too. A retry may send it whole through one daemon, and
    // success must not depend on the route.
    if (grpc::ByteBuffer whole; bytes > max_message_bytes_)
      TY_RETURN_IF_ERROR(request.Encode(deadline, max_message_bytes_, whole));
    TY_RETURN_IF_ERROR(ExchangeAll(parts, deadline + grace));
    if (!keyed.empty()) return Join(keyed, hash_slots, parts, request);
    request.outputs = std::move(parts.front().request.outputs);
    request.status = parts.front().request.status;
    return absl::OkStatus();
  };
  const auto has_any = [&](const Routes::Shard& shard) {
    return (shard.hash_slots & wanted).any();
  };
  const auto count = std::ranges::count_if(map->shards, has_any);
  return count == 0 || (keyed.empty() && count > 1) ? std::nullopt : std::optional(send());
}

}  // namespace tensoryard::client
