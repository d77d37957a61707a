// Relay::ReadFeed: merges the change feeds of all shards into one.
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "resources/encoded.h"
#include "server/cluster/routing/relay.h"

namespace tensoryard::cluster {
namespace {

// Each shard's position in its own feed, by shard name.
using Positions = std::map<std::string, std::string>;

std::string ToText(const Positions& positions) {
  return absl::StrJoin(positions, ",", absl::PairFormatter("="));
}

absl::Status HashSlotsHaveMoved() {
  return absl::OutOfRangeError(
      "the position is too old: it is not from this cluster's present shards; take a new position, "
      "then copy the container again");
}

std::string TextOf(const Value& value, size_t i) {
  return std::string(std::get<Tensor>(value).values<absl::string_view>().at(i));
}

// Concatenates the shards' pages, and rewrites each position to cover all shards.
absl::StatusOr<Outputs> MergeFeeds(Positions positions,
                                   const std::map<std::string, Outputs>& pages) {
  enum { kNames, kKinds, kTypes, kPositions, kKeys, kValues, kEnd, kCaughtUp };
  if (!positions.empty() && positions.size() != pages.size()) return HashSlotsHaveMoved();
  std::array<StringList, kKeys> texts;
  std::array<TensorList, 2> rows;
  bool caught_up = true;
  for (const auto& [shard, page] : pages) {
    for (int64_t i = 0; i < std::get<Tensor>(page[kNames]).size(); ++i) {
      for (const int column : {kNames, kKinds, kTypes})
        texts.at(column).push_back(TextOf(page[column], i));
      for (const int column : {kKeys, kValues})
        rows.at(column - kKeys).push_back(std::get<TensorList>(page[column]).at(i));
      positions[shard] = TextOf(page[kPositions], i);
      texts[kPositions].push_back(ToText(positions));
    }
    positions[shard] = TextOf(page[kEnd], 0);
    caught_up &= std::get<Tensor>(page[kCaughtUp]).values<bool>().at(0);
  }
  return Outputs{EncodeTexts(texts[kNames]),
                 EncodeTexts(texts[kKinds]),
                 EncodeTexts(texts[kTypes]),
                 EncodeTexts(texts[kPositions]),
                 rows[0],
                 rows[1],
                 Tensor::Scalar<absl::string_view>(ToText(positions)),
                 Tensor::Scalar(caught_up)};
}

}  // namespace

void Relay::ReadFeed(const Router::ForwardedOp& forwarded, Done done) {
  const auto& given = forwarded.call->attr<std::string>("position");
  Positions positions;
  for (const absl::string_view part : absl::StrSplit(given, ',', absl::SkipEmpty()))
    positions.insert(absl::StrSplit(part, absl::MaxSplits('=', 1)));
  const int64_t shard_count = std::ssize(context_.directory.view()->owners);
  const int64_t max_bytes =
      std::min(forwarded.call->attr<int64_t>("max_bytes"), context_.max_message_bytes / 16);
  const auto pages = std::make_shared<std::map<std::string, Outputs>>();
  FanOut fan_out = {.hash_slots = AllHashSlots()};
  fan_out.shape = [=](const ShardCaller::Part& part, OpCall& call) {
    const auto own = positions.find(part.shard);
    if (!positions.empty() && (own == positions.end() || own->second.empty()))
      return HashSlotsHaveMoved();
    if (max_bytes > 0) TY_RETURN_IF_ERROR(call.SetAttr("max_bytes", max_bytes / shard_count + 1));
    return call.SetAttr("position", positions.empty() ? "" : own->second);
  };
  fan_out.take = [pages](const ShardCaller::Part& part, Outputs outputs) {
    (*pages)[part.shard] = std::move(outputs);
    return absl::OkStatus();
  };
  Send(forwarded, std::move(fan_out),
       [positions, pages, done = std::move(done)](const absl::Status& status) {
         done(status.ok() ? MergeFeeds(positions, *pages) : status);
       });
}

}  // namespace tensoryard::cluster
