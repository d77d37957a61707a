#include "server/tf_data/iterations.h"

#include "base/text.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxJobNameBytes = 4096;

// Ids are random, so that an id from before a restart does not match a new job or client.
int64_t NewIdFor(const Handle& dataset) {
  return static_cast<int64_t>((NewId() >> 12) + 1) * kHashSlotCount + HashSlotOfName(dataset);
}

absl::Status Forgotten() {
  return absl::NotFoundError(
      "the daemon no longer knows this iteration: it has restarted, or the iterator was long "
      "unused");
}

}  // namespace

absl::StatusOr<int64_t> Iterations::OpenJob(const Handle& dataset, int sharding,
                                            const std::optional<std::string>& name) {
  if (name && name->size() > kMaxJobNameBytes)
    return Invalid("job_name may have at most %d bytes", kMaxJobNameBytes);
  const MutexLock lock(mu_);
  TY_RETURN_IF_ERROR(MakeRoom());
  if (const auto named = name ? named_jobs_.find(*name) : named_jobs_.end();
      named != named_jobs_.end()) {
    Job& job = jobs_.at(named->second);
    if (engine_.manager().FindEntry(job.dataset).ok()) {
      if (job.sharding != sharding)
        return Invalid("the job %s exists with another processing_mode", Quote(named->first));
      job.last_use = Now();
      return named->second;
    }
    EraseJob(named->second);
  }
  const int64_t id = NewIdFor(dataset);
  jobs_.emplace(id, Job{dataset, sharding, name});
  if (name) named_jobs_.emplace(*name, id);
  return id;
}

absl::StatusOr<int64_t> Iterations::Join(int64_t job_id, int64_t repetition) {
  const MutexLock lock(mu_);
  TY_RETURN_IF_ERROR(MakeRoom());
  const auto found = jobs_.find(job_id);
  if (found == jobs_.end()) return Forgotten();
  Job& job = found->second;
  IterationPtr& iteration = job.iterations[repetition];
  if (iteration == nullptr) {
    ++iteration_count_;
    iteration = std::make_shared<Iteration>();
    iteration->dataset = job.dataset;
    // As in TensorFlow's own service, each epoch starts afresh, so only an unseeded shuffle differs
    // between epochs.
    iteration->cursor = std::make_shared<Cursor>(Cursor{NewIdFor(job.dataset), {.seed = NewId()}});
  }
  ++job.clients;
  ++iteration->clients;
  const int64_t id = NewIdFor(job.dataset);
  clients_.emplace(id, Client{job_id, iteration});
  return id;
}

absl::StatusOr<Iterations::IterationPtr> Iterations::IterationOf(int64_t id) {
  const MutexLock lock(mu_);
  const auto client = clients_.find(id);
  if (client == clients_.end()) return Forgotten();
  client->second.last_use = Now();
  return client->second.iteration;
}

void Iterations::Release(int64_t id) {
  IterationPtr ended;
  {
    const MutexLock lock(mu_);
    const auto client = clients_.extract(id);
    const auto job = client ? jobs_.find(client.mapped().job) : jobs_.end();
    if (job == jobs_.end()) return;
    job->second.last_use = Now();
    ended = client.mapped().iteration;
    if (--job->second.clients == 0 && !job->second.name) EraseJob(job->first);
    if (--ended->clients > 0) return;
  }
  const absl::StatusOr<DatasetPtr> dataset = engine_.manager().Find<Dataset>(ended->dataset);
  if (!dataset.ok()) return;
  engine_.manager().committer().Submit(EndReading(engine_, **dataset, ended->cursor->reader), {},
                                       [](const absl::Status&) {});
}

void Iterations::EraseJob(int64_t id) {
  const auto job = jobs_.extract(id);
  iteration_count_ -= job.mapped().iterations.size();
  if (const auto& name = job.mapped().name) named_jobs_.erase(*name);
}

absl::Status Iterations::MakeRoom() {
  if (const Instant now = Now(); now - last_sweep_ > std::chrono::minutes(1)) {
    last_sweep_ = now;
    for (auto client = clients_.begin(); client != clients_.end();) {
      const bool is_silent = now - client->second.last_use > kClientMemory;
      if (const auto job = jobs_.find(client->second.job); is_silent && job != jobs_.end())
        --job->second.clients;
      if (is_silent) --client->second.iteration->clients;
      client = is_silent ? clients_.erase(client) : std::next(client);
    }
    for (auto next = jobs_.begin(); next != jobs_.end();) {
      const auto& [id, job] = *next++;
      if (job.clients == 0 && now - job.last_use > kJobMemory) EraseJob(id);
    }
  }
  if (jobs_.size() + clients_.size() + iteration_count_ < kMaxEntries) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "the daemon has %d tf.data jobs, epochs and iterators, which is the limit",
               kMaxEntries);
}

}  // namespace tensoryard
