#include "kernels/dataset/engine.h"

#include <map>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/await.h"
#include "google/protobuf/util/message_differencer.h"
#include "kernels/dataset/graph_survey.h"
#include "resources/names.h"
#include "wire/message_weight.h"

namespace tensoryard {
namespace {

absl::string_view Text(const Tensor& scalar) { return scalar.values<absl::string_view>()[0]; }

// A dataset's program, which after a restart is compiled when it is first needed.
class LazyProgram {
 public:
  LazyProgram(const Dataset& dataset, PipelinePtr pipeline)
      : definition_(dataset.definition()),
        constants_(dataset.constants()),
        pipeline_(std::move(pipeline)) {}

  absl::StatusOr<PipelinePtr> Get(const Allocator& allocator) {
    const MutexLock lock(mu_);
    TY_RETURN_IF_ERROR(definition_.status());
    if (pipeline_ != nullptr) return pipeline_;
    TY_ASSIGN_OR_RETURN(pipeline_,
                        CompiledPipeline::Compile(Text(definition_->graph), constants_, allocator));
    return pipeline_;
  }

 private:
  const absl::StatusOr<Dataset::Definition> definition_;
  const TensorList constants_;
  Mutex mu_;
  PipelinePtr pipeline_ ABSL_GUARDED_BY(mu_);
};

// The engine's in-memory state for one dataset: its program, and its runs by topic.
struct Playback final : Dataset::Attachment {
  ~Playback() override {
    const MutexLock lock(mu);
    for (const auto& [topic, run] : runs) run->Stop();
  }

  void Describe(ResourceInfo& info) const override {
    int64_t count = 0;
    int64_t bytes = 0;
    const MutexLock lock(mu);
    for (const auto& [topic, run] : runs) {
      count += run->is_stopped() ? 0 : 1;
      bytes += run->account().used();
    }
    if (count == 0) return;
    info.bytes += bytes;
    info.state["passes"] = count;
    info.state["pass_bytes"] = bytes;
  }

