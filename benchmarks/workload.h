// The keys and rows of benchmarks/workload.py, and the bare socket's protocol.
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstdlib>
#include <iostream>

#include "absl/strings/str_format.h"
#include "tensor/tensor.h"

namespace tensoryard {

inline void Require(bool condition, absl::string_view failure) {
  if (condition) return;
  std::cerr << failure << "\n";
  std::_Exit(1);
}

struct Layout {
  static constexpr int64_t kStringKeyBytes = 16;

  DType key_dtype() const { return has_strings ? DType::kString : DType::kInt64; }
  int64_t key_bytes() const { return has_strings ? kStringKeyBytes : sizeof(int64_t); }
  int64_t row_bytes() const { return width * sizeof(float); }

  Tensor KeysFor(absl::Span<const int64_t> ids) const {
    if (!has_strings) return Tensor::Vector(ids);
    std::string text;
    for (const int64_t id : ids) absl::StrAppendFormat(&text, "user:%011d", id);
    return ViewStrings(text.data(), std::ssize(ids)).OwnText().value();
  }

  static Tensor ViewStrings(const char* text, int64_t count) {
    Tensor keys = Tensor::Allocate(DType::kString, {count}).value();
    for (absl::string_view& key : keys.mutable_values<absl::string_view>())
      key = {std::exchange(text, text + kStringKeyBytes), kStringKeyBytes};
    return keys;
  }

  // The text of string keys lies in one piece.
  const char* BytesOf(const Tensor& keys) const {
    return has_strings ? keys.values<absl::string_view>()[0].data()
                       : reinterpret_cast<const char*>(keys.data());
  }

  Tensor BlankRows(int64_t count) const {
    return Tensor::Allocate(DType::kFloat32, {count, width}).value();
  }

  Tensor RowsFor(absl::Span<const int64_t> ids) const {
    Tensor rows = BlankRows(std::ssize(ids));
    float* next = rows.mutable_values<float>().data();
    const auto columns = static_cast<int32_t>(width);
    for (const int64_t id : ids) {
      for (int32_t column = 0; column < columns; ++column)
        *next++ = static_cast<float>(static_cast<int32_t>(id) + column);
    }
    return rows;
  }

  int64_t width = 0;
  bool has_strings = false;
};

// A request is this, the keys and, for an insert, the rows. The reply is the rows, or one byte.
struct BareHeader {
  int32_t is_insert = 0;
  int32_t count = 0;
};

inline sockaddr_in LoopbackPort(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

// A socket that a listener accepts is like it.
inline int OpenBareSocket() {
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  const int on = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return fd;
}

inline bool ReceiveAll(int fd, void* data, int64_t bytes) {
  return recv(fd, data, bytes, MSG_WAITALL) == bytes;
}

}  // namespace tensoryard
