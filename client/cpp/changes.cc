#include "client/cpp/changes.h"

#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "tensor/status.h"

namespace tensoryard::client {

namespace {

absl::StatusOr<ChangePage> ReadChangePage(Connection& connection, const std::string& container,
                                          Attrs attrs, const CallOptions& options) {
  attrs["container"] = container;
  TY_ASSIGN_OR_RETURN(const Outputs outputs, connection.Run({"ReadChanges", {}, attrs}, options));
  const auto tensor = [&](size_t output) -> const Tensor& {
    return std::get<Tensor>(outputs.at(output));
  };
  const auto text = [&](size_t output, size_t i) {
    return std::string(tensor(output).values<absl::string_view>().at(i));
  };
  ChangePage page = {.position = text(6, 0), .caught_up = tensor(7).values<bool>().at(0)};
  for (int64_t i = 0; i < tensor(0).size(); ++i) {
    using enum Change::Type;
    const std::string type = text(2, i);
    page.changes.push_back(
        {type == "stored"        ? kStored
         : type == "removed"     ? kRemoved
         : type == "deleted"     ? kDeleted
         : type == "assigned"    ? kAssigned
         : type == "modified"    ? kModified
         : type == "transaction" ? kTransaction
                                 : kChanged,
         {container, text(0, i), text(1, i)},
         {std::get<TensorList>(outputs.at(4)).at(i), std::get<TensorList>(outputs.at(5)).at(i)},
         text(3, i)});
  }
  page.is_torn = page.position.find('+') != std::string::npos;
  return page;
}

}  // namespace

absl::StatusOr<ChangePage> Container::ReadChanges(const std::string& position, int64_t max_bytes,
                                                  const CallOptions& options) const {
  return ReadChangePage(*connection_, name_, {{"position", position}, {"max_bytes", max_bytes}},
                        options);
}

absl::StatusOr<ChangePage> Container::ReadChangesForMirror(const std::string& position,
                                                           int64_t max_bytes,
                                                           const CallOptions& options) const {
  return ReadChangePage(*connection_, name_,
                        {{"position", position}, {"max_bytes", max_bytes}, {"for_mirror", true}},
                        options);
}

}  // namespace tensoryard::client
