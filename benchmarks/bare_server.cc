// The floor of the benchmarks: the daemon's row store behind a blocking TCP socket, with no checks.
//
//   bare_server PORT WIDTH HAS_STRINGS
#include <unistd.h>

#include <shared_mutex>
#include <thread>
#include <vector>

#include "benchmarks/workload.h"
#include "resources/table/rows/memory_row_store.h"

namespace tensoryard {
namespace {

void Serve(int fd, const Layout& layout, RowStore& store, std::shared_mutex& mu) {
  const std::vector<std::byte> zeros(layout.row_bytes());
  Tensor key_bytes;
  Tensor rows;
  for (BareHeader header; ReceiveAll(fd, &header, sizeof(header));) {
    if (rows.shape()[0] != header.count) {
      key_bytes = Tensor::Allocate(DType::kInt64, {header.count * layout.key_bytes() / 8}).value();
      rows = layout.BlankRows(header.count);
    }
    ReceiveAll(fd, key_bytes.mutable_data(), key_bytes.data_bytes());
    const Tensor keys =
        layout.has_strings
            ? Layout::ViewStrings(reinterpret_cast<const char*>(key_bytes.data()), header.count)
            : key_bytes;
    if (header.is_insert != 0) {
      ReceiveAll(fd, rows.mutable_data(), rows.data_bytes());
      const std::unique_lock lock(mu);
      store.Upsert({keys, rows}, {});
    } else {
      const std::shared_lock lock(mu);
      store.Find(keys, zeros.data(), 0, /*counts_as_use=*/true, rows).IgnoreError();
    }
    send(fd, rows.data(), header.is_insert != 0 ? 1 : rows.data_bytes(), MSG_NOSIGNAL);
  }
  close(fd);
}

void Listen(int port, const Layout& layout) {
  const TableSpec spec = {.key_dtype = layout.key_dtype(), .value_shape = {layout.width}};
  MemoryRowStore store(spec, nullptr);
  std::shared_mutex mu;
  const int listener = OpenBareSocket();
  const int is_on = 1;  // The caller keeps the port reserved with a socket of its own.
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &is_on, sizeof(is_on));
  const sockaddr_in address = LoopbackPort(port);
  Require(bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
              listen(listener, SOMAXCONN) == 0,
          "cannot listen");
  while (true) {
    const int fd = accept(listener, nullptr, nullptr);
    std::thread([&, fd] { Serve(fd, layout, store, mu); }).detach();
  }
}

}  // namespace
}  // namespace tensoryard

int main(int argc, char** argv) {
  tensoryard::Require(argc == 4, "usage: bare_server PORT WIDTH HAS_STRINGS");
  tensoryard::Listen(std::stoi(argv[1]), {std::stoi(argv[2]), std::stoi(argv[3]) != 0});
}
