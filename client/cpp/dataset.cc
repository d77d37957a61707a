#include "client/cpp/dataset.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/text.h"
#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/renewer.h"
#include "tensor/status.h"

namespace tensoryard::client {
namespace {

using Work = std::function<absl::Status(const TensorList&)>;

constexpr int64_t kMaxPageElements = 8192;
// A job's page is sized to take about this long, because a dead reader's page is processed again.
constexpr absl::Duration kPageTime = absl::Milliseconds(50);
// After this long, the rest of a page goes back to the other readers.
constexpr absl::Duration kLongestPageTime = absl::Milliseconds(250);
constexpr CallOptions kFarewell = {absl::Seconds(2)};

const Tensor& IndicesOf(const Outputs& page) { return std::get<Tensor>(page.at(0)); }
bool IsLast(const Outputs& page) { return std::get<Tensor>(page.at(3)).values<bool>()[0]; }

// Calls `work` on each element of `page`, and increments `finished` for each that succeeds. Stops
// early once an element finishes after `until`.
absl::Status WorkThrough(const Outputs& page, const Work& work, int64_t& finished,
                         absl::Time until = absl::InfiniteFuture()) {
  const auto counts = std::get<Tensor>(page.at(1)).values<int64_t>();
  const auto& values = std::get<TensorList>(page.at(2));
  for (size_t group = 0; group < counts.size(); ++group) {
    TensorList element(values.size() / counts.size());
    for (int64_t row = 0; row < counts[group]; ++row, ++finished) {
      if (finished > 0 && until != absl::InfiniteFuture() && absl::Now() > until)
        return absl::OkStatus();
      for (size_t i = 0; i < element.size(); ++i) {
        const Tensor& stack = values[group * element.size() + i];
        TY_ASSIGN_OR_RETURN(element[i],
                            stack.Rows(row, row + 1).Reshape(Dims(stack.shape()).subspan(1)));
      }
      TY_RETURN_IF_ERROR(work(element));
    }
  }
  return absl::OkStatus();
}

// Returns a function that makes the ops DatasetJobAck, DatasetJobTake and so on, for one reader.
auto OpsOfNewReader(const Handle& dataset, const ReadOptions& options) {
  return [&dataset, &options, reader = RandomId()](const std::string& verb) {
    return Op{"DatasetJob" + verb,
              {{"dataset", dataset}, {"reader", reader}},
              {{"job", options.job}, {"epoch", options.epoch}}};
  };
}

// Completes a DatasetJobTake. `previous` is the ticket of the reader's last page, or 0.
Op ForPage(Op take, int64_t size, const Tensor& ticket, const Tensor& previous,
           const ReadOptions& options) {
  take.inputs.insert(take.inputs.end(), {{"ticket", ticket}, {"previous", previous}});
  take.attrs.insert({{"max_elements", size},
                     {"lease", absl::ToDoubleSeconds(options.lease)},
                     {"max_attempts", options.max_attempts},
                     {"allow_failed", options.allow_failed}});
  return take;
}

// The name of a dataset that was registered as `name`, and has got `id`.
std::string RegisteredName(const std::string& name, const Tensor& id) {
  const absl::string_view text = id.values<absl::string_view>()[0];
  return name.empty() ? std::string(text.substr(text.rfind('/') + 1)) : name;
}

}  // namespace

// For each job, the epoch before which this client has seen all end. The daemon can then refuse to
// skip an epoch that a rollback has brought back.
class Dataset::Progress {
 public:
  int64_t Get(const std::string& job) {
    const std::lock_guard lock(mu_);
    return reached_[job];
  }
  void Set(const std::string& job, int64_t epoch) {
    const std::lock_guard lock(mu_);
    reached_[job] = epoch;
  }

