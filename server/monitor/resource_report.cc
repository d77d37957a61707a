#include "server/monitor/resource_report.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/await.h"
#include "base/text.h"
#include "kernels/executor.h"

namespace tensoryard {
namespace {

using Json = nlohmann::json;

// These limits bound the work that an open status page causes with each refresh.
constexpr int64_t kPageSize = 50;
constexpr size_t kSectionSize = 24;
constexpr size_t kMaxResourcesRead = 1000;  // For their jobs, or their waiting ops.
constexpr int64_t kMaxFeaturesRead = 256;
// The features, jobs or waiting ops of one resource: among others, and on its own page.
constexpr int64_t kMaxParts = 8;
constexpr int64_t kMaxPartsOnOwnPage = 256;
constexpr int kQuantileSteps = 100;
constexpr size_t kMaxBoundaries = 1000;
constexpr size_t kMaxAttrBytes = 300;

Json AttrJson(const AttrValue& value) {
  // JavaScript would round a larger integer.
  constexpr int64_t kLargest = int64_t{1} << 53;
  const auto* whole = std::get_if<int64_t>(&value);
  if (whole != nullptr && *whole <= kLargest && *whole >= -kLargest) return *whole;
  const auto* number = std::get_if<double>(&value);
  if (number != nullptr && std::isfinite(*number)) return *number;
  if (const auto* flag = std::get_if<bool>(&value)) return *flag;
  const auto* text = std::get_if<std::string>(&value);
  return std::string(Truncate(text != nullptr ? *text : AttrString(value), kMaxAttrBytes));
}

Json NameJson(const Handle& handle) {
  return {{"container", handle.container}, {"name", handle.name}, {"kind", handle.kind}};
}

Json InfoJson(const ResourceInfo& info) {
  Json json = NameJson(info.handle);
  json["size"] = info.size;
  json["bytes"] = info.bytes;
  json["spec"] = json["state"] = Json::object();
  for (const auto& [name, value] : info.spec) json["spec"][name] = AttrJson(value);
  for (const auto& [name, value] : info.state) json["state"][name] = AttrJson(value);
  return json;
}

int64_t CountIn(const ResourceInfo& info, absl::string_view state) {
  const auto found = info.state.find(state);
  return found != info.state.end() ? std::get<int64_t>(found->second) : 0;
}

bool IsInView(const Handle& handle, const StatusView& view) {
  if (!view.name.empty()) return handle.name == view.name;
  return view.search.empty() || view.search == handle.kind ||
         absl::StrContains(absl::AsciiStrToLower(absl::StrCat(handle.container, "/", handle.name)),
                           absl::AsciiStrToLower(view.search));
}

class ResourceReport {
 public:
  ResourceReport(const Monitored& daemon, const AccessPtr& access, const StatusView& view)
      : daemon_(daemon), access_(access), view_(view) {
    for (EntryPtr& entry : manager().ListEntries(*access, view.container, {}, SIZE_MAX)) {
      if (!IsInView(entry->handle, view)) continue;
      infos_.push_back(Describe(*entry));
      if (Committer::WaiterCount(*entry->resource) > 0) awaited_.push_back(std::move(entry));
    }
    if (view.is_by_memory) std::ranges::stable_sort(infos_, std::greater(), &ResourceInfo::bytes);
  }

  Json Page() const {
    const int64_t total = std::ssize(infos_);
    const int64_t page_count = std::max<int64_t>((total + kPageSize - 1) / kPageSize, 1);
    const int64_t page = std::clamp<int64_t>(view_.page, 1, page_count);
    Json rows = Json::array();
    for (const ResourceInfo& info :
         absl::MakeSpan(infos_).subspan((page - 1) * kPageSize, kPageSize))
      rows.push_back(InfoJson(info));
    return {{"rows", rows}, {"total", total}, {"page", page}, {"page_count", page_count}};
  }

