// The entry point of the `tensoryard` command line: declares the flags, and runs the chosen
// command.
#include <array>
#include <cstdio>
#include <functional>
#include <map>
#include <set>

#include "CLI/CLI.hpp"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"
#include "base/version.h"
#include "client/cli/commands.h"
#include "client/cli/completion.h"
#include "client/cli/interrupt.h"
#include "client/cli/shape_text.h"
#include "client/cli/terminal.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;
constexpr std::array kKinds = {"dataset",       "model", "ordered_map",   "quantile_stream",
                               "replay_buffer", "table", "unordered_map", "variable"};

template <typename T>
T OrUsageError(const std::string& flag, absl::StatusOr<T> parsed) {
  if (!parsed.ok()) throw CLI::ValidationError(flag, std::string(parsed.status().message()));
  return *std::move(parsed);
}

absl::StatusOr<char> OneOf(const std::map<std::string, char>& names, const std::string& text) {
  std::string known;
  for (const auto& [name, character] : names) {
    if (text == name || text == std::string(1, character)) return character;
    known += (known.empty() ? "" : ", ") + name;
  }
  return Invalid("expected one of %s", known);
}

// CLI11 reads an argument in brackets as a list, and would turn the key "[CLS]" into "CLS". So
// append a NUL, which no real argument contains, to such arguments, and have every option strip it
// again. Returns the arguments in reverse order, as CLI11 expects.
std::vector<std::string> Shield(CLI::App& app, int argc, char** argv) {
  const auto unshield = [](const std::string& text) { return text.substr(0, text.find('\0')); };
  std::vector<CLI::App*> commands = {&app};
  for (size_t i = 0; i < commands.size(); ++i) {
    for (CLI::App* command : commands[i]->get_subcommands(nullptr)) commands.push_back(command);
    for (CLI::Option* option : commands[i]->get_options()) {
      if (option->get_expected_min() > 0) option->transform(unshield);
    }
  }
  std::vector<std::string> reversed;
  for (int i = argc - 1; i > 0; --i) {
    std::string& argument = reversed.emplace_back(argv[i]);
    if (argument.starts_with('[') && argument.ends_with(']')) argument += '\0';
  }
  return reversed;
}

absl::StatusOr<char> SeparatorFromName(const std::string& name) {
  return OneOf({{"comma", ','}, {"pipe", '|'}, {"semicolon", ';'}, {"space", ' '}, {"tab", '\t'}},
               name);
}

std::string CheckSeconds(std::string text) {
  if (CLI::Range(0.001, 1e6)(text).empty()) return "";
  return "expected a number of seconds from 0.001 to 1000000, got " + Quote(text);
}

void AddMemoryBytes(CLI::App& command, Attrs& settings) {
  command
      .add_option_function<int64_t>(
          "--memory-bytes", [&settings](int64_t bytes) { settings["memory_bytes"] = bytes; },
          "Keep only this much of a table in memory, such as 8GiB, and the rest on disk")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE");
}

