// The op that reads a container's change feed.

#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/text.h"
#include "kernels/op_context.h"
#include "resources/names.h"
#include "resources/table/table.h"
#include "resources/variable/variable.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxChangesPerPage = 1024;
constexpr int64_t kBytesPerChange = 128;  // In a reply, apart from its name and rows.

// Turns change feed events into the op's outputs, until the page holds about `max_bytes`.
class ChangePage {
 public:
  ChangePage(const OpContext& ctx, int64_t max_bytes)
      : ctx_(ctx),
        is_for_mirror_(ctx.attr<bool>("for_mirror")),
        room_(max_bytes),
        room_for_variables_(max_bytes / 4 * 3) {}

  absl::Status Fill(const ChangeFeed::Events& read) {
    start_ = position_ = read.start;
    for (const ChangeFeed::EventPtr& event : read.events) {
      TY_RETURN_IF_ERROR(Add(*event));
      if (room_ <= 0 || position_.key > 0) break;
    }
    is_caught_up_ = read.is_all && position_.event == start_.event + std::ssize(read.events);
    return absl::OkStatus();
  }

  bool is_caught_up() const { return is_caught_up_; }

  // `has_transaction` says that the page may show a transaction's changes, and `is_torn` that a
  // follower may still have only a part of one at the page's end.
  Outputs Finish(bool has_transaction, bool is_torn) && {
    if (has_transaction && is_for_mirror_) AddEntry({}, "transaction", {});
    StringList positions;
    for (ChangeFeed::Position& position : positions_) {
      position.is_torn = has_transaction;
      positions.push_back(position.ToString());
    }
    position_.is_torn = is_torn;
    return {EncodeTexts(names_),
            EncodeTexts(kinds_),
            EncodeTexts(types_),
            EncodeTexts(positions),
            std::move(keys_),
            std::move(values_),
            Tensor::Scalar<absl::string_view>(position_.ToString()),
            Tensor::Scalar(is_caught_up_)};
  }

 private:
  absl::Status Add(const ChangeFeed::Event& event) {
    using enum ChangeFeed::Type;
    const EntryPtr entry = ctx_.manager().catalog().Find(event.handle);
    // If the resource has since been replaced or deleted, a later event in the feed reports that.
    const bool is_current = entry != nullptr && entry->resource->generation() == event.generation;
    const int64_t key_count = event.keys.shape()[0];
    const Tensor rest = event.keys.Rows(position_.key, key_count);
    Table::Rows rows;
    int64_t taken = rest.shape()[0];
    const char* type = nullptr;  // Null if there is nothing to report.
    if (event.type == kDeleted) {
      type = "deleted";
    } else if (is_current && event.type == kRemoved) {
      taken = rest.RowsWithin(room_);
      rows.keys = rest.Rows(0, taken);
      type = "removed";
    } else if (is_current && event.type == kStored) {
      const auto& table = static_cast<const Table&>(*entry->resource);
      TY_ASSIGN_OR_RETURN(std::tie(rows, taken), table.Peek(rest, room_, ctx_.allocator()));
      if (rows.keys.size() > 0) type = "stored";
    } else if (is_current && event.type == kWritten && is_for_mirror_ &&
               event.handle.kind == Variable::kKind) {
      const auto& variable = static_cast<const Variable&>(*entry->resource);
      if (assigned_.contains(event.generation)) {
        // The page has the value already.
      } else if (variable.Cost() > room_for_variables_) {
        // Ending the page here would send all variables once for each step of a training job.
        type = event.is_in_transaction ? "changed" : "modified";
      } else {
        assigned_.insert(event.generation);
        room_for_variables_ -= variable.Cost();
        TY_ASSIGN_OR_RETURN(rows.values, variable.Read(ctx_.allocator()));
        type = "assigned";
      }
    } else if (is_current) {
      type = "changed";
    }
    const int64_t bytes = rows.keys.PackedBytes() + rows.values.PackedBytes();
    if (bytes > room_ && !names_.empty()) {  // Start a new page: one row may need a whole reply.
      room_ = 0;
      return absl::OkStatus();
    }
    position_.key += taken;
    if (position_.key == key_count) position_ = {position_.history, position_.event + 1};
    room_ -= kBytesPerChange + event.handle.name.size() + taken * sizeof(int64_t) + bytes;
    if (type != nullptr) AddEntry(event.handle, type, std::move(rows));
    return absl::OkStatus();
  }

  void AddEntry(const Handle& handle, const char* type, Table::Rows rows) {
    names_.push_back(handle.name);
    kinds_.push_back(handle.kind);
    types_.emplace_back(type);
    positions_.push_back(position_);
    keys_.push_back(std::move(rows.keys));
    values_.push_back(std::move(rows.values));
  }

  const OpContext& ctx_;
  const bool is_for_mirror_;
  int64_t room_;
  int64_t room_for_variables_;
  ChangeFeed::Position start_, position_;
  bool is_caught_up_ = false;
  absl::flat_hash_set<uint64_t> assigned_;  // The variables whose values the page has.
  StringList names_, kinds_, types_;
  std::vector<ChangeFeed::Position> positions_;
  TensorList keys_, values_;
};

