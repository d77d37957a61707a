// The mirror command, which keeps a copy of a container's tables and variables on another daemon.
#include <algorithm>
#include <cstdio>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/mirror_target.h"
#include "files/conversion.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

constexpr absl::Duration kPollPause = absl::Milliseconds(20);
constexpr absl::Duration kWitnessPause = absl::Seconds(1);
constexpr absl::Duration kRetryPause = absl::Milliseconds(200);
constexpr int kMaxSetbacks = 10;  // Consecutive failed runs before giving up. Outages do not count.

// How many of the source's incarnations the target records.
constexpr size_t kMaxRecordedIncarnations = 64;

using Name = MirroredName;
// The incarnation of each resource: an id that stays the same from its creation to its deletion.
using Incarnations = std::map<Name, uint64_t>;

// A table's floats are converted as `options` say, if that makes its rows smaller.
TableLayout LayoutOfCopy(TableLayout layout, const MirrorOptions& options) {
  constexpr int64_t kScaleAndOffsetBytes = 8;
  layout.settings = ServingSettings(layout.settings, /*keeps_columns=*/false);
  const int64_t width = IsFloating(layout.value_dtype) ? NumElements(layout.value_shape) : 0;
  const int64_t row_bytes = width * ElementSize(layout.value_dtype);
  for (const auto& [name, value] : options.table_settings) {
    if (name == "quantization" && width + kScaleAndOffsetBytes >= row_bytes) continue;
    layout.settings[name] = value;
    if (name == "quantization") layout.value_dtype = DType::kFloat32;
  }
  if (options.value_dtype && width * ElementSize(*options.value_dtype) < row_bytes) {
    layout.value_dtype = *options.value_dtype;
    layout.settings.erase("quantization");
  }
  return layout;
}

// One run of a mirror. It follows the source's change feed from the position that the target has
// recorded, until an error occurs or, with --once, until it has caught up.
//
// The position is stored in a variable in the target's container, and is written after the rows
// that it covers. A daemon recovers a prefix of a container's writes, so the position is never
// ahead of the rows.
//
// A resource that is new or was replaced is *stale*, and is copied whole. Such copies appear
// together, once the feed has been read again and has shown nothing else to be stale. So a restore
// reaches the copy at one instant. Other changes wait while the feed's position is inside a
// transaction.
class Mirror {
 public:
  Mirror(const Context& context, const client::Client& target, const MirrorOptions& options)
      : context_(context),
        target_(target),
        options_(options),
        from_(context.client.container(options.container)),
        to_(target.container(options.target_container.empty() ? options.container
                                                              : options.target_container)) {}

  // `start_afresh` disregards the recorded position, and `overwrites` the recorded history.
  absl::Status Run(bool start_afresh, bool overwrites) {
    TY_RETURN_IF_ERROR(Start(start_afresh, overwrites));
    // The position that the copy reaches with its next commit, if variables are still to be read.
    std::string covered = resumes_ ? position_ : "";
    for (bool was_caught_up = false;;) {
      TY_ASSIGN_OR_RETURN(const bool caught_up, Follow());
      const bool is_ready = stale_.empty() && !is_torn_;
      while (!stale_.empty()) TY_RETURN_IF_ERROR(Stage(stale_.extract(stale_.begin()).value()));
      if (!is_ready) continue;
      TY_RETURN_IF_ERROR(copy_->CommitStaged());
      is_entangled_ = false;
      if (modified_.empty()) covered = position_;
      TY_RETURN_IF_ERROR(Record(std::exchange(covered, position_)));
      const bool is_complete =
          std::exchange(was_caught_up, caught_up) || (caught_up && modified_.empty());
      if (is_complete && !std::exchange(has_caught_up_, true)) Report();
      if (is_complete && options_.once) return absl::OkStatus();
      if (caught_up && modified_.empty()) absl::SleepFor(kPollPause);
      for (const Name& name : std::exchange(modified_, {})) TY_RETURN_IF_ERROR(Stage(name));
    }
  }

