// Reading a dataset: the whole of it, or a share of a named job.
#include <algorithm>

#include "kernels/dataset/engine.h"
#include "kernels/dataset/reading.h"
#include "kernels/op_context.h"
#include "kernels/stateless/stateless.h"
#include "resources/names.h"

namespace tensoryard {
namespace {

constexpr int64_t kMaxPageElements = 1 << 16;

OpDef ReaderOp(const std::string& name) {
  return OpDef(name)
      .Reads("dataset", Dataset::kKind)
      .Input("reader", DType::kInt64)
      .AttrOr("epoch", int64_t{0});
}
OpDef JobOp(const std::string& verb) {
  return ReaderOp("DatasetJob" + verb).Attr("job", AttrType::kString).MayWrite().Frees();
}

OpDef WithPage(OpDef def) {
  return def.AttrOr("max_elements", int64_t{1024})
      .AttrOr("max_bytes", int64_t{1 << 20})
      .Output("indices")
      .Output("counts")
      .ListOutput("values")
      .Output("done")
      .Waits();
}

absl::StatusOr<int64_t> Within(absl::string_view name, const absl::StatusOr<int64_t>& value,
                               int64_t lowest, int64_t highest) {
  if (!value.ok() || (*value >= lowest && *value <= highest)) return value;
  return Invalid("%s must be from %d to %d, got %d", name, lowest, highest, *value);
}

absl::StatusOr<int64_t> AttrWithin(const OpContext& ctx, absl::string_view name, int64_t lowest,
                                   int64_t highest) {
  return Within(name, ctx.attr<int64_t>(name), lowest, highest);
}

absl::StatusOr<std::shared_ptr<Page>> EmptyPage(const OpContext& ctx, int64_t least_elements) {
  auto page = std::make_shared<Page>();
  TY_ASSIGN_OR_RETURN(page->max_elements,
                      AttrWithin(ctx, "max_elements", least_elements, kMaxPageElements));
  TY_ASSIGN_OR_RETURN(page->target_bytes, AttrWithin(ctx, "max_bytes", 1, INT64_MAX));
  const ReplyRoom room = ctx.reply_room();
  page->max_bytes = room.bytes;
  page->bytes_of = room.bytes_of;
  return page;
}

// Consecutive small elements of the same shapes are stacked, so that each costs the client little.
// A large element forms a group of its own, which needs no copy.
absl::StatusOr<Outputs> PageOutputs(const Page& page, const Allocator& allocator) {
  constexpr int64_t kMaxStackedBytes = 16 << 10;
  const auto can_join = [](const Tensor& a, const Tensor& b) {
    return a.shape() == b.shape() && a.data_bytes() <= kMaxStackedBytes;
  };
  std::vector<int64_t> counts;
  TensorList values;
  for (auto first = page.elements.begin(); first != page.elements.end(); first += counts.back()) {
    const auto end = std::find_if(first + 1, page.elements.end(), [&](const Element& next) {
      return !std::ranges::equal(*first, next, can_join);
    });
    counts.push_back(end - first);
    for (size_t component = 0; component < first->size(); ++component) {
      TensorList parts;
      for (auto element = first; element != end; ++element) parts.push_back((*element)[component]);
      TY_ASSIGN_OR_RETURN(values.emplace_back(), Stack(parts, allocator));
    }
  }
  return Outputs{Tensor::Vector<int64_t>(page.indices), Tensor::Vector<int64_t>(counts),
                 std::move(values), Tensor::Scalar(page.is_last)};
}

// If a restore replaces the dataset while the op waits, the kernel `again` runs on the new one.
absl::Status Answer(OpContext& ctx, Write write, const std::shared_ptr<Page>& page, Kernel again) {
  auto finish = [&ctx, page, again, dataset = write.targets.front()](absl::Status status) {
    if (status.ok()) return ctx.Finish(PageOutputs(*page, ctx.scratch()));
    if (absl::IsNotFound(status) && dataset->is_retired() &&
        !absl::IsNotFound(ctx.resource<Dataset>("dataset").status()))
      status = again(ctx);
    if (!status.ok()) ctx.Finish(status);
  };
  ctx.Submit(std::move(write), ctx.origin(), std::move(finish));
  return absl::OkStatus();
}

// Gives a kernel the engine and the dataset, and prefixes its errors with the dataset's name.
template <absl::Status (*kKernel)(OpContext&, DatasetEngine&, Dataset&)>
absl::Status OnDataset(OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(DatasetEngine* const engine, ctx.datasets());
  TY_ASSIGN_OR_RETURN(const DatasetPtr dataset, ctx.resource<Dataset>("dataset"));
  TY_RETURN_IF_ERROR(dataset->definition().status());
  return dataset->Named(kKernel(ctx, *engine, *dataset));
}

absl::Status Read(OpContext& ctx, DatasetEngine& engine, Dataset& dataset) {
  const auto cursor = std::make_shared<Cursor>();
  TY_ASSIGN_OR_RETURN(cursor->reader, ctx.IntegerInput("reader"));
  TY_ASSIGN_OR_RETURN(cursor->pass.seed, ctx.IntegerInput("seed"));
  TY_ASSIGN_OR_RETURN(cursor->next,
                      Within("start", ctx.IntegerInput("start"), 0, IndexSet::kEnd / 2));
  TY_ASSIGN_OR_RETURN(cursor->pass.epoch, AttrWithin(ctx, "epoch", 0, INT32_MAX));
  TY_ASSIGN_OR_RETURN(cursor->shards, AttrWithin(ctx, "num_shards", 1, INT32_MAX));
  TY_ASSIGN_OR_RETURN(cursor->shard, AttrWithin(ctx, "shard", 0, cursor->shards - 1));
  TY_ASSIGN_OR_RETURN(const auto page, EmptyPage(ctx, 1));
  return Answer(ctx, ReadAt(engine, dataset, cursor, page), page, ctx.call().def->kernel);
}
TY_REGISTER_OP(
    WithPage(ReaderOp("DatasetRead")
                 .RunsAlone()
                 .Input("seed", DType::kInt64)
                 .Input("start", DType::kInt64)
                 .AttrOr("num_shards", int64_t{1})
                 .AttrOr("shard", int64_t{0}))
        .Doc("A page of the elements from index `start` on, or of those whose index leaves `shard` "
             "when divided by `num_shards`. `reader` is a random number that keeps one pass going "
             "from page to page, and `seed` is for the shuffles that have none. The elements come "
             "in groups of `counts`, and `values` has each group's components, stacked along a new "
             "first axis. `done` comes with the last page."),
    OnDataset<Read>);

absl::Status EndRead(OpContext& ctx, DatasetEngine& engine, Dataset& dataset) {
  TY_ASSIGN_OR_RETURN(const int64_t reader, ctx.IntegerInput("reader"));
  return ctx.Commit(EndReading(engine, dataset, reader));
}
TY_REGISTER_OP(OpDef("DatasetReadEnd")
                   .RunsAlone()
                   .Reads("dataset", Dataset::kKind)
                   .Input("reader", DType::kInt64)
                   .Doc("Frees what was prepared for a reader that stops before the end."),
               OnDataset<EndRead>);

absl::StatusOr<JobReader> JobReaderOf(const OpContext& ctx) {
  JobReader who = {ctx.attr<std::string>("job")};
  TY_RETURN_IF_ERROR(CheckLabels("job", {who.job}, 1));
  TY_ASSIGN_OR_RETURN(who.epoch, AttrWithin(ctx, "epoch", 0, INT32_MAX));
  TY_ASSIGN_OR_RETURN(who.reader, ctx.IntegerInput("reader"));
  return who;
}

template <bool kHasWaited>
absl::Status Take(OpContext& ctx, DatasetEngine& engine, Dataset& dataset) {
  TY_ASSIGN_OR_RETURN(const JobReader who, JobReaderOf(ctx));
  JobTake take = {.waits_for_others = ctx.attr<bool>("wait_for_others")};
  TY_ASSIGN_OR_RETURN(take.ticket, Within("ticket", ctx.IntegerInput("ticket"), 1, INT64_MAX));
  if (ctx.optional_input("previous")) {
    TY_ASSIGN_OR_RETURN(take.previous, ctx.IntegerInput("previous"));
  }
  if (ctx.optional_input("reached")) {
    TY_ASSIGN_OR_RETURN(take.reached, ctx.IntegerInput("reached"));
  }
  TY_ASSIGN_OR_RETURN(take.lease_duration, DurationFromSeconds("lease", ctx.attr<double>("lease")));
  if (take.lease_duration == Micros(0)) return Invalid("lease must be positive");
  TY_ASSIGN_OR_RETURN(take.max_attempts, AttrWithin(ctx, "max_attempts", 0, Job::kMaxAttempts));
  take.allows_failed = ctx.attr<bool>("allow_failed");
  take.is_under_way = kHasWaited || take.previous != 0;
  TY_ASSIGN_OR_RETURN(const auto page, EmptyPage(ctx, 0));
  return Answer(ctx, TakeFromJob(engine, dataset, who, take, page), page, OnDataset<Take<true>>);
}
TY_REGISTER_OP(
    WithPage(JobOp("Take")
                 .Input("ticket", DType::kInt64)
                 .OptionalInput("previous", DType::kInt64)
                 .OptionalInput("reached", DType::kInt64)
                 .AttrOr("lease", 30.0)
                 .AttrOr("wait_for_others", true)
                 .AttrOr("max_attempts", int64_t{5})
                 .AttrOr("allow_failed", false))
        .Doc("Leases a page of the job's elements, in the form of DatasetRead, to `reader`, a "
             "random number. `ticket` is another, new for each page; a request that repeats one "
             "replaces that page. It starts the job, or a later epoch. A page may be empty. `done` "
             "comes once all are acknowledged or, without `wait_for_others`, once all are taken. "
             "With `max_elements` 0 it only waits. A reader that holds many pages gives the "
             "`previous` ticket, whose page has arrived. With one, it is FAILED_PRECONDITION if "
             "the job has gone on to a later epoch without finishing this one, or has not finished "
             "an earlier one. So it is if it would skip an epoch below `reached`, which are those "
             "that the "
             "client has seen ended. An element is set aside once `max_attempts` leases of it have "
             "failed, and 0 means never. Without `allow_failed`, such elements make it "
             "FAILED_PRECONDITION in place of `done`."),
    OnDataset<Take<false>>);

absl::Status Acknowledge(OpContext& ctx, DatasetEngine& engine, Dataset& dataset) {
  TY_ASSIGN_OR_RETURN(const JobReader who, JobReaderOf(ctx));
  std::optional<std::vector<int64_t>> indices;
  if (ctx.optional_input("indices")) {
    TY_ASSIGN_OR_RETURN(indices, ctx.IntegersInput("indices", 1 << 20));
  }
  auto outputs = std::make_shared<Outputs>();
  const auto note = [outputs](const std::vector<int64_t>& lost, WritePlan& plan) {
    plan.SetResult(*outputs = {Tensor::Vector<int64_t>(lost)});
  };
  return ctx.Commit(AcknowledgeInJob(engine, dataset, who, std::move(indices), note), outputs);
}
TY_REGISTER_OP(JobOp("Ack")
                   .OptionalInput("indices", DType::kInt64)
                   .Output("lost")
                   .Doc("Acknowledges these elements, or else all that the reader holds. `lost` "
                        "has those that it does not hold, which are not acknowledged by this. In a "
                        "transaction, any such element makes it ABORTED."),
               OnDataset<Acknowledge>);

absl::Status Renew(OpContext& ctx, DatasetEngine&, Dataset& dataset) {
  TY_ASSIGN_OR_RETURN(const JobReader who, JobReaderOf(ctx));
  return ctx.Commit(RenewInJob(dataset, who, ctx.attr<bool>("must_hold")));
}
TY_REGISTER_OP(
    JobOp("Renew")
        .AttrOr("must_hold", false)
        .Doc("Starts the term of all that the reader holds again, as taking and "
             "acknowledging do. With `must_hold`, it is ABORTED if the reader holds nothing."),
    OnDataset<Renew>);

absl::Status Release(OpContext& ctx, DatasetEngine&, Dataset& dataset) {
  TY_ASSIGN_OR_RETURN(const JobReader who, JobReaderOf(ctx));
  IndexSet blamed;
  if (ctx.optional_input("failed")) {
    TY_ASSIGN_OR_RETURN(const auto indices, ctx.IntegersInput("failed", 1 << 20));
    for (const int64_t index : indices) {
      if (index >= 0 && index < IndexSet::kEnd) blamed.Add(index, index + 1);
    }
  }
  return ctx.Commit(ReleaseInJob(dataset, who, std::move(blamed)));
}
TY_REGISTER_OP(JobOp("Release")
                   .OptionalInput("failed", DType::kInt64)
                   .Doc("Gives all that the reader holds to the others. It counts as an attempt "
                        "only at the elements in `failed`."),
               OnDataset<Release>);

absl::Status RequeueElements(OpContext& ctx, DatasetEngine&, Dataset& dataset) {
  return ctx.Commit(RequeueInJob(dataset, ctx.attr<std::string>("job")));
}
TY_REGISTER_OP(OpDef("DatasetJobRequeue")
                   .Frees()
                   .Writes("dataset", Dataset::kKind)
                   .Attr("job", AttrType::kString)
                   .Doc("Makes the job's failed elements free again, with no attempts."),
               OnDataset<RequeueElements>);

absl::Status ListFailed(OpContext& ctx, DatasetEngine&, Dataset& dataset) {
  std::vector<std::string> names;
  TensorList runs;
  dataset.VisitJobs([&](const std::string& name, const Job& job) {
    std::vector<int64_t> bounds;
    for (const auto& [first, end] : job.failed.runs()) bounds.insert(bounds.end(), {first, end});
    names.push_back(name);
    runs.push_back(*Tensor::Vector<int64_t>(bounds).Reshape({std::ssize(bounds) / 2, 2}));
  });
  return ctx.Return({EncodeTexts(names), std::move(runs)});
}
TY_REGISTER_OP(OpDef("DatasetJobsFailed")
                   .Reads("dataset", Dataset::kKind)
                   .Output("names")
                   .ListOutput("runs")
                   .Doc("The failed elements of each job, as a matrix with the first index and one "
                        "past the last of each run."),
               OnDataset<ListFailed>);

absl::Status Delete(OpContext& ctx, DatasetEngine& engine, Dataset& dataset) {
  return ctx.Commit(DeleteJob(engine, dataset, ctx.attr<std::string>("job")));
}
TY_REGISTER_OP(OpDef("DatasetJobDelete")
                   .Frees()
                   .Writes("dataset", Dataset::kKind)
                   .Attr("job", AttrType::kString)
                   .Doc("Forgets a job, so that its name starts afresh."),
               OnDataset<Delete>);

absl::Status ListJobs(OpContext& ctx, DatasetEngine&, Dataset& dataset) {
  std::vector<std::string> names;
  std::array<std::vector<int64_t>, 4> columns;
  const absl::StatusOr<Dataset::Definition> definition = dataset.definition();
  const int64_t known = definition.ok() ? std::max<int64_t>(definition->cardinality, -1) : -1;
  dataset.VisitJobs([&](const std::string& name, const Job& job) {
    names.push_back(name);
    const std::array row = {job.pass.epoch, job.acknowledged.count(), job.leased.count(),
                            job.length.value_or(known)};
    for (size_t i = 0; i < row.size(); ++i) columns.at(i).push_back(row.at(i));
  });
  Outputs outputs = {EncodeTexts(names)};
  for (const auto& column : columns) outputs.emplace_back(Tensor::Vector<int64_t>(column));
  return ctx.Return(std::move(outputs));
}
TY_REGISTER_OP(OpDef("DatasetJobs")
                   .Reads("dataset", Dataset::kKind)
                   .Output("names")
                   .Output("epoch")
                   .Output("acknowledged")
                   .Output("leased")
                   .Output("length")
                   .Doc("Each job's progress. Where the pipeline does not tell its length, as "
                        "with a filter, `length` is -1 until the epoch's end has been seen."),
               OnDataset<ListJobs>);

}  // namespace
}  // namespace tensoryard
