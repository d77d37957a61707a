#include "resources/dataset/job.h"

#include <algorithm>

namespace tensoryard {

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
  if (!change.reader_leases) return;
  if (const auto before = readers.extract(change.reader)) {
    for (const auto& [ticket, indices] : before.mapped().leases) leased.Remove(indices);
    lease_count -= std::ssize(before.mapped().leases);
  }
  for (const auto& [ticket, indices] : change.reader_leases->leases) leased.Add(indices);
  lease_count += std::ssize(change.reader_leases->leases);
  if (!change.reader_leases->leases.empty()) readers.emplace(change.reader, *change.reader_leases);
}

int64_t Job::NextFree(int64_t from, const IndexSet& reusable) const {
  if (reusable.Contains(from)) return from;
  const auto again = reusable.runs().upper_bound(from);
  for (int64_t before = -1; before != from;)
    from = leased.NextAbsent(acknowledged.NextAbsent(before = from));
  return again != reusable.runs().end() ? std::min(from, again->first) : from;
}

int64_t Job::bytes() const {
  return 512 + file_bytes + 256 * lease_count +
         64 *
             (std::ssize(acknowledged.runs()) + std::ssize(leased.runs()) + std::ssize(cut_epochs));
}

}  // namespace tensoryard
