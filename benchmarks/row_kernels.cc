// Times each row kernel beside its scalar form and memcpy, and prints a tab-separated table.
#include "resources/table/training/row_optimizers.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"

namespace tensoryard {
namespace {

// One call's worth, which stays in the second-level cache or near it.
constexpr int64_t kRows = 1024;
constexpr int64_t kWidth = 64;
constexpr int64_t kCount = kRows * kWidth;
constexpr int kTurns = 101;

std::vector<float> RandomFloats(int64_t count) {
  std::mt19937 random(count);
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(0.1, 0.9)(random);
  return values;
}

// `bytes` is what the kernel reads and writes for a row. memcpy reads half of that and writes half.
void Race(const std::string& name, int64_t bytes,
          const std::function<void(const RowKernels&)>& run) {
  static const RowKernels scalar = AllRowKernels().front().second;
  const std::vector<char> from(kRows * bytes / 2, 1);
  std::vector<char> to(from.size());
  const std::function<void()> contestants[] = {
      [&] { run(BestRowKernels()); }, [&] { run(scalar); },
      [&] { std::memcpy(to.data(), from.data(), from.size()); }};
  std::vector<double> times[3];
  for (int turn = 0; turn < kTurns; ++turn) {
    for (int i = 0; i < 3; ++i) {
      contestants[i]();  // Warms the cache.
      const auto start = std::chrono::steady_clock::now();
      contestants[i]();
      times[i].push_back(
          std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start)
              .count() /
          kRows);
    }
  }
  for (auto& each : times) std::ranges::sort(each);
  const auto median = [&](int i) { return times[i][kTurns / 2]; };
  absl::PrintF("%s\t%d\t%.1f\t%.1f\t%.1f\t%.1fx\n", name, bytes, median(0), median(1), median(2),
               median(1) / median(0));
}

void RaceAll() {
  absl::PrintF("Kernel\tBytes read and written\t%s\tScalar\t`memcpy`\tLead over scalar\n",
               AllRowKernels().at(1).first);
  const std::vector<float> rows = RandomFloats(kCount);
  const std::vector<float> gradients = RandomFloats(kCount + 1);
  const std::vector<float> slots = RandomFloats(3 * kCount);
  std::vector<float> new_rows(kCount);
  std::vector<float> new_slots(3 * kCount);
  std::vector<std::byte> halves(2 * kCount);
  using enum RowOptimizer;
  for (const auto& [name, optimizer] : {std::pair("SGD with momentum", kSgd),
                                        {"Adagrad", kAdagrad},
                                        {"Row-wise Adagrad", kRowwiseAdagrad},
                                        {"Adam", kAdam},
                                        {"FTRL", kFtrl}}) {
    const TableSettings settings = {.optimizer = optimizer, .momentum = 0.9};
    const int64_t slot_width = OptimizerSlotsFor(settings, kWidth).width;
    Race(name, 4 * (3 * kWidth + 2 * slot_width), [&](const RowKernels& kernels) {
      for (int64_t i = 0; i < kRows; ++i) {
        kernels.step(settings, 0.01, kWidth,
                     {&gradients[i * kWidth], &rows[i * kWidth], &slots[i * slot_width],
                      &new_rows[i * kWidth], &new_slots[i * slot_width]});
      }
    });
  }
  Race("Weighted sum", 12 * kWidth, [&](const RowKernels& kernels) {
    for (int64_t at = 0; at < kCount; at += kWidth)
      kernels.add_scaled(&rows[at], 0.5, kWidth, &new_rows[at]);
  });
  Race("Check for finite", 4 * kWidth, [&](const RowKernels& kernels) {
    if (!kernels.all_below(rows.data(), kCount, INFINITY)) std::abort();
  });
  for (const DType dtype : {DType::kFloat16, DType::kBfloat16}) {
    Race(absl::StrFormat("To `%s`", DTypeName(dtype)), 6 * kWidth, [&](const RowKernels& kernels) {
      kernels.narrow(dtype, rows.data(), kCount, halves.data());
    });
    Race(absl::StrFormat("From `%s`", DTypeName(dtype)), 6 * kWidth,
         [&](const RowKernels& kernels) {
           kernels.widen(dtype, halves.data(), kCount, new_rows.data());
         });
  }
}

}  // namespace
}  // namespace tensoryard

int main() { tensoryard::RaceAll(); }
