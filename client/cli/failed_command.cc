// The command `failed`, which lists or requeues what a staging map or a dataset's jobs have set
// aside.
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "tensor/status.h"

namespace tensoryard::cli {

namespace {

absl::Status FailedElements(const Context& context, const client::Dataset& dataset, bool requeues) {
  TY_ASSIGN_OR_RETURN(const std::vector<client::JobInfo> jobs, dataset.ListJobs());
  Json json = Json::array();
  std::vector<std::vector<std::string>> rows = {{"JOB", "EPOCH", "INDEX"}};
  for (const client::JobInfo& job : jobs) {
    for (const int64_t index : job.failed) {
      json.push_back({{"job", job.name}, {"epoch", job.epoch}, {"index", index}});
      rows.push_back({Printable(job.name), absl::StrCat(job.epoch), absl::StrCat(index)});
    }
    if (requeues && !job.failed.empty()) TY_RETURN_IF_ERROR(dataset.Requeue(job.name));
  }
  if (requeues) rows = {{absl::StrCat("requeued ", json.size())}};
  Print(context, json, rows);
  return absl::OkStatus();
}

}  // namespace

absl::Status ListFailed(const Context& context, const std::string& ref, bool requeues) {
  const Handle name = context.Resolve(ref);
  TY_ASSIGN_OR_RETURN(const ResourceInfo info, context.client.Describe(name));
  if (info.handle.kind == "dataset") {
    TY_ASSIGN_OR_RETURN(const client::Dataset dataset,
                        context.client.container(name.container).OpenDataset(name.name));
    return FailedElements(context, dataset, requeues);
  }
  TY_ASSIGN_OR_RETURN(const client::StagingMap map,
                      context.client.container(name.container).OpenStagingMap(name.name));
  Json json = Json::array();
  std::vector<std::vector<std::string>> rows = {{"KEY", "ATTEMPTS"}};
  TY_RETURN_IF_ERROR(map.Scan("failed", [&](const client::StagedTuple& tuple) {
    json.push_back({{"key", tuple.key}, {"attempts", tuple.attempts}});
    rows.push_back({absl::StrCat(tuple.key), absl::StrCat(tuple.attempts)});
    return requeues ? map.Requeue(tuple.key, context.waiting) : absl::OkStatus();
  }));
  if (requeues) rows = {{absl::StrCat("requeued ", json.size())}};
  Print(context, json, rows);
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
