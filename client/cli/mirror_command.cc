// The mirror command, which keeps a copy of a container's tables and variables on another daemon.
#include <algorithm>
#include <cstdio>
#include <optional>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

constexpr absl::Duration kPollPause = absl::Milliseconds(20);
constexpr absl::Duration kWitnessPause = absl::Seconds(1);
constexpr absl::Duration kRetryPause = absl::Milliseconds(200);
constexpr int kMaxSetbacks = 10;  // Consecutive failed runs before giving up. Outages do not count.

// A name and a kind.
using Name = std::pair<std::string, std::string>;

absl::Status UnlessMissing(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

// One run of a mirror. It follows the source's change feed from the position that the target has
// recorded, until an error occurs or, with --once, until it has caught up.
//
// The position is stored in a variable in the target's container, and is written after the rows
// that it covers. A daemon recovers a prefix of a container's writes, so the position is never
// ahead of the rows.
class Mirror {
 public:
  Mirror(const Context& context, const client::Client& target, const MirrorOptions& options)
      : context_(context),
        target_(target),
        options_(options),
        from_(context.client.container(options.container)),
        to_(target.container(options.target_container.empty() ? options.container
                                                              : options.target_container)) {}

  // `start_afresh` disregards the recorded position.
  absl::Status Run(bool start_afresh) {
    TY_RETURN_IF_ERROR(Start(start_afresh));
    while (true) {
      TY_ASSIGN_OR_RETURN(const bool caught_up, Follow());
      while (!stale_.empty()) TY_RETURN_IF_ERROR(Copy(stale_.extract(stale_.begin()).value()));
      TY_RETURN_IF_ERROR(Record(position_));
      if (!caught_up) continue;
      if (!std::exchange(has_caught_up_, true)) Report();
      if (options_.once) return absl::OkStatus();
      absl::SleepFor(kPollPause);
    }
  }

  bool has_started() const { return recorded_.has_value() || resumes_; }
  bool has_caught_up() const { return has_caught_up_; }

 private:
  absl::Status Start(bool start_afresh) {
    TY_ASSIGN_OR_RETURN(const client::ServerInfo info, target_.GetServerInfo());
    page_bytes_ = std::min<int64_t>(4 << 20, info.max_message_bytes / 4);
    const Attrs attrs = {
        {"container", to_.name()}, {"key_dtype", DType::kInt64}, {"value_dtype", DType::kInt64}};
    const absl::StatusOr<client::Outputs> made = target_.Run({"MutableHashTableV2", {}, attrs});
    if (absl::IsPermissionDenied(made.status())) {
      return Error(made.status().code(),
                   "a mirror needs the write right on container %s at %s; see --to-token",
                   Quote(to_.name()), Printable(options_.address));
    }
    TY_RETURN_IF_ERROR(made.status());
    witness_ = std::get<Handle>(made->at(0));
    if (from_.name() == to_.name() && context_.client.Describe(witness_).ok()) {
      return Invalid(
          "container %s cannot be its own mirror; give another daemon, or --to-container",
          Quote(to_.name()));
    }
    TY_ASSIGN_OR_RETURN(position_, RecordedPosition());
    resumes_ = !position_.empty() && !start_afresh;
    if (!resumes_) {
      TY_ASSIGN_OR_RETURN(const client::ChangePage now, from_.ReadChanges(""));
      position_ = now.position;
    }
    TY_ASSIGN_OR_RETURN(const std::set<Name> originals, NamesIn(from_));
    TY_ASSIGN_OR_RETURN(const std::set<Name> copies, NamesIn(to_));
    if (originals.empty() && options_.once && !resumes_) {
      return Error(absl::StatusCode::kNotFound, "container %s has no tables or variables",
                   Quote(from_.name()));
    }
    for (const auto* names : {&originals, &copies}) {
      for (const Name& name : *names) {
        if (!resumes_ || originals.contains(name) != copies.contains(name)) stale_.insert(name);
      }
    }
    if (resumes_) return absl::OkStatus();
    PrintNotice("copying the tables and variables of container " + Quote(from_.name()));
    return Record("");
  }

  static absl::StatusOr<std::set<Name>> NamesIn(const client::Container& container) {
    TY_ASSIGN_OR_RETURN(const std::vector<ResourceInfo> infos, container.ListResources());
    std::set<Name> names;
    for (const ResourceInfo& info : infos) {
      if (IsMirrored(info.handle)) names.emplace(info.handle.name, info.handle.kind);
    }
    return names;
  }

  // The position recorded in the target, or "" if there is none.
  absl::StatusOr<std::string> RecordedPosition() const {
    const absl::StatusOr<client::Variable> record = to_.OpenVariable(kMirrorRecord);
    TY_RETURN_IF_ERROR(UnlessMissing(record.status()));
    if (record.ok()) {
      TY_ASSIGN_OR_RETURN(const Tensor value, record->Read());
      if (value.dtype() == DType::kString && value.size() == 3) {
        const auto texts = value.values<absl::string_view>();
        const std::string position(texts[2]);
        // If the address differs, it is still the same source if it accepts the position.
        if (texts[1] == from_.name() &&
            (texts[0] == options_.source_address ||
             (!position.empty() && from_.ReadChanges(position, 1).ok()))) {
          return position;
        }
      }
    }
    TY_ASSIGN_OR_RETURN(const std::set<Name> names, NamesIn(to_));
    if (!names.empty() && !options_.overwrite) {
      return Error(absl::StatusCode::kAlreadyExists,
                   "container %s at %s is no mirror of %s at %s, and its tables and variables, "
                   "such as %s, would be lost; pass --overwrite if they may go",
                   Quote(to_.name()), Printable(options_.address), Quote(from_.name()),
                   Printable(options_.source_address), Quote(names.begin()->first));
    }
    if (record.ok()) TY_RETURN_IF_ERROR(record->Delete());
    return "";
  }

  // Stores `position` in the target. The same request first touches the *witness*, a private table
  // that a restart of the target deletes. So the request fails after a restart, which may have lost
  // rows that the position covers.
  absl::Status Record(const std::string& position) {
    if (recorded_ == position && absl::Now() < witnessed_ + kWitnessPause) return absl::OkStatus();
    const Handle record = {to_.name(), kMirrorRecord, "variable"};
    std::vector<client::Op> ops = {{"LookupTableSizeV2", {{"table_handle", witness_}}}};
    if (has_started()) ops.push_back({"VariableShape", {{"input", record}}});
    if (recorded_ != position) {
      const Tensor value =
          Tensor::Vector<absl::string_view>({options_.source_address, from_.name(), position});
      ops.push_back({"AssignVariableOp", {{"resource", record}, {"value", value}}});
    }
    const absl::Status status = target_.Execute(ops).status();
    if (absl::IsNotFound(status)) {
      return absl::AbortedError("the target has restarted, been cut off or been emptied");
    }
    TY_RETURN_IF_ERROR(status);
    recorded_ = position;
    witnessed_ = absl::Now();
    return absl::OkStatus();
  }

  // Applies one page of changes, and returns whether the mirror has caught up.
  absl::StatusOr<bool> Follow() {
    TY_ASSIGN_OR_RETURN(const client::ChangePage page, from_.ReadChanges(position_, page_bytes_));
    std::vector<client::Op> ops;
    for (const auto& [type, resource, rows, unused] : page.changes) {
      using enum client::Change::Type;
      const Name name = {resource.name, resource.kind};
      if (!IsMirrored(resource) || stale_.contains(name)) continue;
      const Handle copy = {to_.name(), resource.name, resource.kind};
      if (type != kStored && type != kRemoved) {
        stale_.insert(name);
      } else if (import_ && name == importing_) {
        TY_RETURN_IF_ERROR(type == kStored ? import_->Append(rows) : import_->Remove(rows.keys));
      } else if (type == kStored) {
        ops.push_back({"LookupTableInsertV2",
                       {{"table_handle", copy}, {"keys", rows.keys}, {"values", rows.values}}});
      } else {
        ops.push_back({"LookupTableRemoveV2", {{"table_handle", copy}, {"keys", rows.keys}}});
      }
    }
    if (!ops.empty()) TY_RETURN_IF_ERROR(target_.Execute(ops).status());
    position_ = page.position;
    return page.caught_up;
  }

  absl::Status Copy(const Name& name) {
    const Handle copy = {to_.name(), name.first, name.second};
    const absl::StatusOr<ResourceInfo> original =
        context_.client.Describe({from_.name(), name.first, name.second});
    if (absl::IsNotFound(original.status())) return UnlessMissing(target_.Delete(copy));
    TY_RETURN_IF_ERROR(original.status());
    return name.second == "table" ? CopyTable(name, original->size) : CopyVariable(copy);
  }

  absl::Status CopyVariable(const Handle& copy) {
    TY_ASSIGN_OR_RETURN(const client::Variable original, from_.OpenVariable(copy.name));
    TY_ASSIGN_OR_RETURN(const Tensor value, original.Read());
    const absl::StatusOr<client::Variable> existing = to_.OpenVariable(copy.name);
    TY_RETURN_IF_ERROR(UnlessMissing(existing.status()));
    if (existing.ok()) {
      TY_ASSIGN_OR_RETURN(const Shape shape, existing->GetShape());
      if (existing->dtype() == value.dtype() && shape == value.shape())
        return existing->Assign(value);
      TY_RETURN_IF_ERROR(existing->Delete());
    }
    return to_.OpenOrCreateVariable(copy.name, value).status();
  }

  // The copy gets no settings except `sharded`, so that it neither creates nor evicts rows by
  // itself. Readers see the old copy until the new one is complete.
  absl::Status CopyTable(const Name& name, int64_t size) {
    TY_ASSIGN_OR_RETURN(const client::Table original, from_.OpenTable(name.first));
    TableLayout layout = original.layout();
    std::erase_if(layout.settings, [](const auto& setting) { return setting.first != "sharded"; });
    const absl::StatusOr<client::Table> existing = to_.OpenTable(name.first);
    TY_RETURN_IF_ERROR(UnlessMissing(existing.status()));
    if (existing.ok()) {
      TY_ASSIGN_OR_RETURN(const ResourceInfo info, existing->Describe());
      const bool is_plain = std::get<std::string>(info.spec.at("type")) == "mutable";
      if (!is_plain || existing->layout() != layout) TY_RETURN_IF_ERROR(existing->Delete());
    }
    TY_ASSIGN_OR_RETURN(import_, to_.ImportTable(name.first, layout));
    importing_ = name;
    const absl::Cleanup drop_import = [this] { import_.reset(); };
    // Keep following the feed between pages, or the position could expire during a long copy.
    const auto append = [&](const client::Rows& page) {
      TY_RETURN_IF_ERROR(import_->Append(page));
      return Follow().status();
    };
    // A static table cannot be read before it is filled.
    const absl::Status copied = size > 0 ? original.ExportPages(append) : absl::OkStatus();
    if (stale_.contains(name)) return absl::OkStatus();
    TY_RETURN_IF_ERROR(copied);
    return import_->Commit().status();
  }

  void Report() const {
    if (context_.json) {
      PrintJson(
          {{"container", to_.name()}, {"address", options_.address}, {"position", position_}});
    } else {
      absl::PrintF("container %s at %s has caught up\n", Quote(to_.name()),
                   Printable(options_.address));
    }
    std::fflush(stdout);
  }

  const Context& context_;
  const client::Client& target_;
  const MirrorOptions& options_;
  const client::Container from_;
  const client::Container to_;
  int64_t page_bytes_ = 0;
  Handle witness_;
  absl::Time witnessed_;
  std::string position_;
  std::optional<std::string> recorded_;
  std::set<Name> stale_;  // Resources that must be copied whole, or deleted.
  std::optional<client::TableImport> import_;
  Name importing_;
  bool resumes_ = false;
  bool has_caught_up_ = false;
};

}  // namespace

