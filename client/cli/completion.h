// Shell completion. Each shell's script asks the program itself what may come next.
#pragma once

#include <string>
#include <vector>

#include "CLI/CLI.hpp"

namespace tensoryard::cli {

// The first argument with which the scripts call the program. The words that have been typed
// follow.
inline constexpr char kCompleteCommand[] = "__complete";

// `shell` is bash, fish or zsh.
std::string CompletionScript(const std::string& shell);

struct Completion {
  std::vector<std::string> words;  // All that fit the place, whatever has been typed of them.
  std::string argument;            // The name of the argument at that place, such as REF, or "".
  std::string address;             // The value of an earlier --address, or "".
};

// What may follow the words `before` on the command line of `app`. `typed` is the start of it.
Completion Complete(const CLI::App& app, const std::vector<std::string>& before,
                    const std::string& typed);

// The daemon's containers or, with `wants_refs`, its resources that `typed` may be the start of. It
// gives none if the daemon does not answer within a second.
std::vector<std::string> NamesToComplete(const std::string& address, const std::string& typed,
                                         bool wants_refs);

}  // namespace tensoryard::cli