  std::shared_ptr<LazyProgram> pipeline;
  mutable Mutex mu;
  std::map<std::string, std::shared_ptr<Run>> runs ABSL_GUARDED_BY(mu);
};

Playback& PlaybackOf(Dataset& dataset, const PipelinePtr& pipeline = nullptr) {
  return static_cast<Playback&>(dataset.attachment([&] {
    auto playback = std::make_unique<Playback>();
    playback->pipeline = std::make_shared<LazyProgram>(dataset, pipeline);
    return playback;
  }));
}

// Whether two element specs are equal. They are parsed first, because they hold protobuf maps,
// which serialize in any order. An empty spec matches every spec.
absl::StatusOr<bool> HaveOneStructure(const graph::Metadata& first, const graph::Metadata& second,
                                      const Allocator& allocator) {
  if (first.element_spec().empty() || second.element_spec().empty()) return true;
  std::array<graph::Structure, 2> structures;
  TY_ASSIGN_OR_RETURN(const Reservation room,
                      ParseWeighed("element_spec", first.element_spec(), allocator, structures[0]));
  TY_ASSIGN_OR_RETURN(const Reservation more, ParseWeighed("element_spec", second.element_spec(),
                                                           allocator, structures[1]));
  return google::protobuf::util::MessageDifferencer::Equals(structures[0], structures[1]);
}

absl::StatusOr<uint64_t> RoughFingerprintOf(const Tensor& bytes, const Allocator& allocator) {
  graph::Graph graph;
  TY_ASSIGN_OR_RETURN(const Reservation room,
                      ParseWeighed("a graph", Text(bytes), allocator, graph));
  return RoughFingerprint(graph);
}

// `pipeline` is the compiled `graph`, or null if only workers can run that.
absl::StatusOr<bool> HasSamePipeline(Dataset& existing, const Tensor& graph,
                                     const PipelinePtr& pipeline, const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(const Dataset::Definition definition, existing.definition());
  if (pipeline != nullptr && definition.runner != Dataset::Runner::kWorkers) {
    TY_ASSIGN_OR_RETURN(const PipelinePtr kept,
                        existing.Named(PlaybackOf(existing).pipeline->Get(allocator)));
    return kept->fingerprint == pipeline->fingerprint;
  }
  TY_ASSIGN_OR_RETURN(const uint64_t kept, RoughFingerprintOf(definition.graph, allocator));
  TY_ASSIGN_OR_RETURN(const uint64_t given, RoughFingerprintOf(graph, allocator));
  return kept == given;
}

absl::Status CheckSameContent(Dataset& existing, const Tensor& graph, const PipelinePtr& pipeline,
                              const graph::Metadata& metadata, const Allocator& allocator) {
  TY_ASSIGN_OR_RETURN(const Dataset::Definition definition, existing.definition());
  TY_ASSIGN_OR_RETURN(const bool has_pipeline,
                      HasSamePipeline(existing, graph, pipeline, allocator));
  graph::Metadata kept_metadata;
  kept_metadata.ParseFromString(std::string(Text(definition.metadata)));
  TY_ASSIGN_OR_RETURN(const bool is_same, HaveOneStructure(kept_metadata, metadata, allocator));
  if (is_same && has_pipeline) return absl::OkStatus();
  return existing.Reject(
      "it exists with %s; delete it first, or choose another name",
      is_same ? "another pipeline or other data" : "another structure of elements");
}

}  // namespace

DatasetEngine::DatasetEngine(ResourceManager& manager, FileRoot root, std::chrono::seconds expiry,
                             RemoteRegistrar& registrar)
    : manager_(manager),
      root_(std::move(root)),
      expiry_(expiry),
      registrar_(registrar),
      helpers_(MachineThreadCount()) {}

void DatasetEngine::StartExpiry() {
  expirer_ = std::thread([this] { Expire(); });
}

DatasetEngine::~DatasetEngine() {
  {
    const MutexLock lock(mu_);
    is_stopping_ = true;
    changed_.notify_all();
    for (Run* run : runs_) run->Stop();
    while (!runs_.empty()) changed_.wait(mu_);
  }
  if (expirer_.joinable()) expirer_.join();
}

Handle DatasetEngine::NameOf(const std::string& id) {
  const size_t slash = id.find('/');
  const bool has_container = slash != std::string::npos && slash > 0 && slash + 1 < id.size() &&
                             CheckContainerName(id.substr(0, slash)).ok();
  if (!has_container) return {std::string(kDefaultContainer), id, std::string(Dataset::kKind)};
  return {id.substr(0, slash), id.substr(slash + 1), std::string(Dataset::kKind)};
}

std::string DatasetEngine::IdOf(const Handle& name) {
  const bool needs_none =
      name.container == kDefaultContainer && NameOf(name.name).name == name.name;
  return needs_none ? name.name : absl::StrCat(name.container, "/", name.name);
}

std::string DatasetEngine::GenerateName(const std::string& container) {
  Handle handle = {container};
  const int hash_slot = HashSlotOfName(handle);
  do {
    handle.name = absl::StrCat("generated-", absl::Hex(NewId(), absl::kZeroPad16));
  } while (HashSlotOfName(handle) != hash_slot);
  return handle.name;
}

absl::StatusOr<std::pair<PipelinePtr, int64_t>> DatasetEngine::Examine(
    absl::string_view graph, const TensorList& constants, const Allocator& allocator,
    const Cancellation* cancellation, const FileRoot* files) const {
  constexpr std::chrono::seconds kLongest(30);
  const auto check_wanted = [=, end = Now() + kLongest] {
    if (Now() > end)
      return absl::ResourceExhaustedError("the ops that build a pipeline may take at most 30 s");
    return cancellation != nullptr ? cancellation->Check() : absl::OkStatus();
  };
  const GraphHost host = {manager_, check_wanted, allocator};
  TY_ASSIGN_OR_RETURN(const PipelinePtr pipeline,
                      CompiledPipeline::Compile(graph, constants, host.allocator));
  TY_ASSIGN_OR_RETURN(const StagePtr last, pipeline->Build(host));
  if (files != nullptr && !pipeline->file_op.empty()) {
    const CurrentWork::Check check = [=] { return CheckWanted(cancellation); };
    const CurrentWork work(&check);
    TY_RETURN_IF_ERROR(Annotate(files->CheckIsSet(), pipeline->file_op));
    TY_RETURN_IF_ERROR(CheckFiles(*last, *files));
  }
  return std::pair(pipeline, last->cardinality);
}

void DatasetEngine::Register(Registration registration, Callback<absl::StatusOr<Handle>> done) {
  const std::string container = registration.name.container;
  helpers_.ScheduleLong(
      container, [this, registration = std::move(registration), done = std::move(done)]() mutable {
        if (const absl::Status status = Publish(registration, done); !status.ok()) done(status);
      });
}

absl::Status DatasetEngine::Publish(Registration& registration,
                                    const Callback<absl::StatusOr<Handle>>& done) {
  const Allocator allocator = {.budget = &manager_.budget().For(registration.name.container)};
  TY_RETURN_IF_ERROR(registration.graph.ChargeTo(allocator));
  DatasetPtr draft;
  if (registration.draft) {
    TY_ASSIGN_OR_RETURN(draft, manager_.Find<Dataset>(*registration.draft));
  }
  const TensorList constants = draft != nullptr ? draft->constants() : TensorList();
  const FileRoot files = root_.ConfinedTo(registration.folders);
  const auto examined = Examine(Text(registration.graph), constants, allocator,
                                registration.cancellation.get(), &files);
  if (!registration.has_workers || absl::IsCancelled(examined.status()))
    TY_RETURN_IF_ERROR(examined.status());
  const PipelinePtr pipeline = examined.ok() ? examined->first : nullptr;

  graph::Metadata& metadata = registration.metadata;
  if (!registration.knows_cardinality || metadata.cardinality() < Stage::kUnknown)
    metadata.set_cardinality(examined.ok() ? examined->second : Stage::kUnknown);
  if (metadata.compression() == 0) metadata.set_compression(1);  // TensorFlow's readers fail on 0.
  Dataset::Definition definition = {
      .graph = registration.graph,
      .expires = registration.name.name.empty(),
      .cardinality = metadata.cardinality(),
      .element = pipeline ? pipeline->ElementSpec() : "only for TensorFlow's workers",
      .folders = registration.folders,
      .runner = pipeline ? registration.runner : Dataset::Runner::kWorkers};
  TY_ASSIGN_OR_RETURN(definition.metadata, TextScalar(metadata.SerializeAsString(), allocator));

  auto finish = [this, graph = registration.graph, pipeline, metadata, allocator,
                 done](const absl::StatusOr<ResourceManager::Opened>& opened) {
    if (!opened.ok()) return done(opened.status());
    auto& dataset = static_cast<Dataset&>(*opened->entry->resource);
    dataset.NoteUse();
    if (opened->created) {
      PlaybackOf(dataset, pipeline);
      return done(opened->entry->handle);
    }
    helpers_.ScheduleLong(dataset.container(), [graph, pipeline, metadata, allocator, done,
                                                &dataset, entry = opened->entry] {
      const absl::Status same = CheckSameContent(dataset, graph, pipeline, metadata, allocator);
      done(same.ok() ? absl::StatusOr<Handle>(entry->handle) : same);
    });
  };
  // Registration needs no receipt: with a name it is idempotent, and the extra dataset that a retry
  // creates under a generated name expires.
  const Origin origin = {.cancellation = registration.cancellation};
  if (registration.draft) {
    auto commit = [=, this, handle = *registration.draft](const absl::Status& status) {
      status.ok() ? manager_.CommitDraft(handle, /*keep_existing=*/true, origin, finish)
                  : done(status);
    };
    manager_.committer().Submit(draft->Define(definition), origin, std::move(commit));
    return absl::OkStatus();
  }
  if (definition.expires) registration.name.name = GenerateName(registration.name.container);
  TY_ASSIGN_OR_RETURN(const Handle name, Canonical(registration.name, Dataset::kKind));
  auto create = [definition](const Handle& handle,
                             WritePlan& plan) -> absl::StatusOr<std::shared_ptr<Resource>> {
    const DatasetPtr dataset = Dataset::Create(handle, plan.allocator());
    TY_RETURN_IF_ERROR(dataset->Define(definition).plan(plan));
    return dataset;
  };
  manager_.FindOrCreate(name, std::move(create), origin, std::move(finish));
  return absl::OkStatus();
}

std::shared_ptr<Run> DatasetEngine::FindRun(Dataset& dataset, const std::string& topic) {
  const Playback& playback = PlaybackOf(dataset);
  const MutexLock lock(playback.mu);
  const auto found = playback.runs.find(topic);
  return found != playback.runs.end() && !found->second->is_stopped() ? found->second : nullptr;
}

void DatasetEngine::EndRun(Dataset& dataset, const std::string& topic) {
  Playback& playback = PlaybackOf(dataset);
  const MutexLock lock(playback.mu);
  if (const auto ended = playback.runs.extract(topic)) ended.mapped()->Stop();
}

absl::StatusOr<std::shared_ptr<Run>> DatasetEngine::RunOf(
    Dataset& dataset, const std::string& topic, Run::Options options,
    const std::function<void(Run::Options&)>& complete) {
  if (auto run = FindRun(dataset, topic); run != nullptr && run->Matches(options)) return run;
  EndRun(dataset, topic);
  Playback& playback = PlaybackOf(dataset);
  TY_ASSIGN_OR_RETURN(const Dataset::Definition definition, dataset.definition());
  complete(options);
  MemoryBudget& budget = manager_.budget().For(dataset.container());
  options.account = budget.OpenAccount();
  options.container = std::string(dataset.container());
  options.root = root_.ConfinedTo(definition.folders);
  options.pipeline = [pipeline = playback.pipeline, &budget] {
    return pipeline->Get({.budget = &budget, .share_of_spare = 0.5});
  };
  options.wake = [weak = dataset.weak_from_this(), topic, &committer = manager_.committer()] {
    if (const auto alive = std::static_pointer_cast<Dataset>(weak.lock()))
      committer.Submit(alive->Wake(topic), {}, [](const absl::Status&) {});
  };
  auto run = std::make_shared<Run>(std::move(options));
  const MutexLock lock(mu_);
  if (!MakeRoomForRun()) {
    return dataset.Fail(absl::StatusCode::kResourceExhausted,
                        "readers are waiting for %d passes over datasets, which is the limit",
                        kMaxRuns);
  }
  try {
    std::thread([this, run] {
      run->Work(manager_, helpers_);
      const MutexLock ending(mu_);
      runs_.erase(run.get());
      changed_.notify_all();
    }).detach();
  } catch (const std::system_error& error) {
    return dataset.Fail(absl::StatusCode::kResourceExhausted,
                        "the system has no thread for a pass: %s", error.what());
  }
  runs_.insert(run.get());
  const MutexLock playback_lock(playback.mu);
  std::erase_if(playback.runs, [](const auto& entry) { return entry.second->is_stopped(); });
  return playback.runs[topic] = run;
}

std::vector<DatasetEngine::RankedRun> DatasetEngine::RankRuns() const {
  std::vector<RankedRun> runs;
  for (Run* run : runs_) {
    if (!run->is_stopped()) runs.push_back({run, run->idle_since(), run->account().used()});
  }
  std::ranges::sort(runs, {},
                    [](const RankedRun& each) { return std::pair(each.idle_since, -each.bytes); });
  return runs;
}

bool DatasetEngine::MakeRoomForRun() {
  if (runs_.size() < kMaxRuns) return true;
  const std::vector<RankedRun> runs = RankRuns();
  if (runs.size() < kMaxRuns) return true;
  if (runs.front().idle_since == kNever) return false;
  runs.front().run->Stop();
  return true;
}

int64_t DatasetEngine::Reclaim(const MemoryBudget& budget, int64_t bytes, Instant idle_before) {
  const MutexLock lock(mu_);
  int64_t freed = 0;
  for (const auto& [run, idle_since, held] : RankRuns()) {
    if (freed >= bytes || idle_since > idle_before) break;
    if (!budget.Contains(run->account())) continue;
    freed += held;
    run->GiveWay();
  }
  return freed;
}

void DatasetEngine::Expire() {
  const auto period = std::min<Micros>(Micros(expiry_) / 4, std::chrono::minutes(10));
  while (true) {
    {
      const MutexLock lock(mu_);
      const Instant due = Now() + period;
      while (!is_stopping_ && Now() < due) changed_.wait_until(mu_, due);
      if (is_stopping_) return;
    }
    for (const EntryPtr& entry : manager_.catalog().SharedEntries("")) {
      if (entry->destination || entry->handle.kind != Dataset::kKind) continue;
      if (!static_cast<const Dataset&>(*entry->resource).HasExpired(Now() - expiry_)) continue;
      // A dataset that cannot be deleted now is tried again in the next round.
      Await<absl::StatusOr<int64_t>>([&](const auto& deleted) {
        manager_.Delete(entry->handle, {}, deleted);
      }).IgnoreError();
    }
  }
}

}  // namespace tensoryard
