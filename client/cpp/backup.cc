// Carries a backup between a file and the daemon, which alone knows its format.
#include <cerrno>
#include <cstdio>

#include "base/text.h"
#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/files.h"
#include "tensor/status.h"
#include "wire/conversion.h"

namespace tensoryard::client {
namespace {

constexpr size_t kPartBytes = 512 << 10;  // Fits the smallest message limit.

absl::Status CannotStartOver() {
  return absl::AbortedError("the daemon went away, and a pipe cannot be started over");
}

absl::Status WriteToStdout(const std::string& bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), stdout) == bytes.size() &&
      std::fflush(stdout) == 0) {
    return absl::OkStatus();
  }
  return absl::ErrnoToStatus(errno, "cannot write it");
}

// Adds `path` to a file error. UNAVAILABLE becomes INTERNAL, so that the error is not mistaken for
// a daemon outage and retried.
absl::Status OfFile(const absl::Status& status, const std::string& path) {
  return Annotate(absl::IsUnavailable(status) ? absl::InternalError(status.message()) : status,
                  Printable(path));
}

absl::StatusOr<BackupInfo> RestoreInto(Connection& connection, const std::string& container,
                                       const std::string& path, const BackupOptions& options) {
  TY_ASSIGN_OR_RETURN(const File file, Annotate(OpenForReading(path), Printable(path)));
  v1::RestoreRequest first;
  first.set_container(container);
  v1::RestoreResponse response;
  int64_t sent = 0;
  const auto attempt = [&](Transfer& transfer) -> absl::Status {
    if (sent > 0 && std::fseek(file.get(), -sent, SEEK_CUR) != 0) return CannotStartOver();
    sent = 0;
    TY_ASSIGN_OR_RETURN(bool is_open, transfer.Send(first, /*last=*/false));
    for (v1::RestoreRequest part; is_open;) {
      std::string& data = *part.mutable_data();
      data.resize(kPartBytes);
      data.resize(std::fread(data.data(), 1, data.size(), file.get()));
      if (std::ferror(file.get()) != 0) {
        return OfFile(absl::ErrnoToStatus(errno, "cannot read it"), path);
      }
      sent += std::ssize(data);
      TY_ASSIGN_OR_RETURN(is_open, transfer.Send(part, /*last=*/data.empty()));
      if (data.empty()) break;
      if (options.on_progress) options.on_progress(sent);
    }
    TY_ASSIGN_OR_RETURN(const bool replied, transfer.Receive(response));
    return replied ? absl::OkStatus() : absl::InternalError("the call ended without a reply");
  };
  TY_RETURN_IF_ERROR(connection.RunTransfer("Restore", options.call, first.mutable_id(), attempt));
  return FromProto(response.info());
}

}  // namespace

absl::StatusOr<BackupInfo> Container::Backup(const std::string& path,
                                             const BackupOptions& options) const {
  v1::BackupRequest request;
  request.set_container(name_);
  v1::BackupResponse part;
  int64_t received = 0;
  const auto attempt = [&](Transfer& transfer) -> absl::Status {
    std::unique_ptr<OutputFile> file;
    if (path != "-") {
      TY_ASSIGN_OR_RETURN(file,
                          Annotate(OutputFile::Create(path, /*is_private=*/true), Printable(path)));
    } else if (received > 0) {
      return CannotStartOver();
    }
    received = 0;
    TY_RETURN_IF_ERROR(transfer.Send(request, /*last=*/true).status());
    while (!part.has_info()) {
      TY_ASSIGN_OR_RETURN(const bool replied, transfer.Receive(part));
      if (!replied) return absl::InternalError("the backup ended early");
      TY_RETURN_IF_ERROR(
          OfFile(file ? file->Append(part.data()) : WriteToStdout(part.data()), path));
      received += std::ssize(part.data());
      if (options.on_progress) options.on_progress(received);
    }
    return file ? OfFile(file->Commit(), path) : absl::OkStatus();
  };
  TY_RETURN_IF_ERROR(connection_->RunTransfer("Backup", options.call, nullptr, attempt));
  return FromProto(part.info());
}

absl::StatusOr<BackupInfo> Container::Restore(const std::string& path,
                                              const BackupOptions& options) const {
  return RestoreInto(*connection_, name_, path, options);
}

absl::StatusOr<BackupInfo> Client::Restore(const std::string& path,
                                           const BackupOptions& options) const {
  return RestoreInto(*connection_, "", path, options);
}

}  // namespace tensoryard::client
