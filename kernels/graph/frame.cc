#include "kernels/graph/frame.h"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "kernels/graph/step.h"

namespace tensoryard {
namespace {

constexpr int64_t kFrameBytes = 512;

}  // namespace

absl::StatusOr<std::unique_ptr<Frame>> Frame::Create(FunctionPtr function, const GraphHost& host) {
  TY_ASSIGN_OR_RETURN(Reservation memory,
                      host.allocator.Reserve(kFrameBytes + function->frame_bytes));
  return std::unique_ptr<Frame>(new Frame(std::move(function), host, std::move(memory)));
}

Frame::Frame(FunctionPtr function, const GraphHost& host, Reservation memory)
    : function_(std::move(function)),
      host_(host),
      memory_(std::move(memory)),
      unmet_(function_->nodes.size()) {
  for (int i = 0; i < std::ssize(function_->nodes); ++i)
    steps_.push_back(std::make_unique<Step>(*this, i));
}

Frame::~Frame() = default;

void Frame::Start(GraphValues arguments, Callback<Result> done, Iteration iteration) {
  if (std::ssize(arguments) != function_->argument_count) {
    return done(Invalid("a function takes %d arguments, got %d", function_->argument_count,
                        arguments.size()));
  }

  arguments_ = std::move(arguments);
  iteration_ = iteration;
  done_ = std::move(done);
  {
    const MutexLock lock(mu_);
    for (int i = static_cast<int>(unmet_.size()) - 1; i >= 0; --i) {
      unmet_[i] = function_->nodes[i].prerequisites;
      if (unmet_[i] == 0) ready_.push_back(i);
    }
    unstarted_ = unmet_.size();
    is_driven_ = true;
  }
  Drive();
}

Frame::Result Frame::Call(GraphValues arguments) {
  struct {
    std::mutex mu;
    std::condition_variable arrived;
    std::optional<Result> result;
  } cell;
  Start(std::move(arguments), [&cell](Result result) {
    const std::lock_guard lock(cell.mu);
    cell.result = std::move(result);
    cell.arrived.notify_one();
  });
  std::unique_lock lock(cell.mu);
  while (!cell.result) cell.arrived.wait(lock);
  return *std::move(cell.result);
}

absl::StatusOr<const GraphValue*> Frame::Fetch(const Function::Source& source) const {
  if (source.node == Function::Source::kArgument) return &arguments_[source.index];
  if (const GraphValue* value = steps_[source.node]->Output(source)) return value;
  return Invalid("%s has no output %d", function_->nodes[source.node].op, source.index);
}

void Frame::Finished(int node, const absl::Status& status) {
  if (!status.ok() && host_.runtime != nullptr) host_.runtime->Abort(status);
  {
    const MutexLock lock(mu_);
    --running_;
    status_.Update(status);
    for (const int follower : function_->nodes[node].followers) {
      if (--unmet_[follower] == 0) ready_.push_back(follower);
    }
    if (std::exchange(is_driven_, true)) return;
  }
  Drive();
}

void Frame::Drive() {
  absl::Status status;
  while (true) {
    if (host_.runtime != nullptr && host_.runtime->ShouldYield())
      return host_.manager.pool().Schedule([this] { Drive(); });
    int next = 0;
    {
      const MutexLock lock(mu_);
      if (!status_.ok()) ready_.clear();
      if (ready_.empty()) {
        is_driven_ = false;
        if (running_ > 0) return;
        status = std::exchange(status_, absl::OkStatus());
        if (unstarted_ > 0) status.Update(Invalid("a loop depends on its own results"));
        break;
      }
      next = ready_.back();
      ready_.pop_back();
      ++running_;
      --unstarted_;
    }
    steps_[next]->Start();
  }
  Result result = status.ok() ? Collect() : status;
  arguments_.clear();
  for (const auto& step : steps_) step->Clear();
  std::exchange(done_, nullptr)(std::move(result));
}

Frame::Result Frame::Collect() {
  GraphValues results;
  for (const Function::Source& source : function_->results) {
    if (source.index == Function::Source::kAll) return steps_[source.node]->outputs();
    TY_ASSIGN_OR_RETURN(const GraphValue* value, Fetch(source));
    results.push_back(*value);
  }
  return results;
}

}  // namespace tensoryard
