#include "server/logging.h"

#include "google/protobuf/stubs/logging.h"
#include "grpc/support/log.h"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"
#include "tensor/text.h"

namespace tensoryard {

void SetUpLogging(const std::string& level) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("tensoryard"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %v");
  spdlog::set_level(spdlog::level::from_str(level));
  gpr_set_log_function([](gpr_log_func_args* line) {
    spdlog::log(
        line->severity == GPR_LOG_SEVERITY_ERROR ? spdlog::level::warn : spdlog::level::debug,
        "gRPC: {}", Printable(line->message));
  });
  // Short of a crash, protobuf logs only about a client's bad message, which gets its own status.
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel severity, const char*, int, const std::string& message) {
        const bool fatal = severity == google::protobuf::LOGLEVEL_FATAL;
        spdlog::log(fatal ? spdlog::level::critical : spdlog::level::debug, "protobuf: {}",
                    Printable(message));
      });
}

}  // namespace tensoryard
