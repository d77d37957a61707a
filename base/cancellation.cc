#include "base/cancellation.h"

#include <utility>

namespace tensoryard {
namespace {

thread_local const CurrentWork::Check* current_check = nullptr;

}  // namespace

CurrentWork::CurrentWork(const Check* check) : outer_(std::exchange(current_check, check)) {}

CurrentWork::~CurrentWork() { current_check = outer_; }

const CurrentWork::Check* CurrentWork::check() { return current_check; }

absl::Status CurrentWork::CheckWanted() {
  return current_check != nullptr ? (*current_check)() : absl::OkStatus();
}

}  // namespace tensoryard