  bool has_started() const { return recorded_.has_value() || resumes_; }
  bool has_caught_up() const { return has_caught_up_; }

 private:
  absl::Status Start(bool start_afresh, bool overwrites) {
    TY_ASSIGN_OR_RETURN(const client::ServerInfo info, target_.GetServerInfo());
    page_bytes_ = std::min<int64_t>(16 << 20, info.max_message_bytes / 4);
    copy_.emplace(target_, to_, info);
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
    TY_ASSIGN_OR_RETURN(originals_, NamesIn(from_));
    TY_ASSIGN_OR_RETURN(Incarnations copies, NamesIn(to_));
    if (!overwrites) TY_RETURN_IF_ERROR(CheckSameHistory(copies));
    if (originals_.empty() && options_.once && !resumes_) {
      return Error(absl::StatusCode::kNotFound, "container %s has no tables or variables",
                   Quote(from_.name()));
    }
    for (const auto* names : {&originals_, &copies}) {
      for (const auto& [name, incarnation] : *names) {
        if (!resumes_ || originals_.contains(name) != copies.contains(name)) stale_.insert(name);
      }
    }
    for (const auto& [name, incarnation] : copies) {
      if (name.second == "table" && !stale_.contains(name))
        TY_RETURN_IF_ERROR(UnlessMissing(CheckLayout(name)));
    }
    if (resumes_) return absl::OkStatus();
    PrintNotice("copying the tables and variables of container " + Quote(from_.name()));
    return Record("");
  }

  // Without a position that the feed accepts, nothing says why the source differs from the copy. If
  // it has none of the resources that were copied, it has probably lost its data.
  absl::Status CheckSameHistory(const Incarnations& copies) const {
    if (copies.empty()) return absl::OkStatus();
    if (resumes_) return from_.ReadChanges(position_, 1).status();
    // A first copy that was cut short, or one made by an earlier version, has recorded no history.
    const auto was_copied = [&](const auto& original) {
      return recorded_history_.empty()
                 ? copies.contains(original.first)
                 : absl::StrContains(recorded_history_, TextOf(original.second));
    };
    if (std::ranges::any_of(originals_, was_copied)) return absl::OkStatus();
    return Error(
        absl::StatusCode::kDataLoss,
        "container %s at %s has another history: it has none of the tables and variables that were "
        "copied from it, as after a start on an empty data folder. The copy is unchanged; "
        "pass --overwrite to replace it",
        Quote(from_.name()), Printable(options_.source_address));
  }

  static std::string TextOf(uint64_t incarnation) {
    return absl::StrCat("<", absl::Hex(incarnation), ">");
  }

  std::string History() const {
    std::string history;
    size_t count = 0;
    for (const auto& [name, incarnation] : originals_) {
      if (count++ < kMaxRecordedIncarnations) history += TextOf(incarnation);
    }
    return history;
  }

  static absl::StatusOr<Incarnations> NamesIn(const client::Container& container) {
    TY_ASSIGN_OR_RETURN(const std::vector<ResourceInfo> infos, container.ListResources());
    Incarnations names;
    for (const ResourceInfo& info : infos) {
      if (IsMirrored(info.handle))
        names[{info.handle.name, info.handle.kind}] = info.handle.incarnation;
    }
    return names;
  }

