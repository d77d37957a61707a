#include "kernels/dataset/stage.h"

#include <set>

#include "base/cancellation.h"
#include "base/text.h"

namespace tensoryard {

bool RunContext::MayGoOn() {
  if (status_.ok()) status_ = check_wanted_();
  return status_.ok();
}

absl::StatusOr<std::shared_ptr<InputFile>> RunContext::OpenFile(
    absl::string_view path, absl::StatusOr<uint64_t> (InputFile::*fingerprint)()) {
  if (!MayGoOn()) return status_;
  TY_ASSIGN_OR_RETURN(std::shared_ptr<InputFile> file, root_.Open(std::string(path)));
  if (std::string& checked = checked_versions_[file->path()]; checked != file->Version()) {
    TY_ASSIGN_OR_RETURN(const uint64_t hash,
                        Annotate(std::invoke(fingerprint, *file), "file " + Quote(path)));
    TY_RETURN_IF_ERROR(check_file_(file->path(), hash));
    checked = file->Version();
  }
  return file;
}

absl::StatusOr<std::unique_ptr<FileReader>> RunContext::OpenText(absl::string_view path,
                                                                 Compression compression) {
  TY_ASSIGN_OR_RETURN(std::shared_ptr<InputFile> file, OpenFile(path));
  const auto told = compression != Compression::kNone ? std::optional(compression) : std::nullopt;
  TY_ASSIGN_OR_RETURN(auto reader, FileReader::Create(std::move(file), told, allocator()));
  TY_RETURN_IF_ERROR(reader->StartText());
  return reader;
}

StagePtr ReadingFiles(StagePtr stage, const Tensor& paths,
                      std::function<absl::Status(const InputFile&)> check) {
  stage->check_files = [paths, check = std::move(check)](const FileRoot& root) -> absl::Status {
    for (const absl::string_view path : paths.values<absl::string_view>()) {
      TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
      TY_ASSIGN_OR_RETURN(const auto file, root.Open(std::string(path)));
      if (check != nullptr) TY_RETURN_IF_ERROR(check(*file));
    }
    return absl::OkStatus();
  };
  return stage;
}

absl::Status CheckFiles(const Stage& last, const FileRoot& root) {
  std::set<const Stage*> seen = {&last};
  for (std::vector<const Stage*> waiting = {&last}; !waiting.empty();) {
    const Stage& stage = *waiting.back();
    waiting.pop_back();
    if (stage.check_files != nullptr) TY_RETURN_IF_ERROR(stage.check_files(root));
    for (const auto& input : stage.inputs) {
      if (seen.insert(input.get()).second) waiting.push_back(input.get());
    }
  }
  return absl::OkStatus();
}

void Iterator::promise_type::Open() {
  constexpr int64_t kOpenStageBytes = 2048;
  if (++run.open_stages_ > RunContext::kMaxOpenStages) {
    run.Fail(Error(absl::StatusCode::kResourceExhausted,
                   "a pipeline may have at most %d stages open at once",
                   RunContext::kMaxOpenStages));
  }
  absl::StatusOr<Reservation> room = run.allocator().Reserve(kOpenStageBytes);
  run.Fail(room.status());
  if (room.ok()) memory = *std::move(room);
}

bool Iterator::Next(Element& element) {
  promise_type& promise = coroutine_.promise();
  if (coroutine_.done() || !promise.run.MayGoOn()) return false;
  if (promise.run.nesting_ > 2 * Stage::kMaxDepth) {
    promise.run.Fail(Error(absl::StatusCode::kResourceExhausted,
                           "a pipeline may chain at most %d stages", Stage::kMaxDepth));
    return false;
  }
  ++promise.run.nesting_;
  coroutine_.resume();
  --promise.run.nesting_;
  if (coroutine_.done() || !promise.run.status().ok()) return false;
  element = std::move(*promise.yielded);
  promise.yielded->clear();
  return true;
}

absl::StatusOr<StagePtr> OnlyStage(const Frame::Result& results) {
  if (!results.ok()) return results.status();
  const auto* opaque =
      results->size() == 1 ? std::get_if<std::shared_ptr<Opaque>>(&results->front()) : nullptr;
  if (opaque == nullptr) return Invalid("expected a dataset, got tensors");
  return std::static_pointer_cast<Stage>(*opaque);
}

}  // namespace tensoryard
