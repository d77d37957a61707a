#include "client/cpp/roster.h"

#include <algorithm>
#include <list>

#include "absl/time/clock.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

// A call that has waited for a second has its daemon asked whether it is still there. With this it
// stays below the default lease, and is on its way again by the time a standby has taken over.
constexpr absl::Duration kSignOfLife = absl::Seconds(3);
constexpr absl::Duration kFirstContact = absl::Milliseconds(500);
// Between attempts at a primary that this process cannot reach, as from outside Kubernetes.
constexpr absl::Duration kLongestShun = absl::Seconds(30);
constexpr absl::Duration kViewLag = absl::Milliseconds(250);  // Of a daemon's map behind etcd's.
// So that it has heard of a new standby by the time that it needs one.
constexpr absl::Duration kMapLife = absl::Seconds(3);
constexpr size_t kMaxTables = 100'000;

bool HasPrimary(const v1::ShardInfo& shard) {
  return !shard.daemons().empty() && shard.daemons(0).role() == v1::DaemonInfo::PRIMARY;
}

auto KeyOf(const Handle& handle) {
  return std::tuple(handle.container, handle.name,
                    handle.scope != 0 ? handle.scope : handle.incarnation);
}

// None unless every op names shared resources, and takes nothing from another.
std::optional<SlotSet> SlotsOfNames(absl::Span<const Op> ops) {
  SlotSet slots;
  for (const Op& op : ops) {
    bool names_any = false;
    for (const auto& [name, input] : op.inputs) {
      const auto* handle = std::get_if<Handle>(&input);
      if (std::holds_alternative<OutputRef>(input) || (handle != nullptr && handle->scope != 0))
        return std::nullopt;
      if (handle != nullptr) slots.set(SlotOfName(*handle));
      names_any |= handle != nullptr;
    }
    if (!names_any) return std::nullopt;
  }
  return slots;
}

// One shard's share of a request.
struct Part {
  Part(Link& link, std::vector<Op> given) : link(link), ops(std::move(given)), request(ops, 0) {}

  Link& link;
  const std::vector<Op> ops;
  Request request;
  grpc::ByteBuffer bytes;
  std::unique_ptr<Call> stream;
};

// Sends all before it waits for any.
absl::Status ExchangeAll(std::list<Part>& parts, absl::Time deadline) {
  const auto blame = [](Part& part, const absl::Status& status) {
    if (absl::IsUnavailable(status)) part.link.is_dropped = true;
    return status;
  };
  for (Part& part : parts) {
    part.stream = part.link.BorrowStream();
    TY_RETURN_IF_ERROR(
        blame(part, part.stream->Send(part.bytes, /*last=*/false, deadline).status()));
  }
  for (Part& part : parts) {
    const absl::StatusOr<bool> replied = part.stream->Receive(deadline, part.bytes);
    TY_RETURN_IF_ERROR(blame(part, replied.value_or(true)
                                       ? replied.status()
                                       : absl::UnavailableError("it has hung up")));
    part.link.ReturnStream(std::move(part.stream));
    TY_RETURN_IF_ERROR(part.request.Read(part.bytes));
  }
  return absl::OkStatus();
}

// Up to the first op that has failed on any shard.
absl::Status Join(absl::Span<const KeyedOp> ops, absl::Span<const SlotSet> slots,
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
    TY_ASSIGN_OR_RETURN(outputs.emplace_back(), ops.at(op).Join(slots, tensors));
  }
  return absl::OkStatus();
}

}  // namespace

Roster::Roster(std::vector<std::string> addresses, Credentials credentials, const LinkPtr& first)
    : given_(std::move(addresses)),
      credentials_(std::move(credentials)),
      max_message_bytes_(first->max_message_bytes()),
      addresses_(given_),
      home_(first) {
  Watch(*first);
}

LinkPtr Roster::home() const {
  const std::lock_guard lock(mu_);
  return home_;
}

std::shared_ptr<const Roster::Routes> Roster::routes() const {
  const std::lock_guard lock(mu_);
  return routes_;
}

void Roster::Watch(Link& link) {
  link.channel().is_worth_waiting = [this, &link] {
    if (link.is_dropped) return false;
    const absl::StatusOr<v1::ClusterInfo> info = link.AskForCluster(absl::Now() + kSignOfLife);
    if (!info.ok()) link.is_dropped = true;
    // It is given up if another has a lease.
    if (info.ok() && !info->problem().empty()) Refresh(absl::Now() + kSignOfLife).IgnoreError();
    return !link.is_dropped;
  };
}

absl::StatusOr<LinkPtr> Roster::Connect(const std::string& address) {
  TY_ASSIGN_OR_RETURN(LinkPtr link, Link::Open(address, credentials_));
  Watch(*link);
  return link;
}