absl::StatusOr<ChangeFeed::Events> EventsAfter(const OpContext& ctx, const std::string& container) {
  const auto read = [&]() -> absl::StatusOr<ChangeFeed::Events> {
    ChangeFeed& feed = ctx.manager().feed();
    const auto& text = ctx.attr<std::string>("position");
    if (text.empty()) {
      TY_ASSIGN_OR_RETURN(const ChangeFeed::Position now, feed.Follow(container));
      return ChangeFeed::Events{now};
    }
    TY_ASSIGN_OR_RETURN(const ChangeFeed::Position position, ChangeFeed::Position::Parse(text));
    return feed.Read(container, position, kMaxChangesPerPage);
  };
  return Annotate(read(), "container " + Quote(container));
}

std::vector<EntryPtr> CopiedEntries(const OpContext& ctx, const std::string& container) {
  std::vector<EntryPtr> entries = ctx.manager().catalog().NamedIn(container);
  std::erase_if(entries,
                [](const EntryPtr& entry) { return !IsCopiedByMirrors(entry->handle.kind); });
  return entries;
}

// Reads a page as a write that changes nothing, and so keeps the container's tables and variables
// still. If the page reaches the feed's end, the follower then has them as they are at one instant.
absl::Status ReadAtOneInstant(OpContext& ctx, const std::string& container, int64_t max_bytes,
                              std::vector<EntryPtr> entries) {
  Write write = {.cost_bytes = kMaxInlineBytes + 1};
  for (const EntryPtr& entry : entries) write.targets.push_back(entry->resource);
  auto outputs = std::make_shared<Outputs>();
  write.plan = [&ctx, container, max_bytes, outputs, entries = std::move(entries)](WritePlan&) {
    TY_ASSIGN_OR_RETURN(const ChangeFeed::Events read, EventsAfter(ctx, container));
    ChangePage page(ctx, max_bytes);
    TY_RETURN_IF_ERROR(page.Fill(read));
    const bool is_whole = page.is_caught_up() && CopiedEntries(ctx, container) == entries;
    *outputs = std::move(page).Finish(/*has_transaction=*/true, /*is_torn=*/!is_whole);
    return absl::OkStatus();
  };
  return ctx.Commit(std::move(write), outputs);
}

absl::Status ReadChanges(OpContext& ctx) {
  std::string container = ctx.attr<std::string>("container");
  if (container.empty()) container = std::string(kDefaultContainer);
  TY_RETURN_IF_ERROR(CheckContainerName(container));
  TY_ASSIGN_OR_RETURN(const int64_t max_bytes, ctx.PageBytes());
  TY_ASSIGN_OR_RETURN(ChangeFeed::Events read, EventsAfter(ctx, container));
  const auto has_transaction = [&ctx, container, start = read.start] {
    return start.is_torn || ctx.manager().feed().HasTransactionFrom(container, start);
  };
  // With no event since, the last page's rows are still the present ones.
  if (read.events.empty()) {
    ChangePage page(ctx, max_bytes);
    TY_RETURN_IF_ERROR(page.Fill(read));
    return ctx.Return(std::move(page).Finish(/*has_transaction=*/false, /*is_torn=*/false));
  }
  if (has_transaction() && read.is_all) {
    if (std::vector<EntryPtr> entries = CopiedEntries(ctx, container); !entries.empty())
      return ReadAtOneInstant(ctx, container, max_bytes, std::move(entries));
  }
  // Run on the pool: it may wait for a table's lock.
  return ctx.Compute(
      kMaxInlineBytes + 1,
      [&ctx, max_bytes, has_transaction, read = std::move(read)]() -> absl::StatusOr<Outputs> {
        ChangePage page(ctx, max_bytes);
        TY_RETURN_IF_ERROR(page.Fill(read));
        // Ask afterwards: the rows may show a transaction that came while they were read.
        const bool is_torn = has_transaction();
        return std::move(page).Finish(is_torn, is_torn);
      });
}
TY_REGISTER_OP(
    OpDef("ReadChanges")
        .Sharded(OnShards::kFeed)
        .RunsAlone()
        .AttrOr("container", "")
        .AttrOr("position", "")
        .AttrOr("max_bytes", int64_t{4} << 20)
        .AttrOr("for_mirror", false)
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
             "again) or \"deleted\". A position with a + in it is one at which the follower may "
             "have only a part of a transaction. With `for_mirror`, a write to a variable is "
             "\"assigned\" (with the value) or, once values fill 3/4 of `max_bytes` and unless a "
             "transaction "
             "made it, \"modified\"; and a page that a transaction has a share in has an entry "
             "\"transaction\". OUT_OF_RANGE if the position is too old."),
    ReadChanges);

}  // namespace
}  // namespace tensoryard
