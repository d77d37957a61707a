// The op that reads a container's change feed.

#include <array>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "kernels/op_context.h"
#include "resources/names.h"
#include "resources/table/table.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxChangesPerPage = 1024;
constexpr int64_t kBytesPerChange = 128;  // In a reply, apart from its name and rows.

// Turns change feed events into the op's outputs, until the page holds about `max_bytes`.
class ChangePage {
 public:
  ChangePage(const OpContext& ctx, ChangeFeed::Position start, int64_t max_bytes)
      : ctx_(ctx), position_(start), room_(max_bytes) {}

  bool is_full() const { return room_ <= 0 || position_.key > 0; }

  absl::Status Add(const ChangeFeed::Event& event) {
    using enum ChangeFeed::Type;
    const EntryPtr entry = ctx_.manager().catalog().Find(event.handle);
    // If the resource has since been replaced or deleted, a later event in the feed reports that.
    const bool is_current = entry != nullptr && entry->resource->generation() == event.generation;
    const int64_t key_count = event.keys.shape()[0];
    const Tensor rest = event.keys.Rows(position_.key, key_count);
    Table::Rows rows;
    int64_t taken = rest.shape()[0];
    if (is_current && event.type == kRemoved) {
      taken = rest.RowsWithin(room_);
      rows.keys = rest.Rows(0, taken);
    } else if (is_current && event.type == kStored) {
      const auto& table = static_cast<const Table&>(*entry->resource);
      TY_ASSIGN_OR_RETURN(std::tie(rows, taken), table.Peek(rest, room_, ctx_.allocator()));
    }
    const int64_t bytes = rows.keys.PackedBytes() + rows.values.PackedBytes();
    if (bytes > room_ && !names_.empty()) {  // Start a new page: one row may need a whole reply.
      room_ = 0;
      return absl::OkStatus();
    }
    position_.key += taken;
    if (position_.key == key_count) position_ = {position_.history, position_.event + 1};
    room_ -= kBytesPerChange + event.handle.name.size() + taken * sizeof(int64_t) + bytes;
    if (event.type != kDeleted &&
        (!is_current || (event.type != kChanged && rows.keys.size() == 0))) {
      return absl::OkStatus();
    }
    static constexpr std::array kTypeNames = {"stored", "removed", "changed", "deleted"};
    names_.push_back(event.handle.name);
    kinds_.push_back(event.handle.kind);
    types_.emplace_back(kTypeNames.at(static_cast<size_t>(event.type)));
    positions_.push_back(position_.ToString());
    keys_.push_back(std::move(rows.keys));
    values_.push_back(std::move(rows.values));
    return absl::OkStatus();
  }

  Outputs Finish(bool caught_up) && {
    return {EncodeTexts(names_),
            EncodeTexts(kinds_),
            EncodeTexts(types_),
            EncodeTexts(positions_),
            std::move(keys_),
            std::move(values_),
            Tensor::Scalar<absl::string_view>(position_.ToString()),
            Tensor::Scalar(caught_up)};
  }

  const ChangeFeed::Position& position() const { return position_; }

 private:
  const OpContext& ctx_;
  ChangeFeed::Position position_;
  int64_t room_;
  StringList names_, kinds_, types_, positions_;
  TensorList keys_, values_;
};

absl::StatusOr<ChangeFeed::Events> EventsAfter(ChangeFeed& feed, const std::string& container,
                                               const std::string& text) {
  if (text.empty()) {
    TY_ASSIGN_OR_RETURN(const ChangeFeed::Position now, feed.Follow(container));
    return ChangeFeed::Events{now};
  }
  TY_ASSIGN_OR_RETURN(const ChangeFeed::Position position, ChangeFeed::Position::Parse(text));
  return feed.Read(container, position, kMaxChangesPerPage);
}

absl::Status ReadChanges(OpContext& ctx) {
  std::string container = ctx.attr<std::string>("container");
  if (container.empty()) container = std::string(kDefaultContainer);
  TY_RETURN_IF_ERROR(CheckContainerName(container));
  TY_ASSIGN_OR_RETURN(const int64_t max_bytes, ctx.PageBytes());
  auto events = EventsAfter(ctx.manager().feed(), container, ctx.attr<std::string>("position"));
  TY_ASSIGN_OR_RETURN(auto read, Annotate(std::move(events), "container " + Quote(container)));
  // Run on the pool: it may wait for a table's lock.
  const int64_t cost = read.events.empty() ? 0 : kMaxInlineBytes + 1;
  return ctx.Compute(cost, [&ctx, max_bytes, read = std::move(read)]() -> absl::StatusOr<Outputs> {
    ChangePage page(ctx, read.start, max_bytes);
    for (const ChangeFeed::EventPtr& event : read.events) {
      TY_RETURN_IF_ERROR(page.Add(*event));
      if (page.is_full()) break;
    }
    const bool caught_up =
        read.is_all && page.position().event == read.start.event + std::ssize(read.events);
    return std::move(page).Finish(caught_up);
  });
}
TY_REGISTER_OP(OpDef("ReadChanges")
                   .Sharded(OnShards::kFeed)
                   .RunsAlone()
                   .AttrOr("container", "")
                   .AttrOr("position", "")
                   .AttrOr("max_bytes", int64_t{4} << 20)
                   .Output("names")
                   .Output("kinds")
                   .Output("types")
                   .Output("positions")
                   .ListOutput("keys")
                   .ListOutput("values")
                   .Output("position")
                   .Output("caught_up")
                   .Doc("The container's changes after `position`, and the position to pass next. "
                        "Without one it gives the present position. The first six outputs have an "
                        "entry for each change. Its type is \"stored\" (a table's keys, with their "
                        "rows as they are now), \"removed\" (keys), \"changed\" (read the resource "
                        "again) or \"deleted\". OUT_OF_RANGE if the position is too old."),
               ReadChanges);

}  // namespace
}  // namespace tensoryard
