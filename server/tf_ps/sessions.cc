#include "server/tf_ps/sessions.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "server/tf_ps/library.h"
#include "server/tf_ps/step.h"
#include "server/tf_ps/values.h"

namespace tensoryard::tf_ps {
namespace {

using tensorflow::NamedTensor;
using tensorflow::StepRequest;

// A session caches a compiled function for each distinct set of feeds, fetches and targets. Each
// has its own copy of the graph's constants.
constexpr size_t kMaxCompiledSteps = 128;

std::string KeyOf(const StepRequest& request) {
  StepRequest names;
  for (const NamedTensor& feed : request.feeds()) names.add_feeds()->set_name(feed.name());
  *names.mutable_fetches() = request.fetches();
  *names.mutable_targets() = request.targets();
  return names.SerializeAsString();
}

absl::Status Answer(const Host& host, const StepRequest& request, const GraphValues& results,
                    grpc::ByteBuffer& reply) {
  TY_ASSIGN_OR_RETURN(const auto tensors, Encode(host, results, Sessions::kDevice));
  FrameWriter frame;
  for (int i = 0; i < request.fetches_size(); ++i) {
    NamedTensor head;
    head.set_name(request.fetches(i));
    frame.AddHeader(tensorflow::StepReply::kFetchedFieldNumber,
                    head.ByteSizeLong() + tensors[i].BytesAs(NamedTensor::kTensorFieldNumber));
    frame.AddMessage(head, &host.manager.budget());
    tensors[i].AddTo(frame, NamedTensor::kTensorFieldNumber);
  }
  std::move(frame).Finish(reply);
  return absl::OkStatus();
}

}  // namespace

class Sessions::Session {
 public:
  explicit Session(const Host& host)
      : workspace(std::make_shared<Workspace>(host, std::string(kDevice), Workspace::kLongestIdle)),
        library(host, kMaxCompiledSteps) {}

  // Appends nodes to the graph, which must be at `version`. Returns the new version.
  absl::StatusOr<int64_t> Extend(const std::string& bytes, int64_t version) {
    constexpr int64_t kPartBytes = 512;
    const Allocator allocator = workspace->host().allocator();
    auto part = std::make_shared<Part>();
    TY_ASSIGN_OR_RETURN(part->memory, allocator.Reserve(kPartBytes));
    TY_ASSIGN_OR_RETURN(const Reservation parsing,
                        ParseWeighed("a session's graph", bytes, allocator, part->graph));
    for (const graph::Function& function : part->graph.library().functions())
      TY_RETURN_IF_ERROR(library.Define(function.SerializeAsString()));
    part->graph.clear_library();
    part->memory.Resize(kPartBytes + static_cast<int64_t>(part->graph.SpaceUsedLong()));
    const MutexLock lock(mu_);
    if (version != std::ssize(parts_)) {
      return Error(absl::StatusCode::kAborted, "the session's graph has version %d, not %d",
                   parts_.size(), version);
    }
    parts_.push_back(std::move(part));
    return std::ssize(parts_);
  }

  absl::StatusOr<FunctionPtr> Compile(const StepRequest& request, Compiler& compiler) {
    Compiler::Nodes nodes;
    {
      const MutexLock lock(mu_);
      for (const auto& part : parts_) {
        for (const graph::Node& node : part->graph.nodes()) nodes.push_back(&node);
      }
    }
    StringList feeds;
    for (const NamedTensor& feed : request.feeds()) feeds.push_back(feed.name());
    return compiler.CompileGraph(nodes, feeds, {request.fetches().begin(), request.fetches().end()},
                                 {request.targets().begin(), request.targets().end()});
  }

  GraphResult Decode(const StepRequest& request) const {
    GraphValues values;
    for (const NamedTensor& feed : request.feeds()) {
      TY_ASSIGN_OR_RETURN(values.emplace_back(),
                          Annotate(workspace->Decode(feed.tensor()), Quote(feed.name())));
    }
    return values;
  }

  const WorkspacePtr workspace;
  Library library;

 private:
  struct Part {
    graph::Graph graph;
    Reservation memory;
  };