 private:
  std::mutex mu_;
  std::map<std::string, int64_t> reached_;
};

Dataset::Dataset(std::shared_ptr<Connection> connection, Handle handle)
    : Resource(std::move(connection), std::move(handle)), progress_(std::make_shared<Progress>()) {}

absl::StatusOr<Outputs> Dataset::TakePage(Op take, const ReadOptions& options) const {
  take.inputs.emplace_back("reached", Tensor::Scalar(progress_->Get(options.job)));
  TY_ASSIGN_OR_RETURN(Outputs page, connection_->RunWaiting(take, options.call));
  progress_->Set(options.job, options.epoch + (IsLast(page) ? 1 : 0));
  return page;
}

absl::StatusOr<Dataset> Container::OpenDataset(const std::string& name,
                                               const CallOptions& options) const {
  TY_ASSIGN_OR_RETURN(const ResourceInfo info,
                      connection_->Describe({name_, name, "dataset"}, options));
  return Dataset(connection_, info.handle);
}

absl::StatusOr<Dataset> Container::RegisterDataset(const std::string& name,
                                                   const Pipeline& pipeline,
                                                   const CallOptions& options) const {
  return RegisterGraph(name, pipeline.SerializeGraph(), pipeline.SerializeElementSpec(), options);
}

absl::StatusOr<Pipeline> Container::ColumnSource(const std::string& name, const std::string& format,
                                                 const StringList& patterns,
                                                 const StringList& columns,
                                                 const CallOptions& options) const {
  const auto texts = [](const StringList& list) {
    return Tensor::Vector<absl::string_view>(
        std::vector<absl::string_view>(list.begin(), list.end()));
  };
  const Op find = {"DatasetFindColumns",
                   {{"patterns", texts(patterns)}, {"columns", texts(columns)}},
                   {{"format", format}, {"container", name_}, {"requested_dataset_id", name}}};
  TY_ASSIGN_OR_RETURN(const Outputs found, connection_->Run(find, options));
  std::map<std::string, size_t> places;
  for (const Tensor& path : std::get<TensorList>(found.at(1)))
    places.emplace(absl::StrJoin(path.values<absl::string_view>(), "."), places.size());
  Pipeline source({"ColumnFileDataset",
                   {std::get<Tensor>(found.at(0)), Tensor::Scalar<absl::string_view>(format)}});
  Pipeline::Stage& stage = source.stages_.front();
  std::vector<int64_t> ranks;
  for (const auto& [column, place] : places) {
    const auto number = static_cast<int>(std::get<Tensor>(found.at(2)).values<int64_t>()[place]);
    TY_ASSIGN_OR_RETURN(stage.dtypes.emplace_back(), DTypeFromNumber(number));
    stage.shapes.push_back({ToShape(std::get<TensorList>(found.at(3))[place].values<int64_t>())});
    ranks.push_back(std::ssize(stage.shapes.back().dims));
    source.names_.push_back(column);
  }
  stage.arguments.insert(stage.arguments.end(),
                         {texts(source.names_), Tensor::Vector<int64_t>(ranks)});
  for (const DType dtype : stage.dtypes)
    stage.arguments.push_back(Tensor::Zeros(dtype, {0}).value());
  return source;
}

absl::StatusOr<Dataset> Container::RegisterGraph(const std::string& name, absl::string_view graph,
                                                 const std::string& element_spec,
                                                 const CallOptions& options) const {
  const Tensor none = Tensor::Scalar<absl::string_view>("");
  const Op op = {"RegisterDatasetV2",
                 {{"dataset", Tensor::Scalar(graph)}, {"address", none}, {"protocol", none}},
                 {{"container", name_},
                  {"requested_dataset_id", name},
                  {"element_spec", Bytes{element_spec}}}};
  TY_ASSIGN_OR_RETURN(const Tensor id, connection_->RunFor<Tensor>(op, options));
  return OpenDataset(RegisteredName(name, id), options);
}

absl::StatusOr<Dataset> Container::CopyDataset(const std::string& name, const Dataset& original,
                                               const CallOptions& options) const {
  const auto fetch = [&](int64_t constant) {
    return original.connection_->Run(
        {"DatasetDefinition", {{"dataset", original.handle()}}, {{"constant", constant}}}, options);
  };
  TY_ASSIGN_OR_RETURN(const Outputs graph, fetch(-1));
  TY_ASSIGN_OR_RETURN(const Tensor metadata,
                      original.connection_->RunFor<Tensor>(
                          {"DatasetMetadata", {{"dataset", original.handle()}}}, options));
  const Attrs names = {{"container", name_}, {"requested_dataset_id", name}};
  const Tensor none = Tensor::Scalar<absl::string_view>("");
  const auto send = [&]() -> absl::StatusOr<Tensor> {
    Op op = {"RegisterDatasetV2",
             {{"dataset", std::get<Tensor>(graph.at(0))}, {"address", none}, {"protocol", none}},
             names};
    op.attrs["metadata"] = Bytes{std::string(metadata.values<absl::string_view>()[0])};
    if (original.connection_ == connection_)
      op.attrs["copy_of"] = original.handle().container + "/" + original.handle().name;
    const int64_t count = std::get<Tensor>(graph.at(1)).values<int64_t>()[0];
    if (count == 0) return connection_->RunFor<Tensor>(op, options);
    TY_ASSIGN_OR_RETURN(const auto scope, connection_->OpenScope(options));
    TY_ASSIGN_OR_RETURN(const Handle draft, connection_->RunFor<Handle>({"DatasetDraft", {}, names},
                                                                        options, scope->id()));
    for (int64_t number = 0; number < count; ++number) {
      TY_ASSIGN_OR_RETURN(const Outputs constant, fetch(number));
      const Op append = {
          "DatasetDraftAppend",
          {{"draft", draft}, {"constants", TensorList{std::get<Tensor>(constant.at(0))}}}};
      TY_RETURN_IF_ERROR(connection_->Run(append, options).status());
    }
    op.inputs.emplace_back("draft", draft);
    return connection_->RunFor<Tensor>(op, options);
  };
  TY_ASSIGN_OR_RETURN(const Tensor id, connection_->StartOverAfterOutage(send));
  return OpenDataset(RegisteredName(name, id), options);
}

absl::Status Dataset::ReadWhole(const Work& work, const ReadOptions& options) const {
  const Op end = {"DatasetReadEnd", {{"dataset", handle()}, {"reader", RandomId()}}};
  const absl::Cleanup farewell = [&] { connection_->Run(end, kFarewell).IgnoreError(); };
  Op read = {
      "DatasetRead", end.inputs, {{"epoch", options.epoch}, {"max_elements", kMaxPageElements}}};
  read.inputs.insert(read.inputs.end(), {{"seed", RandomId()}, {"start", Tensor()}});
  for (int64_t start = 0;;) {
    read.inputs.back().second = Tensor::Scalar(start);
    TY_ASSIGN_OR_RETURN(const Outputs page, connection_->RunWaiting(read, options.call));
    TY_RETURN_IF_ERROR(WorkThrough(page, work, start));
    if (IsLast(page)) return absl::OkStatus();
  }
}

absl::Status Dataset::Read(const Work& work, const ReadOptions& options) const {
  if (options.job.empty()) return ReadWhole(work, options);
  const auto job_op = OpsOfNewReader(handle(), options);
  Op release = job_op("Release");
  const absl::Cleanup farewell = [&] { connection_->Run(release, kFarewell).IgnoreError(); };
  const std::jthread keeper =
      StartRenewing(options.lease, [&] { connection_->Run(job_op("Renew"), {}).IgnoreError(); });
  Tensor ticket = Tensor::Scalar<int64_t>(0);
  for (int64_t size = 1;;) {
    const Tensor previous = std::exchange(ticket, RandomId());
    const Op take = ForPage(job_op("Take"), size, ticket, previous, options);
    TY_ASSIGN_OR_RETURN(const Outputs page, TakePage(take, options));
    if (IsLast(page)) return absl::OkStatus();
    const absl::Time start = absl::Now();
    int64_t finished = 0;
    absl::Status worked = WorkThrough(page, work, finished, start + kLongestPageTime);
    size = absl::Now() - start > kPageTime ? std::max<int64_t>(size / 2, 1)
                                           : std::clamp(2 * finished, size, kMaxPageElements);
    if (!worked.ok() && !absl::IsCancelled(worked))
      release.inputs.emplace_back("failed", IndicesOf(page).Rows(finished, finished + 1));
    Op ack = job_op("Ack");
    ack.inputs.emplace_back("indices", IndicesOf(page).Rows(0, finished));
    worked.Update(connection_->Run(ack, {}).status());
    TY_RETURN_IF_ERROR(worked);
    if (absl::Now() - start > kLongestPageTime) size = 1;
    if (finished < IndicesOf(page).size())
      TY_RETURN_IF_ERROR(connection_->Run(job_op("Release"), {}).status());
  }
}

absl::StatusOr<LeasedElement> Dataset::Take(const ReadOptions& options) const {
  const auto job_op = OpsOfNewReader(handle(), options);
  // Naming a previous page, even one that never was, makes an unfinished epoch's end an error.
  const Op take = ForPage(job_op("Take"), 1, RandomId(), RandomId(), options);
  Outputs page;
  do {
    TY_ASSIGN_OR_RETURN(page, TakePage(take, options));
    if (IsLast(page)) {
      return Error(absl::StatusCode::kOutOfRange, "%s: the job %s has finished epoch %d",
                   handle().ToString(), Quote(options.job), options.epoch);
    }
  } while (IndicesOf(page).size() == 0);
  LeasedElement element = {.index = IndicesOf(page).values<int64_t>()[0],
                           .ack = job_op("Ack"),
                           .release = job_op("Release"),
                           .renew = job_op("Renew")};
  element.renew.attrs["must_hold"] = true;
  element.release.inputs.emplace_back("failed", IndicesOf(page));
  element.ack.inputs.emplace_back("indices", IndicesOf(page));
  const auto keep = [&element](const TensorList& components) {
    element.components = components;
    return absl::OkStatus();
  };
  int64_t finished = 0;
  TY_RETURN_IF_ERROR(WorkThrough(page, keep, finished));
  return element;
}

absl::StatusOr<std::vector<JobInfo>> Dataset::ListJobs(const CallOptions& options) const {
  std::vector<Op> ops = {{"DatasetJobs", {{"dataset", handle()}}},
                         {"DatasetJobsFailed", {{"dataset", handle()}}}};
  for (Op& op : ops) op.is_in_transaction = true;
  std::vector<Outputs> outputs;
  TY_RETURN_IF_ERROR(connection_->Execute(ops, 0, options, outputs));
  const Outputs& columns = outputs.at(0);
  std::vector<JobInfo> jobs;
  for (const absl::string_view name : std::get<Tensor>(columns.at(0)).values<absl::string_view>()) {
    const auto cell = [&](size_t column) {
      return std::get<Tensor>(columns.at(column)).values<int64_t>().at(jobs.size());
    };
    jobs.push_back({std::string(name), cell(1), cell(2), cell(3),
                    cell(4) >= 0 ? std::optional(cell(4)) : std::nullopt});
    const auto runs =
        std::get<TensorList>(outputs.at(1).at(1)).at(jobs.size() - 1).values<int64_t>();
    for (size_t i = 0; i < runs.size(); i += 2) {
      for (int64_t index = runs[i]; index < runs[i + 1]; ++index)
        jobs.back().failed.push_back(index);
    }
  }
  return jobs;
}

absl::Status Dataset::Requeue(const std::string& job, const CallOptions& options) const {
  return connection_->Run({"DatasetJobRequeue", {{"dataset", handle()}}, {{"job", job}}}, options)
      .status();
}

absl::Status Dataset::DeleteJob(const std::string& job, const CallOptions& options) const {
  progress_->Set(job, 0);
  return connection_->Run({"DatasetJobDelete", {{"dataset", handle()}}, {{"job", job}}}, options)
      .status();
}

}  // namespace tensoryard::client
