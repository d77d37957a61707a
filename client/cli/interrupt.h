// Cleanup when the command line is interrupted.
#pragma once

namespace tensoryard::cli {

// Makes SIGINT, SIGTERM and SIGHUP delete the half-written file of a backup or an export before
// they end the process. Call it before any thread starts.
void CleanUpOnInterrupt();

}  // namespace tensoryard::cli