  // The resources whose kind ends with `kind`.
  Json Section(absl::string_view kind) const {
    const std::vector<const ResourceInfo*> infos = Select(kind);
    Json rows = Json::array();
    for (const ResourceInfo* info : absl::MakeSpan(infos).subspan(0, kSectionSize)) {
      Json& row = rows.emplace_back(InfoJson(*info));
      // A stream that was deleted since the listing has no features.
      if (kind == "quantile_stream") row["features"] = FeaturesOf(*info).value_or(Json::array());
    }
    return {{"rows", rows}, {"total", infos.size()}};
  }

  // The datasets that have jobs. Those with an unfinished one come first.
  Json Datasets() const {
    std::vector<const ResourceInfo*> infos = Select("dataset");
    std::erase_if(infos, [](const ResourceInfo* info) { return CountIn(*info, "jobs") == 0; });
    std::vector<Json> rows;
    for (const ResourceInfo* info : absl::MakeSpan(infos).subspan(0, kMaxResourcesRead)) {
      const absl::StatusOr<std::vector<Json>> jobs = JobsOf(*info);
      if (!jobs.ok() || jobs->empty()) continue;
      Json& row = rows.emplace_back(InfoJson(*info));
      row["jobs"] = *jobs;
      row["is_finished"] = jobs->front()["is_finished"];
    }
    return {{"rows", UnfinishedFirst(std::move(rows), kSectionSize)}, {"total", infos.size()}};
  }

  // Those that have waited longest come first.
  Json Waiters() const {
    std::vector<Json> rows;
    size_t total = 0;
    for (size_t i = 0; i < awaited_.size(); ++i) {
      const Entry& entry = *awaited_[i];
      total += Committer::WaiterCount(*entry.resource);
      if (i >= kMaxResourcesRead) continue;
      const auto visit = [&](const Sender& sender, Instant since, const std::string& awaited) {
        Json& row = rows.emplace_back(NameJson(entry.handle));
        row["op"] = std::string(sender.op);
        row["sender"] = DescribeSender(sender);
        row["seconds"] = SecondsSince(since);
        row["awaited"] = awaited;
      };
      Await<absl::Status>([&](const auto& done) {
        manager().committer().VisitWaiters(entry.resource, max_parts(), visit, done);
      }).IgnoreError();
    }
    std::ranges::stable_sort(rows, std::greater(),
                             [](const Json& row) { return row["seconds"].get<double>(); });
    rows.resize(std::min(rows.size(), std::max<size_t>(kSectionSize, max_parts())));
    return {{"rows", rows}, {"total", total}};
  }

 private:
  ResourceManager& manager() const { return daemon_.store.manager(); }
  int64_t max_parts() const { return view_.name.empty() ? kMaxParts : kMaxPartsOnOwnPage; }

  static std::vector<Json> UnfinishedFirst(std::vector<Json> rows, size_t most) {
    std::ranges::stable_partition(rows,
                                  [](const Json& row) { return row["is_finished"] == false; });
    rows.resize(std::min(rows.size(), most));
    return rows;
  }

  // Those with failures or waiting ops come first.
  std::vector<const ResourceInfo*> Select(absl::string_view kind) const {
    std::vector<const ResourceInfo*> infos;
    for (const ResourceInfo& info : infos_) {
      if (absl::EndsWith(info.handle.kind, kind)) infos.push_back(&info);
    }
    std::ranges::stable_partition(infos, [](const ResourceInfo* info) {
      return CountIn(*info, "failed") + CountIn(*info, "waiting") > 0;
    });
    return infos;
  }

  // Runs an ordinary op with the viewer's rights, and gives its tensors in one list.
  absl::StatusOr<TensorList> RunOp(const std::string& op, std::vector<OpCall::Input> inputs) const {
    TY_ASSIGN_OR_RETURN(const OpDef* def, FindOp(op));
    OpList list = {.access = access_, .datasets = &daemon_.datasets};
    list.calls.emplace_back(*def, op).inputs = std::move(inputs);
    const auto result =
        Await<OpListResult>([&](const auto& done) { Execute(manager(), std::move(list), done); });
    TY_RETURN_IF_ERROR(result.status);
    TensorList tensors;
    for (const Value& value : result.outputs.front()) {
      if (const auto* many = std::get_if<TensorList>(&value)) {
        tensors.insert(tensors.end(), many->begin(), many->end());
      } else {
        tensors.push_back(std::get<Tensor>(value));
      }
    }
    return tensors;
  }

