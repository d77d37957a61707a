#include "resources/dataset/job.h"

#include <algorithm>

namespace tensoryard {
namespace {

IndexSet Common(IndexSet some, const IndexSet& others) {
  IndexSet only_some = some;
  only_some.Remove(others);
  some.Remove(only_some);
  return some;
}

}  // namespace

void Job::Apply(const JobChange& change) {
  if (change.starts) {
    if (has_started && !is_finished()) cut_epochs.insert(pass.epoch);
    if (cut_epochs.size() > kMaxCutEpochs) cut_epochs.erase(cut_epochs.begin());
    *this = {.pass = *change.starts, .cut_epochs = std::move(cut_epochs), .has_started = true};
  }
  if (change.length) length = change.length;
  for (const auto& [path, fingerprint] : change.files) {
    if (files.emplace(path, fingerprint).second) file_bytes += 96 + std::ssize(path);
  }
  acknowledged.Add(change.acknowledged);
  if (change.requeues) failed = {};
  failed.Add(change.failed);
  for (auto& [count, indices] : attempts) {
    indices.Remove(change.acknowledged);
    indices.Remove(change.failed);
    for (const auto& [new_count, moved] : change.attempts) indices.Remove(moved);
  }
  for (const auto& [count, indices] : change.attempts) attempts[count].Add(indices);
  std::erase_if(attempts, [](const auto& entry) { return entry.second.empty(); });
  if (!change.reader_leases) return;
  if (const auto before = readers.extract(change.reader)) {
    for (const auto& [ticket, indices] : before.mapped().leases) leased.Remove(indices);
    lease_count -= std::ssize(before.mapped().leases);
  }
  for (const auto& [ticket, indices] : change.reader_leases->leases) leased.Add(indices);
  lease_count += std::ssize(change.reader_leases->leases);
  if (!change.reader_leases->leases.empty()) readers.emplace(change.reader, *change.reader_leases);
}

JobChange Job::EndLeases(const std::string& name, int64_t reader, const IndexSet& blamed) const {
  JobChange change = {.job = name, .reader = reader, .reader_leases = ReaderLeases()};
  const ReaderLeases& held = readers.at(reader);
  if (held.max_attempts == 0) return change;
  IndexSet rest;
  for (const auto& [ticket, indices] : held.leases) rest.Add(indices);
  rest = Common(std::move(rest), blamed);
  const bool may_fail = rest.count() == 1 || held.max_attempts == 1;
  const auto count_attempt = [&](int64_t before, const IndexSet& indices) {
    if (indices.empty()) return;
    if (before + 1 < held.max_attempts) return change.attempts[before + 1].Add(indices);
    if (may_fail) change.failed.Add(indices);
  };
  for (const auto& [count, indices] : attempts) {
    const IndexSet again = Common(rest, indices);
    count_attempt(count, again);
    rest.Remove(again);
  }
  count_attempt(0, rest);
  return change;
}

int64_t Job::AttemptsAt(int64_t index) const {
  for (const auto& [count, indices] : attempts) {
    if (indices.Contains(index)) return count;
  }
  return 0;
}

int64_t Job::NextFree(int64_t from, const IndexSet& reusable) const {
  if (reusable.Contains(from)) return from;
  const auto again = reusable.runs().upper_bound(from);
  for (int64_t before = -1; before != from;)
    from = failed.NextAbsent(leased.NextAbsent(acknowledged.NextAbsent(before = from)));
  return again != reusable.runs().end() ? std::min(from, again->first) : from;
}

int64_t Job::bytes() const {
  size_t runs = acknowledged.runs().size() + leased.runs().size() + failed.runs().size();
  for (const auto& [count, indices] : attempts) runs += 4 + indices.runs().size();
  return 512 + file_bytes + 256 * lease_count + 64 * static_cast<int64_t>(runs + cut_epochs.size());
}

}  // namespace tensoryard
