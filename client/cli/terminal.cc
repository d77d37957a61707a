#include "client/cli/terminal.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace tensoryard::cli {
namespace {

// Erases the current line of stderr, which may hold a progress bar.
void ClearLine() {
  if (isatty(STDERR_FILENO) != 0) std::fputs("\r\033[K", stderr);
}

size_t CountCharacters(const std::string& utf8) {
  return std::ranges::count_if(utf8, [](char c) { return (c & 0xc0) != 0x80; });
}

}  // namespace

void PrintColumns(const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], CountCharacters(row[i]));
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += row[i];
      if (i + 1 < row.size()) line.append(widths[i] - CountCharacters(row[i]) + 2, ' ');
    }
    absl::PrintF("%s\n", line);
  }
}

void PrintNotice(const std::string& message) {
  ClearLine();
  absl::FPrintF(stderr, "tensoryard: %s\n", message);
}

void PrintFailure(const absl::Status& status) {
  PrintNotice(absl::StatusCodeToString(status.code()) + ": " + std::string(status.message()));
}

Progress::Progress(std::string label, int64_t total) : label_(std::move(label)), total_(total) {}

Progress::~Progress() { ClearLine(); }

void Progress::Update(int64_t done, const std::string& amount) {
  if (absl::Now() < next_draw_ || isatty(STDERR_FILENO) == 0) return;
  next_draw_ = absl::Now() + absl::Milliseconds(100);
  std::string bar;
  if (total_ > 0) {
    constexpr int kWidth = 30;
    const double share = std::min(1.0, static_cast<double>(done) / static_cast<double>(total_));
    bar = absl::StrFormat(" [%-*s] %3.0f%%", kWidth,
                          std::string(static_cast<size_t>(share * kWidth), '#'), 100 * share);
  }
  ClearLine();
  absl::FPrintF(stderr, "%s%s %s", label_, bar, amount);
}

}  // namespace tensoryard::cli