absl::Status Roster::Refresh(absl::Time deadline) {
  const absl::Time asked = absl::Now();
  const std::unique_lock lock(refresh_mu_,
                              absl::ToChronoTime(std::min(deadline, asked + kLongestShun)));
  if (!lock) return absl::UnavailableError("no daemon answers");
  if (refreshed_ > asked) return absl::OkStatus();
  absl::Status status = RefreshLocked(deadline);
  if (!status.ok()) absl::SleepFor(std::min(absl::Milliseconds(100), deadline - absl::Now()));
  return status;
}

void Roster::RefreshIfDue() {
  const std::unique_lock lock(refresh_mu_, std::try_to_lock);
  if (!lock || absl::Now() < next_refresh_) return;
  RefreshLocked(absl::Now() + kSignOfLife).IgnoreError();
}

absl::Status Roster::RefreshLocked(absl::Time deadline) {
  const absl::Time began = absl::Now();
  next_refresh_ = began + (info_.slot_shards().empty() ? absl::ZeroDuration() : kFirstContact);
  const LinkPtr old_home = home();
  std::vector<std::string> candidates = addresses_;
  std::erase(candidates, old_home->address());
  // One that has just been given up on comes last.
  candidates.insert(old_home->is_dropped ? candidates.end() : candidates.begin(),
                    old_home->address());
  absl::Status status = absl::UnavailableError("no daemon answers");
  for (const std::string& address : candidates) {
    if (absl::Now() >= deadline) break;
    const bool is_home = address == old_home->address() && !old_home->is_dropped;
    TY_ASSIGN_OR_RETURN(const LinkPtr link, is_home ? old_home : Connect(address));
    const auto info = link->AskForCluster(
        std::min(deadline, absl::Now() + (is_home ? kSignOfLife : 2 * kFirstContact)));
    if (absl::IsUnauthenticated(info.status())) return info.status();
    if (info.ok() && info->problem().empty()) {
      if (!is_home) old_home->is_dropped = true;
      {
        const std::lock_guard lock(mu_);
        home_ = link;
      }
      Adopt(*info);
      refreshed_ = began;
      return absl::OkStatus();
    }
    if (info.ok())
      status = Error(absl::StatusCode::kFailedPrecondition, "the daemon at %s has no lease: %s",
                     address, info->problem());
    link->is_dropped = !info.ok();
    std::stable_partition(addresses_.begin(), addresses_.end(),
                          [&](const auto& each) { return each != address; });
  }
  return status;
}

void Roster::Adopt(const v1::ClusterInfo& info) {
  if (info.revision() >= info_.revision()) {
    changes_ += !std::ranges::equal(info.slot_shards(), info_.slot_shards()) ||
                !std::ranges::equal(info.shards(), info_.shards(), {}, &v1::ShardInfo::term,
                                    &v1::ShardInfo::term);
    info_ = info;
  }
  std::vector<std::string> members = given_;
  const auto next = std::make_shared<Routes>(Routes{info_.revision()});
  const absl::Time deadline = absl::Now() + kFirstContact;
  for (int place = 0; place < info_.shards_size(); ++place) {
    const v1::ShardInfo& shard = info_.shards(place);
    for (const v1::DaemonInfo& daemon : shard.daemons()) members.push_back(daemon.address());
    if (shard.slot_count() == 0 || info_.slot_shards_size() != kSlotCount) continue;
    Routes::Shard& route = next->shards.emplace_back();
    for (int slot = 0; slot < kSlotCount; ++slot)
      route.slots[slot] = std::cmp_equal(info_.slot_shards(slot), place);
    if (HasPrimary(shard)) route.primary = PrimaryAt(shard.daemons(0).address(), deadline);
  }
  std::erase_if(addresses_, [&](const std::string& address) {
    return std::ranges::count(members, address) == 0;
  });
  for (const std::string& address : members) {
    if (std::ranges::count(addresses_, address) == 0) addresses_.push_back(address);
  }
  const std::lock_guard lock(mu_);
  routes_ = next;
}

LinkPtr Roster::PrimaryAt(const std::string& address, absl::Time deadline) {
  const std::shared_ptr<const Routes> known = routes();
  for (const Routes::Shard& shard : known->shards) {
    if (shard.primary != nullptr && shard.primary->address() == address &&
        !shard.primary->is_dropped)
      return shard.primary;
  }
  const auto shun = shunned_.find(address);
  if (absl::Now() >= deadline || (shun != shunned_.end() && absl::Now() < shun->second.until))
    return nullptr;
  const absl::StatusOr<LinkPtr> link = Connect(address);
  const auto info = link.ok() ? (*link)->AskForCluster(deadline) : link.status();
  // From here, its address may lead to another daemon.
  if (info.ok() && info->address() == address && info->name() == info_.name()) {
    shunned_.erase(address);
    return *link;
  }
  const absl::Duration length =
      std::clamp(2 * shunned_[address].length, kFirstContact, kLongestShun);
  shunned_[address] = {absl::Now() + length, length};
  return nullptr;
}

