// Terminal output for people: aligned columns, notices and a progress bar.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace tensoryard::cli {

// Prints rows in aligned columns on stdout. Cells must be printable.
void PrintColumns(const std::vector<std::vector<std::string>>& rows);

// Prints "tensoryard: `message`" on stderr, in place of any progress bar.
void PrintNotice(const std::string& message);
void PrintFailure(const absl::Status& status);

// A progress bar on stderr, if that is a terminal. It is wiped when destroyed.
class Progress {
 public:
  // A `total` of 0 means that the total is unknown.
  Progress(std::string label, int64_t total);
  ~Progress();

  // `amount` is shown beside the bar.
  void Update(int64_t done, const std::string& amount);

 private:
  const std::string label_;
  const int64_t total_;
  absl::Time next_draw_ = absl::InfinitePast();
};

}  // namespace tensoryard::cli
