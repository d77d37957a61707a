#include "tests/fuzz/yard.h"

#include <cstdlib>
#include <filesystem>

#include "base/await.h"
#include "google/protobuf/stubs/logging.h"
#include "kernels/dataset/reading.h"
#include "spdlog/spdlog.h"

namespace tensoryard::fuzz {

class Yard::NoRegistrar final : public RemoteRegistrar {
  bool IsOwnAddress(const std::string&) const override { return false; }
  absl::Status CheckAllowed(const std::string&) const override { return absl::OkStatus(); }
  void Register(Request, Callback<absl::StatusOr<std::string>> done) override { done("elsewhere"); }
};

Yard::Yard(const std::string& dataset_root) : registrar_(std::make_unique<NoRegistrar>()) {
  spdlog::set_level(spdlog::level::off);
  google::protobuf::SetLogHandler(nullptr);
  budget_.AddQuota("b*", 16 << 20);
  manager_ = std::make_unique<ResourceManager>(budget_, 1);
  datasets_ = std::make_unique<DatasetEngine>(*manager_, FileRoot::Create(dataset_root).value(),
                                              std::chrono::hours(1), *registrar_);
}

Yard::~Yard() {
  datasets_.reset();
  manager_.reset();
  if (budget_.used() != 0 || budget_.For("b").used() != 0) std::abort();
}

void Yard::ReadDataset(absl::string_view graph) {
  const auto cancellation = std::make_shared<Cancellation>(Now() + std::chrono::milliseconds(200));
  const auto name = Await<absl::StatusOr<Handle>>([&](const auto& done) {
    datasets_->Register(
        {.name = {"c"}, .graph = Tensor::Scalar(graph), .cancellation = cancellation}, done);
  });
  if (!name.ok()) return;
  const DatasetPtr dataset = manager_->Find<Dataset>(*name).value();
  for (const auto cursor = std::make_shared<Cursor>(); !cursor->has_ended && cursor->next < 200;) {
    const auto page = std::make_shared<Page>(Page{.max_elements = 50});
    const auto status = Await<absl::Status>([&](const auto& done) {
      manager_->committer().Submit(ReadAt(*datasets_, *dataset, cursor, page),
                                   {.cancellation = cancellation}, done);
    });
    if (!status.ok()) return;
  }
}

const std::string& ScratchFolder() {
  static const std::string folder = [] {
    std::string name = std::filesystem::temp_directory_path() / "fuzz-XXXXXX";
    return std::string(mkdtemp(name.data()));
  }();
  return folder;
}

}  // namespace tensoryard::fuzz