  Mutex mu_;
  // The graph's parts. None is ever removed, so pointers to their nodes stay valid.
  std::vector<std::shared_ptr<const Part>> parts_ ABSL_GUARDED_BY(mu_);
};

absl::Status Sessions::Create(const tensorflow::SessionRequest& request,
                              tensorflow::NewSession& reply) {
  const auto session = std::make_shared<Session>(host_);
  const absl::Status status = [&] {
    TY_ASSIGN_OR_RETURN(const int64_t version, session->Extend(request.graph(), 0));
    const MutexLock lock(mu_);
    if (sessions_.size() >= Workspace::kMaxCount) {
      return Error(absl::StatusCode::kResourceExhausted,
                   "%d sessions are open, which is the limit; close those that are done",
                   Workspace::kMaxCount);
    }
    reply.set_id(absl::StrCat(absl::Hex(NewId())));
    reply.set_version(version);
    sessions_.emplace(reply.id(), session);
    return absl::OkStatus();
  }();
  if (!status.ok()) session->workspace->Close();
  return status;
}

absl::Status Sessions::Extend(const tensorflow::Extension& request,
                              tensorflow::ExtensionReply& reply) {
  TY_ASSIGN_OR_RETURN(const SessionPtr session, Find(request.session_id()));
  TY_ASSIGN_OR_RETURN(const int64_t version, session->Extend(request.graph(), request.version()));
  reply.set_version(version);
  return absl::OkStatus();
}

void Sessions::Run(const StepRequest& request, Caller caller, const Cancellation& cancellation,
                   grpc::ByteBuffer& reply, Callback<absl::Status> done) {
  const absl::StatusOr<SessionPtr> found = Find(request.session_id());
  if (!found.ok()) return done(found.status());
  const SessionPtr& session = *found;
  const auto step = std::make_shared<Step>(Step::Params{.workspace = session->workspace,
                                                        .caller = std::move(caller),
                                                        .id = static_cast<int64_t>(NewId())});
  step->AbortOn(cancellation);
  const Callback<GraphResult> finish = [this, &request, &reply,
                                        done = std::move(done)](GraphResult results) {
    if (!results.ok()) return done(results.status());
    const int64_t cost = CostOf(*results);
    host_.Run(cost, [=, this, &request, &reply, values = *std::move(results)]() mutable {
      const absl::Status status = Answer(host_, request, values, reply);
      values.clear();
      done(status);
    });
  };
  const auto run = [=, this, &request](const absl::StatusOr<FunctionPtr>& function) {
    if (!function.ok()) return finish(function.status());
    int64_t cost = 0;
    for (const NamedTensor& feed : request.feeds()) cost += CostOf(feed.tensor());
    host_.Run(cost, [=, &request] {
      GraphResult feeds = session->Decode(request);
      feeds.ok() ? step->Run(*function, *std::move(feeds), finish) : finish(feeds.status());
    });
  };
  session->library.CompileOnce(
      KeyOf(request), std::bind_front(&Session::Compile, session, std::cref(request)), run);
}

absl::StatusOr<Sessions::SessionPtr> Sessions::Find(const std::string& id) const {
  const MutexLock lock(mu_);
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) {
    return Error(absl::StatusCode::kAborted,
                 "tensoryard has no session %s: it has restarted, or the session was closed or "
                 "idle for a day. Open a new one; named resources are still there",
                 Quote(id));
  }
  found->second->workspace->NoteUse();
  return found->second;
}

void Sessions::Close(const std::string& id) {
  decltype(sessions_)::node_type closing;
  {
    const MutexLock lock(mu_);
    closing = sessions_.extract(id);
  }
  if (!closing.empty()) closing.mapped()->workspace->Close();
}

void Sessions::CloseExpired(bool all) {
  StringList ids;
  {
    const MutexLock lock(mu_);
    for (const auto& [id, session] : sessions_) {
      if (all || session->workspace->HasExpired()) ids.push_back(id);
    }
  }
  for (const std::string& id : ids) Close(id);
}

}  // namespace tensoryard::tf_ps
