#include "client/cli/completion.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "client/cpp/client.h"

namespace tensoryard::cli {
namespace {

// Without a match, each script falls back to the names of files.
// Bash has split COMP_WORDS at each ":" and "=", so its script splits the line again.
constexpr char kBashScript[] = R"script(_tensoryard() {
  local words match
  read -a words <<<"${COMP_LINE:0:COMP_POINT}."
  words[-1]=${words[-1]%.}
  COMPREPLY=()
  while IFS= read -r match; do
    printf -v match %q "$match"
    COMPREPLY+=("$match")
  done < <("$1" __complete "${words[@]:1}" 2>/dev/null)
}
complete -o default -F _tensoryard tensoryard
)script";
constexpr char kZshScript[] = R"script(#compdef tensoryard
_tensoryard() {
  local -a matches
  matches=(${(f)"$("${words[1]}" __complete "${(@Q)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#matches )); then compadd -- $matches; else _files; fi
}
compdef _tensoryard tensoryard
)script";
constexpr char kFishScript[] = R"script(function __tensoryard_complete
    set -l words (commandline -opc) (commandline -ct)
    tensoryard __complete $words[2..] 2>/dev/null | string match -r '.+'
    or __fish_complete_path $words[-1]
end
complete -c tensoryard -f -a '(__tensoryard_complete)'
)script";

// CLI11 keeps a group of options as a command without a name.
std::vector<const CLI::App*> Children(const CLI::App& command, bool groups) {
  return command.get_subcommands(
      [=](const CLI::App* child) { return child->get_name().empty() == groups; });
}

std::vector<const CLI::Option*> OptionsOf(const CLI::App& command, bool positional) {
  const auto is_wanted = [=](const CLI::Option* each) {
    return each->get_positional() == positional;
  };
  std::vector<const CLI::Option*> options = command.get_options(is_wanted);
  for (const CLI::App* group : Children(command, /*groups=*/true))
    std::ranges::copy(group->get_options(is_wanted), std::back_inserter(options));
  return options;
}

// CLI11 shows an option's choices only in its type name, as in "TEXT:{a,b}".
std::vector<std::string> ChoicesOf(const CLI::Option& option) {
  const std::vector<std::string> parts =
      absl::StrSplit(option.get_type_name(), absl::ByAnyChar("{}"));
  if (parts.size() < 3) return {};
  return absl::StrSplit(parts[1], ',');
}

}  // namespace

std::string CompletionScript(const std::string& shell) {
  return shell == "bash" ? kBashScript : shell == "zsh" ? kZshScript : kFishScript;
}

Completion Complete(const CLI::App& app, const std::vector<std::string>& before,
                    const std::string& typed) {
  Completion completion;
  const CLI::App* command = &app;
  std::vector<const CLI::Option*> flags = OptionsOf(app, /*positional=*/false);
  const CLI::Option* awaiting = nullptr;  // The flag whose value comes next.
  size_t argument_count = 0;
  for (const std::string& word : before) {
    const std::vector<const CLI::App*> children = Children(*command, /*groups=*/false);
    const auto child = std::ranges::find(children, word, &CLI::App::get_name);
    if (awaiting != nullptr) {
      if (awaiting->check_name("--address")) completion.address = word;
      awaiting = nullptr;
    } else if (word.size() > 1 && word.starts_with('-')) {
      if (word.starts_with("--address=")) completion.address = word.substr(word.find('=') + 1);
      for (const CLI::Option* flag : flags) {
        if (flag->check_name(word) && flag->get_expected_min() > 0) awaiting = flag;
      }
    } else if (child == children.end()) {
      ++argument_count;
    } else if (word != "help") {
      command = *child;
      std::ranges::copy(OptionsOf(*command, /*positional=*/false), std::back_inserter(flags));
    }
  }

  const std::vector<const CLI::Option*> arguments = OptionsOf(*command, /*positional=*/true);
  if (awaiting != nullptr) {
    completion.words = ChoicesOf(*awaiting);
  } else if (typed.starts_with('-')) {
    for (const CLI::Option* flag : flags) {
      for (const std::string& name : flag->get_lnames()) completion.words.push_back("--" + name);
    }
  } else if (arguments.empty()) {
    for (const CLI::App* child : Children(*command, /*groups=*/false))
      completion.words.push_back(child->get_name());
  } else if (argument_count < arguments.size() || arguments.back()->get_expected_max() > 1) {
    const CLI::Option& argument = *arguments[std::min(argument_count, arguments.size() - 1)];
    completion.words = ChoicesOf(argument);
    completion.argument = argument.get_name();
  }
  return completion;
}

std::vector<std::string> NamesToComplete(const std::string& address, const std::string& typed,
                                         bool wants_refs) {
  client::ClientOptions options = {.timeout = absl::Seconds(1),
                                   .credentials = client::Credentials::FromEnvironment()};
  options.connect_timeout = options.timeout;
  const absl::StatusOr<client::Client> yard = client::Client::Connect(address, options);
  std::vector<std::string> names;
  if (!yard.ok()) return names;
  if (wants_refs) {
    const size_t slash = typed.find('/');
    const auto infos = slash != std::string::npos
                           ? yard->container(typed.substr(0, slash)).ListResources()
                           : yard->ListResources();
    for (const ResourceInfo& info : infos.value_or(std::vector<ResourceInfo>()))
      names.push_back(info.handle.container + "/" + info.handle.name);
  } else {
    for (const ContainerInfo& info : yard->ListContainers().value_or(std::vector<ContainerInfo>()))
      names.push_back(info.name);
  }
  return names;
}

}  // namespace tensoryard::cli