  // The position recorded in the target, or "" if there is none. Also reads the recorded history.
  absl::StatusOr<std::string> RecordedPosition() {
    const absl::StatusOr<client::Variable> record = to_.OpenVariable(kMirrorRecord);
    TY_RETURN_IF_ERROR(UnlessMissing(record.status()));
    if (record.ok()) {
      TY_ASSIGN_OR_RETURN(const Tensor value, record->Read());
      if (value.dtype() == DType::kString && value.size() >= 3) {
        const auto texts = value.values<absl::string_view>();
        const std::string position(texts[2]);
        // If the address differs, it is still the same source if it accepts the position.
        if (texts[1] == from_.name() &&
            (texts[0] == options_.source_address ||
             (!position.empty() && from_.ReadChanges(position, 1).ok()))) {
          if (texts.size() > 3) recorded_history_ = std::string(texts[3]);
          return position;
        }
      }
    }
    TY_ASSIGN_OR_RETURN(const Incarnations names, NamesIn(to_));
    if (!names.empty() && !options_.overwrite) {
      return Error(absl::StatusCode::kAlreadyExists,
                   "container %s at %s is no mirror of %s at %s, and its tables and variables, "
                   "such as %s, would be lost; pass --overwrite if they may go",
                   Quote(to_.name()), Printable(options_.address), Quote(from_.name()),
                   Printable(options_.source_address), Quote(names.begin()->first.first));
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
      // Until a fresh copy is committed, the copy still has the history that it had.
      if (!position.empty()) recorded_history_ = History();
      const Tensor value = Tensor::Vector<absl::string_view>(
          {options_.source_address, from_.name(), position, recorded_history_});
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

  // Takes one page of changes, and returns whether the mirror has caught up.
  absl::StatusOr<bool> Follow() {
    using enum client::Change::Type;
    TY_ASSIGN_OR_RETURN(const client::ChangePage page,
                        from_.ReadChangesForMirror(position_, page_bytes_));
    const bool has_transaction =
        std::ranges::count(page.changes, kTransaction, &client::Change::type) > 0;
    holds_transaction_ |= has_transaction;
    for (const client::Change& change : page.changes) {
      const Name name = {change.handle.name, change.handle.kind};
      if (!IsMirrored(change.handle)) continue;
      if (change.type == kChanged || change.type == kDeleted) MarkStale(name);
      if (change.type == kModified) {
        modified_.insert(name);
        continue;
      }
      is_entangled_ |= has_transaction && (stale_.contains(name) || copy_->is_staged(name));
      if (!stale_.contains(name)) TY_RETURN_IF_ERROR(Add(change));
    }
    position_ = page.position;
    is_torn_ = page.is_torn;
    if (is_entangled_ || (holds_transaction_ && !copy_->PendingFits())) {
      // These changes can reach the copy at one instant only as parts of whole copies.
      for (const Name& name : copy_->pending_names()) MarkStale(name);
      is_entangled_ = true;
    }
    if (!is_torn_)
      TY_RETURN_IF_ERROR(copy_->ApplyPending(std::exchange(holds_transaction_, false)));
    return page.caught_up;
  }

  // Passes a change on, with its rows in the dtype of the copy.
  absl::Status Add(client::Change change) {
    if (change.type == client::Change::Type::kStored) {
      Tensor& values = change.rows.values;
      const TableLayout original = {.value_dtype = values.dtype(),
                                    .value_shape = ToShape(Dims(values.shape()).subspan(1))};
      const auto place = [&](int64_t) { return change.handle.ToString(); };
      TY_ASSIGN_OR_RETURN(values,
                          ConvertExactly(values, LayoutOfCopy(original, options_).value_dtype,
                                         /*rounds_integers=*/false, place));
    }
    return copy_->Add(change);
  }

  // Marks a table as stale if its copy was made with other options.
  absl::Status CheckLayout(const Name& name) {
    TY_ASSIGN_OR_RETURN(const client::Table original, from_.OpenTable(name.first));
    TY_ASSIGN_OR_RETURN(const client::Table copy, to_.OpenTable(name.first));
    const TableLayout wanted = LayoutOfCopy(original.layout(), options_);
    if (copy.layout().value_dtype == wanted.value_dtype &&
        copy.layout().settings.contains("quantization") == wanted.settings.contains("quantization"))
      return SetMemoryBytes(copy, wanted);
    stale_.insert(name);
    return absl::OkStatus();
  }

  void MarkStale(const Name& name) {
    stale_.insert(name);
    copy_->Forget(name);
  }

  absl::Status Stage(const Name& name) {
    const absl::StatusOr<ResourceInfo> original =
        context_.client.Describe({from_.name(), name.first, name.second});
    TY_RETURN_IF_ERROR(UnlessMissing(original.status()));
    // If the source has restarted empty, the next read of the feed fails before this is committed.
    if (!original.ok()) {
      originals_.erase(name);
      copy_->StageDeletion(name);
      return absl::OkStatus();
    }
    originals_[name] = original->handle.incarnation;
    if (name.second == "table") return StageTable(name, original->size);
    TY_ASSIGN_OR_RETURN(const client::Variable variable, from_.OpenVariable(name.first));
    TY_ASSIGN_OR_RETURN(const Tensor value, variable.Read());
    return copy_->StageVariable(name.first, value);
  }

  // Readers see the old copy until the new one is committed.
  absl::Status StageTable(const Name& name, int64_t size) {
    TY_ASSIGN_OR_RETURN(const client::Table original, from_.OpenTable(name.first));
    TY_RETURN_IF_ERROR(copy_->StageTable(name.first, LayoutOfCopy(original.layout(), options_)));
    // Keep following the feed between pages, or the position could expire during a long copy.
    const auto append = [&](const client::Rows& page) {
      if (stale_.contains(name)) return absl::AbortedError("the table was replaced");
      TY_RETURN_IF_ERROR(Add({client::Change::Type::kStored, original.handle(), page}));
      return Follow().status();
    };
    // A static table cannot be read before it is filled.
    const absl::Status copied = size > 0 ? original.ExportPages(append) : absl::OkStatus();
    return stale_.contains(name) ? absl::OkStatus() : copied;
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
  std::set<Name> stale_;     // Resources that must be copied whole, or deleted.
  std::set<Name> modified_;  // Large variables that must be read again, but that nothing waits for.
  Incarnations originals_;
  std::string recorded_history_;
  std::optional<MirrorTarget> copy_;
  bool is_torn_ = false;            // As in ChangePage.
  bool holds_transaction_ = false;  // Whether the pending changes include a transaction's.
  // Whether a transaction has changed a stale or staged resource, so that no change may reach the
  // copy before those do.
  bool is_entangled_ = false;
  bool resumes_ = false;
  bool has_caught_up_ = false;
};

}  // namespace

absl::Status KeepMirror(const Context& context, const MirrorOptions& options) {
  TY_ASSIGN_OR_RETURN(const client::Client target,
                      Annotate(client::Client::Connect(options.address, options.connection),
                               "the target (--to, --to-token)"));
  bool start_afresh = options.overwrite;
  bool overwrites = options.overwrite;
  for (int setbacks = 0;; absl::SleepFor(kRetryPause)) {
    Mirror mirror(context, target, options);
    const absl::Status status = mirror.Run(start_afresh, overwrites);
    if (mirror.has_caught_up()) setbacks = 0;
    overwrites &= !mirror.has_caught_up();
    const bool is_too_old = absl::IsOutOfRange(status);
    start_afresh = is_too_old || (start_afresh && !mirror.has_started());
    const bool is_outage = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
    // These errors come from a restart, or from a resource that was replaced or deleted while in
    // use.
    const bool is_setback = is_too_old || absl::IsAborted(status) || absl::IsUnknown(status) ||
                            absl::IsFailedPrecondition(status) ||
                            (absl::IsNotFound(status) && mirror.has_started());
    if (is_outage ? options.once : !is_setback || ++setbacks == kMaxSetbacks) return status;
    // Printed without its advice to take a new position.
    const absl::string_view message = status.message();
    PrintNotice(Printable(message.substr(0, message.rfind("; take a new"))) + "; trying again");
  }
}

}  // namespace tensoryard::cli
