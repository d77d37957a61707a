// The release version.
#pragma once

namespace tensoryard {

// The version of the daemon and its clients, which are released together. pyproject.toml repeats
// it.
inline constexpr char kVersion[] = "0.1.0";

}  // namespace tensoryard
