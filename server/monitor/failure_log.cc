#include "server/monitor/failure_log.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

// The messages of repeats may differ in their numbers, such as a key or a time.
std::string WithoutDigits(std::string text) {
  std::erase_if(text, absl::ascii_isdigit);
  return text;
}

}  // namespace

bool IsFailure(absl::StatusCode code, bool waits) {
  using enum absl::StatusCode;
  return code != kOk && code != kCancelled && !(waits && code == kOutOfRange);
}

std::string DescribeSender(const Sender& sender) {
  const std::string who = sender.access != nullptr ? sender.access->who() : "";
  return absl::StrCat(who, who.empty() || sender.peer.empty() ? "" : ", ", sender.peer);
}

absl::Status WithSubject(absl::Status status, const Handle& subject) {
  status.SetPayload("container", absl::Cord(subject.container));
  status.SetPayload("name", absl::Cord(subject.name));
  return status;
}

std::optional<Handle> SubjectIn(const absl::Status& status) {
  const auto container = status.GetPayload("container");
  const auto name = status.GetPayload("name");
  if (!container || !name) return std::nullopt;
  return Handle{std::string(*container), std::string(*name)};
}

void FailureLog::Add(const Sender& sender, const std::optional<Handle>& subject,
                     std::string container, const absl::Status& status) {
  Entry entry = {.op = std::string(sender.op),
                 .code = status.code(),
                 .container = std::move(container),
                 .message = std::string(Truncate(status.message(), kMaxMessageBytes)),
                 .sender = DescribeSender(sender),
                 .latest = Now()};
  if (subject) {
    // A name that is too long may be why the op has failed.
    entry.subject = {std::string(Truncate(ContainerOrDefault(subject->container), kMaxNameBytes)),
                     std::string(Truncate(subject->name, kMaxNameBytes))};
  }
  if (sender.access != nullptr) entry.token = sender.access->name();
  const auto key = [](const Entry& each) {
    return std::tie(each.op, each.subject.container, each.subject.name, each.code, each.token);
  };

  const MutexLock lock(mu_);
  int of_op = 0;
  for (auto old = entries_.begin(); old != entries_.end(); ++old) {
    if (old->op != entry.op) continue;
    const bool is_repeat =
        key(*old) == key(entry) && WithoutDigits(old->message) == WithoutDigits(entry.message);
    if (is_repeat) entry.count += old->count;
    if (is_repeat || ++of_op == kMaxEntriesOfOp) {
      entries_.erase(old);
      break;
    }
  }
  entries_.push_front(std::move(entry));
  if (entries_.size() > kMaxEntries) entries_.pop_back();
}

std::vector<FailureLog::Entry> FailureLog::VisibleTo(const Access& viewer) const {
  std::vector<Entry> visible;
  const MutexLock lock(mu_);
  std::ranges::copy_if(entries_, std::back_inserter(visible), [&](const Entry& entry) {
    return entry.token == viewer.name() || viewer.Allows(Right::kRead, entry.container);
  });
  return visible;
}

}  // namespace tensoryard