CLI::Option* AddQuantization(CLI::App& command, Attrs& settings) {
  return command
      .add_option_function<std::string>(
          "--quantization",
          [&settings](const std::string& name) { settings["quantization"] = name; },
          "Store rows of floats with a byte for each element")
      ->check(CLI::IsMember({"uint8"}));
}

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(0, 1)->fallthrough()->set_version_flag("--version", kVersion);
    app_.add_option("--address", address_, "The daemon, or some of a cluster's")
        ->type_name("HOST:PORT,...")
        ->envname("TENSORYARD_ADDRESS")
        ->capture_default_str();
    app_.add_option("--timeout", timeout_seconds_,
                    "For each call. An op that waits has no limit unless this is given")
        ->type_name("SECONDS")
        ->envname("TENSORYARD_TIMEOUT")
        ->check(CheckSeconds)
        ->capture_default_str();
    app_.add_flag("--json", json_, "Print JSON, for scripts")->envname("TENSORYARD_JSON");
    app_.add_option("--container", container_, "The container of every REF")
        ->envname("TENSORYARD_CONTAINER");
    app_.add_option("--kind", kind_, "The kind of every REF, where two kinds share a name")
        ->type_name("KIND:{" + absl::StrJoin(kKinds, ",") + "}")
        ->envname("TENSORYARD_KIND");
    AddCredentials();
    AddResourceCommands();
    AddTableCommands();
    AddOpCommands();
    AddDatasetCommands();
    AddImport();
    AddExport();
    AddDurabilityCommands();
    AddMirrorCommands();
    AddClusterCommands();
    AddHelpCommands();
    AddFooters();
  }

  int Main(int argc, char** argv) {
    if (argc > 2 && absl::string_view(argv[1]) == kCompleteCommand)
      return PrintCompletions({argv + 2, argv + argc - 1}, argv[argc - 1]);
    CleanUpOnInterrupt();
    try {
      app_.parse(Shield(app_, argc, argv));
      if (app_.got_subcommand("help")) ShowHelp(words_);
      if (app_.got_subcommand("completion"))
        return std::fputs(CompletionScript(name_).c_str(), stdout) < 0 ? kFailure : 0;
      // CLI11 may ignore a value from the environment that fails a check of its own.
      if (!kind_.empty() && std::ranges::count(kKinds, kind_) == 0)
        throw CLI::ValidationError(
            "--kind", absl::StrFormat("expected one of %s, got %s", absl::StrJoin(kKinds, ", "),
                                      Quote(kind_)));
      // Check this after parsing, so that an unknown command gets an error that names it.
      if (chosen_ == nullptr) throw CLI::RequiredError("A command");
      if (!kind_.empty() && TakesWholeContainer())
        throw CLI::ValidationError("--kind",
                                   "this command takes a whole container, with every kind");
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kUsageError;
    }
    absl::Status status = Run();
    if (std::fflush(stdout) != 0)
      status.Update(absl::ErrnoToStatus(errno, "cannot write the output"));
    if (status.ok()) return 0;
    PrintFailure(status);
    return kFailure;
  }

 private:
  using Command = std::function<absl::Status(const Context&)>;

  CLI::App& Add(const std::string& name, const std::string& help, const Command& command) {
    return *app_.add_subcommand(name, help)->callback([this, command] { chosen_ = command; });
  }

  bool TakesWholeContainer() const {
    const std::string& name = app_.get_subcommands().front()->get_name();
    return name == "backup" || name == "restore" || name == "mirror" || name == "durability" ||
           name == "rollback" || name.find("snapshot") != std::string::npos ||
           (name == "rm" && words_.empty());
  }

  bool HasOptions(const std::string& command) {
    return std::ranges::any_of(app_.get_subcommand(command)->get_options(), [](CLI::Option* each) {
      return each->nonpositional() && each->count() > 0;
    });
  }

  absl::Status Run() {
    client::ClientOptions options = {.timeout = absl::Seconds(timeout_seconds_),
                                     .credentials = credentials_};
    client::CallOptions waiting;
    if (app_.count("--timeout") > 0) waiting.timeout = options.timeout;
    options.connect_timeout = std::min(options.connect_timeout, options.timeout);
    absl::StatusOr<client::Client> client = client::Client::Connect(address_, options);
    if (absl::IsUnauthenticated(client.status()) && credentials_.token.empty() &&
        app_.got_subcommand("health")) {
      TY_RETURN_IF_ERROR(client::Client::Probe(address_, options));
      json_ ? PrintJson({{"status", "SERVING"}}) : PrintColumns({{"status", "SERVING"}});
      return absl::OkStatus();
    }
    TY_RETURN_IF_ERROR(client.status());
    return chosen_({*std::move(client), json_, container_, kind_, waiting});
  }

  void AddHelpCommands() {
    app_.add_subcommand("help", "Show a command's arguments and flags")
        ->add_option("COMMAND", words_);
    app_.add_subcommand("completion", "Print the script that completes these commands in a shell")
        ->add_option("SHELL", name_)
        ->check(CLI::IsMember({"bash", "fish", "zsh"}))
        ->required();
  }

  // Throws what --help after these commands throws.
  void ShowHelp(std::vector<std::string> names) {
    CLI::App* command = &app_;
    for (const std::string& name : names) {
      const auto found =
          command->get_subcommands([&](CLI::App* each) { return each->get_name() == name; });
      if (found.empty()) throw CLI::ValidationError("there is no command " + Quote(name));
      command = found.front();
    }
    names.emplace_back("--help");
    std::ranges::reverse(names);
    app_.parse(names);
  }

  int PrintCompletions(const std::vector<std::string>& before, const std::string& typed) {
    Completion completion = Complete(app_, before, typed);
    if (completion.argument == "REF" || completion.argument == "CONTAINER") {
      const char* variable = std::getenv("TENSORYARD_ADDRESS");
      const std::string address = !completion.address.empty() ? completion.address
                                  : variable != nullptr       ? variable
                                                              : address_;
      completion.words = NamesToComplete(address, typed, completion.argument == "REF");
    }
    for (const std::string& word : std::set(completion.words.begin(), completion.words.end())) {
      if (word.starts_with(typed)) absl::PrintF("%s\n", word);
    }
    return 0;
  }

  void AddFooters() {
    const std::string ref =
        "A REF is CONTAINER/NAME, split at its first \"/\". With --container it is only the "
        "name.\n";
    app_.footer(ref);
    for (CLI::App* command : app_.get_subcommands(nullptr)) {
      command->footer((absl::StrContains(command->help(), "REF") ? ref : "") +
                      "`tensoryard --help` has --address, --json and the other common flags.");
    }
  }

  void AddCredentials() {
    const std::string group = "Access, also as TENSORYARD_TOKEN and so on";
    const auto add = [&](const std::string& flag, std::string& value, const std::string& type,
                         const std::string& help) {
      app_.add_option(flag, value, help)->type_name(type)->group(group);
    };
    add("--token", credentials_.token, "TOKEN",
        "Prefer the variable, which other users cannot see");
    app_.add_flag("--tls", credentials_.tls, "Use TLS, as the next four also do")->group(group);
    add("--ca-cert", credentials_.ca_cert, "FILE",
        "The authority that has signed the daemon's certificate; by default the system's");
    add("--client-cert", credentials_.client_cert, "FILE",
        "The client's certificate, for mutual TLS");
    add("--client-key", credentials_.client_key, "FILE", "Its private key");
    add("--server-name", credentials_.server_name, "NAME",
        "The name in the daemon's certificate, if that is not the address's host");
  }

  void AddResourceCommands() {
    CLI::App& ls = Add("ls", "List resources", [this](const Context& context) {
      return containers_ ? ListContainers(context)
                         : ListResources(context, name_.empty() ? container_ : name_);
    });
    auto* one = ls.add_option("CONTAINER", name_, "Only this container's");
    ls.add_flag("--containers", containers_, "List the containers instead")->excludes(one);

    Add("describe", "Show a resource's spec and state, and draw a quantile stream",
        [this](const Context& context) { return Describe(context, name_); })
        .add_option("REF", name_)
        ->required();

    CLI::App& rm = Add("rm", "Delete resources", [this](const Context& context) {
      return !words_.empty() ? Remove(context, words_, force_) : ResetContainer(context, name_);
    });
    auto& what = *rm.add_option_group("What to delete")->require_option(1);
    what.add_option("REF", words_, "Delete these");
    what.add_option("--all", name_, "Delete all that this container holds")->type_name("CONTAINER");
    rm.add_flag("-f,--force", force_, "Ignore a resource that does not exist");

    CLI::App& get = Add("get", "Print a table's rows or a variable's value",
                        [this](const Context& context) { return Get(context, name_, words_); });
    get.add_option("REF", name_)->required();
    get.add_option("KEY", words_, "A table's keys, or a variable's index such as 1:3,::2");

    CLI::App& failed =
        Add("failed", "List what a staging map or a dataset's jobs have set aside",
            [this](const Context& context) { return ListFailed(context, name_, requeue_); });
    failed.add_option("REF", name_)->required();
    failed.add_flag("--requeue", requeue_, "Make them ready again, which waits for room");

    Add("health", "Show whether the daemon is serving", Health);
  }

  void AddTableCommands() {
    CLI::App& head = Add("head", "Print the first rows of a table", [this](const Context& context) {
      return Head(context, name_, row_count_);
    });
    head.add_option("REF", name_)->required();
    head.add_option("-n,--rows", row_count_, "How many")
        ->check(CLI::Range(int64_t{1}, int64_t{1'000'000}))
        ->capture_default_str();

    CLI::App& nearest = Add("nearest", "Print the keys whose rows are nearest to a key's",
                            [this](const Context& context) {
                              return Nearest(context, name_, path_, row_count_, metric_);
                            });
    nearest.add_option("REF", name_)->required();
    nearest.add_option("KEY", path_)->required();
    nearest.add_option("-n,--rows", row_count_, "How many")
        ->check(CLI::Range(int64_t{1}, int64_t{1'000'000}))
        ->capture_default_str();
    nearest.add_option("--metric", metric_)
        ->check(CLI::IsMember({"cosine", "dot", "l2"}))
        ->capture_default_str();

    CLI::App& alter =
        Add("alter", "Change the settings of a table that may be in use",
            [this](const Context& context) { return Alter(context, name_, settings_); });
    alter.add_option("REF", name_)->required();
    auto& settings = *alter.add_option_group("Settings")->require_option();
    const auto add = [&]<typename T>(const T&, const std::string& name, const std::string& help) {
      const auto set = [this, name](const T& value) { settings_[name] = value; };
      settings.add_option_function<T>("--" + absl::StrReplaceAll(name, {{"_", "-"}}), set, help);
    };
    add(0.0, "learning_rate", "Of the table's optimizer");
    add(int64_t{0}, "max_rows", "0 is no limit");
    add(int64_t{0}, "max_bytes", "0 is no limit");
    add(std::string(), "eviction", "lru or lfu");
    add(0.0, "time_to_live", "In seconds; 0 is no limit");
    add(std::string(), "expiry", "Whether that counts from a row's last use or write");
    add(int64_t{0}, "admit_after", "A key gets its row when it has been looked up this often");
    AddMemoryBytes(settings, settings_);

    CLI::App& rename =
        Add("rename", "Give a table another name in its container",
            [this](const Context& context) { return Rename(context, name_, path_); });
    rename.add_option("REF", name_)->required();
    rename.add_option("NEW", path_, "A name, or a REF")->required();
  }

  void AddSnapshotCommands() {
    const auto with_names = [this](CLI::App& command) -> CLI::App& {
      command.add_option("CONTAINER", name_)->required();
      command.add_option("NAME", snapshot_)->required();
      return command;
    };
    with_names(Add("snapshot", "Keep one instant of a container on the daemon's disk, under a name",
                   [this](const Context& context) {
                     return TakeSnapshot(context, name_, snapshot_, replace_);
                   }))
        .add_flag("--replace", replace_, "Replace a snapshot of that name");
    Add("snapshots", "List a container's snapshots",
        [this](const Context& context) { return ListSnapshots(context, name_); })
        .add_option("CONTAINER", name_)
        ->required();
    with_names(Add("rollback", "Replace all that a container holds with one of its snapshots",
                   [this](const Context& context) { return Rollback(context, name_, snapshot_); }));
    with_names(
        Add("delete-snapshot", "Delete one of a container's snapshots",
            [this](const Context& context) { return DeleteSnapshot(context, name_, snapshot_); }));
  }

  void AddOpCommands() {
    Add("ops", "List the ops, or show one", [this](const Context& context) {
      return ShowOps(context, name_);
    }).add_option("OP", name_);

    CLI::App& exec = Add("exec", "Run one op",
                         [this](const Context& context) { return Exec(context, name_, words_); });
    exec.add_option("OP", name_)->required();
    exec.add_option("ARGUMENT", words_,
                    "NAME=VALUE. A resource is a REF. A tensor is JSON, such as keys=[1,2], with "
                    "the resource's dtype unless it is typed, as in value=float64:[0.5]");
  }

  void AddDatasetCommands() {
    CLI::App& add =
        Add("register", "Register a dataset that reads the daemon's files",
            [this](const Context& context) { return Register(context, name_, words_, pipeline_); });
    add.add_option("REF", name_)->required();
    add.add_option("FILE", words_, "Under the daemon's --dataset-root")->required();
    add.add_option("--format", pipeline_.format)
        ->required()
        ->transform(CLI::IsMember({"tfrecord", "lines", "csv", "parquet", "arrow", "jsonl"},
                                  CLI::ignore_case));
    add.add_option("--compression", pipeline_.compression,
                   "gzip, zlib or zstd; found by itself for text");
    add.add_option("--columns", pipeline_.columns,
                   "csv: each column's dtype, such as int64,float32,string; parquet, arrow and "
                   "jsonl: the columns' names")
        ->delimiter(',')
        ->allow_extra_args(false);
    add.add_flag("--header", pipeline_.has_header, "csv: the first row is a header");
    const auto set_separator = [this](const std::string& name) {
      pipeline_.separator = OrUsageError("--separator", SeparatorFromName(name));
    };
    add.add_option_function<std::string>("--separator", set_separator,
                                         "csv: comma (the default), semicolon, tab, pipe or space");
    auto* shuffle = add.add_option("--shuffle", pipeline_.shuffle,
                                   "Shuffle, with a buffer of this many elements");
    add.add_option("--seed", pipeline_.seed, "For the shuffle")->needs(shuffle);
    add.add_option("--batch", pipeline_.batch, "Then make batches of this many");

    CLI::App& copy =
        Add("copy-dataset", "Register a dataset with another's elements and jobs of its own",
            [this](const Context& context) { return CopyDataset(context, path_, name_); });
    copy.add_option("ORIGINAL", path_, "A REF that you may read")->required();
    copy.add_option("REF", name_)->required();

    CLI::App& read =
        Add("read", "Print a dataset's elements, each as a line of JSON",
            [this](const Context& context) { return Read(context, name_, reading_, limit_); });
    read.add_option("REF", name_)->required();
    read.add_option("--job", reading_.job,
                    "Take a share of this named job, and acknowledge what is printed");
    read.add_option("--epoch", reading_.epoch,
                    "Which pass over the data; each has its own shuffle");
    read.add_option("--limit", limit_, "Stop after this many")
        ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""));
  }

  void AddImport() {
    CLI::App& command = Add(
        "import", "Fill a table from files, or publish a version of a model",
        [this](const Context& context) {
          if (NamesModel(context, name_)) {
            if (!HasOptions("import")) return ImportModel(context, name_, words_);
            return Invalid("a model takes all tensors as they are, and none of import's options");
          }
          return Import(context, name_, words_, read_, settings_, upserts_);
        });
    command.add_option("REF", name_)->required();
    command
        .add_option("FILE", words_,
                    "Parquet, Arrow, JSON Lines, NumPy, safetensors, word2vec or text such as CSV; "
                    "a folder or a glob; - is stdin")
        ->required();
    command.add_flag("--upsert", upserts_, "Add to the table's rows instead of replacing them");
    auto* key_column =
        command.add_option("--key-column", read_.key_column, "By name, or by place from 1");
    command
        .add_option("--value-columns", read_.value_columns,
                    "Names or places, such as x,y or 2-65 or 'emb_*'")
        ->delimiter(',')
        ->allow_extra_args(false);
    auto* keys = command
                     .add_option("--keys", read_.keys_path,
                                 "A file with one key on each line, or an .npy vector")
                     ->excludes(key_column);
    command.add_flag("--row-numbers", read_.row_numbers, "Key the rows by their numbers, from 0")
        ->excludes(key_column)
        ->excludes(keys);
    const auto add = [&](const std::string& flag, auto& target, const auto& parse,
                         const std::string& help) {
      const auto set = [flag, &target, parse](const std::string& text) {
        target = OrUsageError(flag, parse(text));
      };
      return command.add_option_function<std::string>(flag, set, help);
    };
    add("--key-dtype", read_.key_dtype, DTypeFromName,
        "int32, int64 or string (the default for text)");
    add("--value-dtype", read_.value_dtype, DTypeFromName, "float32 is the default for text");
    add("--value-shape", read_.value_shape, ParseShape,
        "Of a row, such as 4,8; by default a vector");
    add("--separator", read_.separator, SeparatorFromName,
        "comma, semicolon, tab, pipe or space; found by itself otherwise");
    add("--decimal", read_.decimal,
        std::bind_front(OneOf, std::map<std::string, char>{{"comma", ','}, {"point", '.'}}),
        "point or comma; found by itself otherwise");
    command.add_flag_callback(
        "--header", [this] { read_.header = true; }, "The first line is a header");
    command.add_flag_callback(
        "--no-header", [this] { read_.header = false; }, "Every line is a row");
    command.add_option("--skip-lines", read_.skip_lines, "Ignore this many lines at the start")
        ->check(CLI::Range(0, INT32_MAX).description(""));
    command.add_flag_callback(
        "--sharded", [this] { settings_["sharded"] = true; },
        "Have a cluster spread a new table over its shards");
    AddMemoryBytes(command, settings_);
    AddQuantization(command, settings_);
    command.add_option("--tensor", read_.tensor,
                       "safetensors and .npz: the tensor that holds the rows");
  }

  void AddExport() {
    CLI::App& command =
        Add("export", "Write a table or a model to a file that import reads back exactly",
            [this](const Context& context) {
              return model_version_ || NamesModel(context, name_)
                         ? ExportModel(context, name_, path_, format_, model_version_)
                         : Export(context, name_, path_, format_);
            });
    command.add_option("REF", name_)->required();
    command.add_option("FILE", path_)->required();
    command.add_option("--format", format_, "By default, the file's extension")
        ->check(CLI::IsMember({"safetensors", "parquet", "csv", "tsv", "vec"}));
    command.add_option("--model-version", model_version_, "By default, a model's latest");
  }

  void AddDurabilityCommands() {
    CLI::App& backup =
        Add("backup", "Save one instant of a container to a file, while writes go on",
            [this](const Context& context) { return Backup(context, name_, path_); });
    backup.add_option("CONTAINER", name_)->required();
    backup.add_option("FILE", path_, "- is stdout")->required();

    const auto restore = [this](const Context& context) {
      return Restore(context, words_.size() == 2 ? words_.front() : container_, words_.back());
    };
    Add("restore", "Replace all that a container holds with a backup, or change nothing", restore)
        .add_option(
            "FILE", words_,
            "- is stdin. A CONTAINER may come first; by default, the one that was backed up")
        ->expected(1, 2)
        ->required();

    AddSnapshotCommands();

    CLI::App& durability =
        Add("durability", "Show or set what a container's writes survive",
            [this](const Context& context) { return SetDurability(context, name_, level_); });
    durability.add_option("CONTAINER", name_)->required();
    durability.add_option("LEVEL", level_, "memory, journal, sync, or default for the daemon's")
        ->check(CLI::IsMember({"memory", "journal", "sync", "default"}, CLI::ignore_case)
                    .description(""));

    Add("checkpoint", "Take a checkpoint now; the daemon also does so by itself", Checkpoint);
  }

  void AddClusterCommands() {
    CLI::App& cluster =
        *app_.add_subcommand("cluster", "Show a cluster's shards, and move hash slots among them")
             ->require_subcommand(1)
             ->fallthrough();
    const auto add = [&](const std::string& name, const std::string& help, const Command& command) {
      return cluster.add_subcommand(name, help)->callback([this, command] { chosen_ = command; });
    };
    add("status", "Show the shards, their daemons and their hash slots", ShowCluster);
    CLI::App* rebalance =
        add("rebalance", "Spread the hash slots evenly over the shards that are not drained",
            [this](const Context& context) {
              return Rebalance(context, {.include = words_}, !no_wait_);
            });
    rebalance->add_option("--include", words_, "Drained shards that are to get hash slots again")
        ->type_name("SHARD");
    CLI::App* drain =
        add("drain", "Move all hash slots off some shards, so that they can be stopped",
            [this](const Context& context) {
              return Rebalance(context, {.drain = words_}, !no_wait_);
            });
    drain->add_option("SHARD", words_)->required();
    for (CLI::App* command : {rebalance, drain})
      command->add_flag("--no-wait", no_wait_, "Return at once; the daemons carry on either way");
    CLI::App* promote =
        add("promote",
            "Make a standby the primary though it lacks writes, when those that have them are gone "
            "for good",
            [this](const Context& context) { return Promote(context, name_, accept_loss_); });
    promote->add_option("ADDRESS", name_, "HOST:PORT, as `cluster status` shows it")->required();
    promote
        ->add_option("--accept-loss", accept_loss_,
                     "The code that it gives when it shows what would be lost")
        ->type_name("CODE");
  }

  void AddMirrorCommands() {
    const auto keep = [this](const Context& context) {
      mirror_.source_address = address_;
      mirror_.connection = {.timeout = absl::Seconds(timeout_seconds_),
                            .credentials = credentials_};
      for (const auto& [member, value] : target_credentials_)
        mirror_.connection.credentials.*member = value;
      return KeepMirror(context, mirror_);
    };
    CLI::App& mirror =
        Add("mirror", "Keep a copy of a container's tables and variables on another daemon", keep);
    mirror.add_option("CONTAINER", mirror_.container)->required();
    mirror.add_option("--to", mirror_.address, "The daemon that gets the copy")
        ->type_name("HOST:PORT")
        ->required();
    mirror.add_option("--to-container", mirror_.target_container, "By default, the same name");
    AddMemoryBytes(mirror, mirror_.table_settings);
    mirror
        .add_option_function<std::string>(
            "--value-dtype",
            [this](const std::string& name) { mirror_.value_dtype = *DTypeFromName(name); },
            "Round tables of wider floats to this")
        ->check(CLI::IsMember({"float16", "bfloat16"}))
        ->excludes(AddQuantization(mirror, mirror_.table_settings));
    mirror.add_flag("--once", mirror_.once, "Stop when the copy has caught up");
    mirror.add_flag("--overwrite", mirror_.overwrite,
                    "Copy everything afresh, even into a container that is no mirror of this one");
    const auto add = [&](const std::string& flag, std::string client::Credentials::*member) {
      const auto set = [this, member](const std::string& value) {
        target_credentials_.emplace_back(member, value);
      };
      return mirror.add_option_function<std::string>("--to-" + flag, set,
                                                     "For that daemon, in place of --" + flag);
    };
    add("token", &client::Credentials::token)->type_name("TOKEN")->envname("TENSORYARD_TO_TOKEN");
    add("ca-cert", &client::Credentials::ca_cert)->type_name("FILE");
    add("server-name", &client::Credentials::server_name)->type_name("NAME");

    Add("digest", "Print a hash of tables and variables, which is equal wherever they are",
        [this](const Context& context) { return PrintDigest(context, name_); })
        .add_option("WHAT", name_, "A CONTAINER, or a REF");
  }

  CLI::App app_{"The command line of tensoryard.", "tensoryard"};
  Command chosen_;
  std::string address_ = "127.0.0.1:7470";
  double timeout_seconds_ = 60;
  client::Credentials credentials_ = client::Credentials::FromEnvironment();
  MirrorOptions mirror_;
  std::vector<std::pair<std::string client::Credentials::*, std::string>> target_credentials_;
  PipelineOptions pipeline_;
  client::ReadOptions reading_;
  int64_t limit_ = -1;
  int64_t row_count_ = 10;
  std::string metric_ = "cosine";
  Attrs settings_;
  bool json_ = false;
  std::string container_;
  std::string kind_;
  // The commands' own arguments.
  std::string name_;
  std::string path_;
  std::string format_;
  std::optional<int64_t> model_version_;
  std::string level_;
  std::vector<std::string> words_;
  bool containers_ = false;
  bool force_ = false;
  bool requeue_ = false;
  std::string snapshot_;
  bool replace_ = false;
  bool no_wait_ = false;
  std::string accept_loss_;
  ReadOptions read_;
  bool upserts_ = false;
};

}  // namespace
}  // namespace tensoryard::cli

int main(int argc, char** argv) { return tensoryard::cli::CommandLine().Main(argc, argv); }
