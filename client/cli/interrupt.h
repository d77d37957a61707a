#pragma once

namespace tensoryard::cli {

// So that an interrupted backup or export leaves no half-written file. For before any thread
// starts.
void CleanUpOnInterrupt();

}  // namespace tensoryard::cli
