// The command `failed`, which lists or requeues the tuples that a staging map has set aside.
#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"
#include "tensor/status.h"

namespace tensoryard::cli {

absl::Status FailedTuples(const Context& context, const std::string& ref, bool requeues) {
  const Handle name = context.Resolve(ref);
  TY_ASSIGN_OR_RETURN(const client::StagingMap map,
                      context.client.container(name.container).OpenStagingMap(name.name));
  Json json = Json::array();
  std::vector<std::vector<std::string>> rows = {{"KEY", "ATTEMPTS"}};
  TY_RETURN_IF_ERROR(map.Scan("failed", [&](const client::StagedTuple& tuple) {
    json.push_back({{"key", tuple.key}, {"attempts", tuple.attempts}});
    rows.push_back({absl::StrCat(tuple.key), absl::StrCat(tuple.attempts)});
    return requeues ? map.Requeue(tuple.key, context.waiting) : absl::OkStatus();
  }));
  if (requeues) rows = {{absl::StrCat("requeued ", json.size())}};
  Print(context, json, rows);
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