  absl::StatusOr<Json> FeaturesOf(const ResourceInfo& stream) const {
    const int64_t count = std::get<int64_t>(stream.spec.at("features"));
    Json features = Json::array();
    if (count > kMaxFeaturesRead) return features;
    std::vector<double> probabilities;
    for (int i = 0; i <= kQuantileSteps; ++i) probabilities.push_back(1.0 * i / kQuantileSteps);
    TY_ASSIGN_OR_RETURN(
        const TensorList outputs,
        RunOp("QuantileStreamQuantiles", {stream.handle, Tensor::Vector<double>(probabilities)}));
    TY_ASSIGN_OR_RETURN(const TensorList boundaries,
                        RunOp("QuantileStreamBoundaries", {stream.handle}));
    const auto& names = std::get<StringList>(stream.spec.at("names"));
    for (int64_t column = 0; column < std::min(count, max_parts()); ++column) {
      Json& feature = features.emplace_back();
      feature["name"] = column < std::ssize(names) ? names[column] : std::to_string(column);
      feature["count"] = outputs[3].values<int64_t>()[column];
      for (int i = 0; i <= kQuantileSteps; ++i)
        feature["quantiles"].push_back(outputs[0].values<double>()[i * count + column]);
      const auto ends = boundaries.at(column).values<double>();
      feature["boundary_count"] = ends.size();
      Json& shown = feature["boundaries"] = Json::array();
      const size_t shown_count = std::min(ends.size(), kMaxBoundaries);
      for (size_t i = 0; i < shown_count; ++i) shown.push_back(ends[i * ends.size() / shown_count]);
    }
    return features;
  }

  absl::StatusOr<std::vector<Json>> JobsOf(const ResourceInfo& dataset) const {
    TY_ASSIGN_OR_RETURN(const TensorList failures, RunOp("DatasetJobsFailed", {dataset.handle}));
    std::map<absl::string_view, int64_t> failed;
    for (int64_t i = 0; i < failures[0].size(); ++i) {
      const auto runs = failures[i + 1].values<int64_t>();
      for (size_t end = 1; end < runs.size(); end += 2)
        failed[failures[0].values<absl::string_view>()[i]] += runs[end] - runs[end - 1];
    }
    TY_ASSIGN_OR_RETURN(const TensorList columns, RunOp("DatasetJobs", {dataset.handle}));
    std::vector<Json> jobs;
    for (int64_t i = 0; i < columns[0].size(); ++i) {
      const absl::string_view name = columns[0].values<absl::string_view>()[i];
      const int64_t acknowledged = columns[2].values<int64_t>()[i];
      const int64_t length = columns[4].values<int64_t>()[i];
      jobs.push_back({{"name", std::string(name)},
                      {"epoch", columns[1].values<int64_t>()[i]},
                      {"acknowledged", acknowledged},
                      {"leased", columns[3].values<int64_t>()[i]},
                      {"failed", failed[name]},
                      {"length", length},
                      {"is_finished", length >= 0 && acknowledged + failed[name] >= length}});
    }
    return UnfinishedFirst(std::move(jobs), max_parts());
  }

  const Monitored& daemon_;
  const AccessPtr& access_;
  const StatusView& view_;
  std::vector<ResourceInfo> infos_;
  std::vector<EntryPtr> awaited_;  // The resources at which ops wait.
};

}  // namespace

void AddResources(const Monitored& daemon, const AccessPtr& access, const StatusView& view,
                  Json& report) {
  const ResourceReport resources(daemon, access, view);
  report["resources"] = resources.Page();
  report["tables"] = resources.Section("table");
  report["maps"] = resources.Section("_map");
  report["models"] = resources.Section("model");
  report["replay_buffers"] = resources.Section("replay_buffer");
  report["quantile_streams"] = resources.Section("quantile_stream");
  report["datasets"] = resources.Datasets();
  report["waiting_ops"] = resources.Waiters();
}

}  // namespace tensoryard