int64_t Roster::CountChanges(bool looks_again) {
  if (looks_again) {
    absl::SleepFor(kViewLag);
    Refresh(absl::Now() + 2 * kSignOfLife).IgnoreError();
  }
  return changes_;
}

std::string Roster::Trouble() {
  const absl::StatusOr<v1::ClusterInfo> info = home()->AskForCluster(absl::Now() + kViewLag);
  if (!info.ok()) return "";
  if (!info->problem().empty())
    return "the daemon at " + info->address() + " has no lease: " + info->problem();
  for (const v1::ShardInfo& shard : info->shards()) {
    if (shard.slot_count() > 0 && !HasPrimary(shard))
      return "shard " + shard.name() + " has no primary";
  }
  return "";
}

void Roster::NoteTable(const ResourceInfo& info) {
  if (!info.spec.contains("sharded")) return;
  const std::lock_guard lock(mu_);
  if (sharded_.size() >= kMaxTables)
    sharded_.clear();  // A daemon divides what the client does not.
  sharded_[KeyOf(info.handle)] = {std::get<PartialShape>(info.spec.at("key_shape")).dims,
                                  std::get<PartialShape>(info.spec.at("value_shape")).dims};
}

std::vector<KeyedOp> Roster::AsKeyed(absl::Span<const Op> ops) const {
  std::vector<KeyedOp> keyed;
  for (const Op& op : ops) {
    const Handle* table = KeyedOp::TableOf(op);
    std::unique_lock lock(mu_);
    const auto found = table != nullptr ? sharded_.find(KeyOf(*table)) : sharded_.end();
    if (found == sharded_.end()) return {};
    const KeyedOp::Shapes shapes = found->second;
    lock.unlock();
    std::optional<KeyedOp> one = KeyedOp::Of(op, shapes);
    if (!one) return {};
    keyed.push_back(*std::move(one));
  }
  return keyed;
}

std::optional<absl::Status> Roster::TryDirect(Request& request, absl::Time deadline,
                                              absl::Duration grace) {
  if (request.proto.scope() != 0) return std::nullopt;
  const std::vector<KeyedOp> keyed = AsKeyed(request.ops);
  SlotSet wanted = keyed.empty() ? SlotsOfNames(request.ops).value_or(SlotSet()) : SlotSet();
  for (const KeyedOp& op : keyed) wanted |= op.slots();
  if (wanted.none()) return std::nullopt;
  const auto is_cut_off = [&](const Routes::Shard& shard) {
    return (shard.slots & wanted).any() && (shard.primary == nullptr || shard.primary->is_dropped);
  };
  std::shared_ptr<const Routes> map = routes();
  const absl::Time now = absl::Now();
  const bool is_old = now > map->fetched + kMapLife && deadline - now > 2 * kSignOfLife;
  if (is_old || map->shards.empty() || std::ranges::any_of(map->shards, is_cut_off)) {
    RefreshIfDue();
    map = routes();
  }
  // Until the map changes, a daemon that has turned it away would do so again.
  if (std::exchange(request.revision, map->revision) == map->revision ||
      std::ranges::any_of(map->shards, is_cut_off))
    return std::nullopt;

  std::list<Part> parts;
  std::vector<SlotSet> slots;
  const auto send = [&]() -> absl::Status {
    int64_t bytes = 0;
    for (const Routes::Shard& shard : map->shards) {
      if ((shard.slots & wanted).none()) continue;
      std::vector<Op> ops;
      if (keyed.empty()) ops.assign(request.ops.begin(), request.ops.end());
      for (const KeyedOp& op : keyed) {
        TY_ASSIGN_OR_RETURN(ops.emplace_back(), op.PartFor(shard.slots));
      }
      Part& part = parts.emplace_back(*shard.primary, std::move(ops));
      v1::ExecuteRequest& proto = part.request.proto;
      *proto.mutable_id() = request.proto.id();
      proto.set_waited_micros(request.proto.waited_micros());
      keyed.empty() ? proto.set_direct(true) : proto.set_slots(SlotsToBytes(shard.slots));
      TY_RETURN_IF_ERROR(part.request.Encode(deadline, max_message_bytes_, part.bytes));
      bytes += part.bytes.Length();
      slots.push_back(shard.slots);
    }
    // What could not be forwarded must not work only at times.
    if (grpc::ByteBuffer whole; bytes > max_message_bytes_)
      TY_RETURN_IF_ERROR(request.Encode(deadline, max_message_bytes_, whole));
    TY_RETURN_IF_ERROR(ExchangeAll(parts, deadline + grace));
    if (!keyed.empty()) return Join(keyed, slots, parts, request);
    request.outputs = std::move(parts.front().request.outputs);
    request.status = parts.front().request.status;
    return absl::OkStatus();
  };
  const auto has_any = [&](const Routes::Shard& shard) { return (shard.slots & wanted).any(); };
  const auto count = std::ranges::count_if(map->shards, has_any);
  return count == 0 || (keyed.empty() && count > 1) ? std::nullopt : std::optional(send());
}

}  // namespace tensoryard::client