absl::Status KeepMirror(const Context& context, const MirrorOptions& options) {
  TY_ASSIGN_OR_RETURN(const client::Client target,
                      Annotate(client::Client::Connect(options.address, options.connection),
                               "the target (--to, --to-token)"));
  bool start_afresh = options.overwrite;
  for (int setbacks = 0;; absl::SleepFor(kRetryPause)) {
    Mirror mirror(context, target, options);
    const absl::Status status = mirror.Run(start_afresh);
    if (mirror.has_caught_up()) setbacks = 0;
    const bool is_too_old = absl::IsOutOfRange(status);
    start_afresh = is_too_old || (start_afresh && !mirror.has_started());
    const bool is_outage = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
    // These errors come from a restart, or from a resource that was replaced or deleted while in
    // use.
    const bool is_setback = is_too_old || absl::IsAborted(status) ||
                            absl::IsFailedPrecondition(status) ||
                            (absl::IsNotFound(status) && mirror.has_started());
    if (is_outage ? options.once : !is_setback || ++setbacks == kMaxSetbacks) return status;
    // Printed without its advice to take a new position.
    const absl::string_view message = status.message();
    PrintNotice(Printable(message.substr(0, message.rfind("; take a new"))) + "; trying again");
  }
}

}  // namespace tensoryard::cli
