// The C++ side of the benchmarks. benchmarks/drivers.py runs it.
//
//   cpp_driver tensoryard|shared|redis|bare ADDRESS WIDTH HAS_STRINGS
//
// A job is the line "find|insert THREADS CALLS KEYS_A_CALL KEYS_A_COMMAND" and then its ids. The
// answer is the microseconds of each call, and then of the whole job, as doubles. Each thread has a
// connection of its own, but for `shared`, where all use one tensoryard client.
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstring>
#include <latch>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "benchmarks/workload.h"
#include "client/cpp/client.h"
#include "hiredis/hiredis.h"

namespace tensoryard {
namespace {

struct Job {
  std::string op;
  int64_t threads = 0;
  int64_t calls = 0;
  int64_t batch = 0;
  int64_t keys_a_command = 0;
};

int PortOf(const std::string& address) { return std::stoi(address.substr(address.rfind(':') + 1)); }

redisContext* ConnectToRedis(const std::string& address) {
  return address.starts_with("unix:") ? redisConnectUnix(&address[address.find(':') + 1])
                                      : redisConnect("127.0.0.1", PortOf(address));
}

class Store {
 public:
  virtual ~Store() = default;
  virtual Tensor Find(const Tensor& keys) = 0;
  virtual void Insert(const Tensor& keys, const Tensor& rows) = 0;
};

class TensoryardStore final : public Store {
 public:
  TensoryardStore(const std::string& address, const Layout& layout)
      : table_(client::Client::Connect(address)
                   .value()
                   .container("bench")
                   .OpenOrCreateTable(
                       "rows", {.key_dtype = layout.key_dtype(), .value_shape = {layout.width}})
                   .value()) {}

  Tensor Find(const Tensor& keys) override { return table_.Find(keys).value(); }

  void Insert(const Tensor& keys, const Tensor& rows) override {
    const absl::Status status = table_.Insert(keys, rows);
    Require(status.ok(), status.message());
  }

 private:
  const client::Table table_;
};

// A value is a row's bytes. A batch is a pipeline of commands, each sent as soon as it is ready.
class RedisStore final : public Store {
 public:
  RedisStore(const std::string& address, const Layout& layout, const Job& job)
      : layout_(layout), job_(job), context_(ConnectToRedis(address), redisFree) {
    Require(context_ != nullptr && context_->err == 0, "cannot connect to Redis");
  }

  Tensor Find(const Tensor& keys) override {
    Tensor rows = layout_.BlankRows(keys.size());
    std::byte* next = rows.mutable_data();
    for (int64_t commands = Send("MGET", keys, nullptr); commands > 0; --commands) {
      const Reply reply = Receive();
      for (const redisReply* value : absl::MakeSpan(reply->element, reply->elements)) {
        Require(std::cmp_equal(value->len, layout_.row_bytes()), "Redis lacks a key");
        std::memcpy(std::exchange(next, next + value->len), value->str, value->len);
      }
    }
    return rows;
  }

  void Insert(const Tensor& keys, const Tensor& rows) override {
    for (int64_t commands = Send("MSET", keys, &rows); commands > 0; --commands) Receive();
  }

 private:
  using Reply = std::unique_ptr<redisReply, void (*)(void*)>;

  int64_t Send(const char* name, const Tensor& keys, const Tensor* rows) {
    const auto add = [&](const void* array, int64_t i, size_t bytes) {
      words_.push_back(static_cast<const char*>(array) + i * bytes);
      lengths_.push_back(bytes);
    };
    const char* const key_bytes = layout_.BytesOf(keys);
    int64_t commands = 0;
    for (int64_t i = 0; i < keys.size(); ++commands) {
      words_.assign({name});
      lengths_.assign({std::strlen(name)});
      for (const int64_t end = std::min(keys.size(), i + job_.keys_a_command); i < end; ++i) {
        add(key_bytes, i, layout_.key_bytes());
        if (rows != nullptr) add(rows->data(), i, layout_.row_bytes());
      }
      redisAppendCommandArgv(context_.get(), static_cast<int>(words_.size()), words_.data(),
                             lengths_.data());
      for (int is_sent = 0; is_sent == 0;)
        Require(redisBufferWrite(context_.get(), &is_sent) == REDIS_OK, "Redis has gone");
    }
    return commands;
  }

  Reply Receive() {
    void* raw = nullptr;
    redisGetReply(context_.get(), &raw);
    Reply reply(static_cast<redisReply*>(raw), freeReplyObject);
    Require(reply != nullptr && reply->type != REDIS_REPLY_ERROR, "Redis failed");
    return reply;
  }

  const Layout layout_;
  const Job& job_;
  const std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  std::vector<const char*> words_;
  std::vector<size_t> lengths_;
};

class BareStore final : public Store {
 public:
  BareStore(int port, const Layout& layout) : layout_(layout) {
    const sockaddr_in address = LoopbackPort(port);
    Require(connect(fd_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0,
            "cannot connect to the bare server");
  }
  ~BareStore() override { close(fd_); }

  Tensor Find(const Tensor& keys) override {
    Tensor rows = layout_.BlankRows(keys.size());
    Exchange(keys, Tensor(), rows.mutable_data(), rows.data_bytes());
    return rows;
  }

  void Insert(const Tensor& keys, const Tensor& rows) override {
    char done = 0;
    Exchange(keys, rows, &done, 1);
  }

 private:
  void Exchange(const Tensor& keys, const Tensor& rows, void* reply, int64_t reply_bytes) const {
    const BareHeader header = {rows.size() > 0, static_cast<int32_t>(keys.size())};
    const auto part = [](const void* data, size_t bytes) {
      return iovec{const_cast<void*>(data), bytes};
    };
    const std::array parts = {part(&header, sizeof(header)),
                              part(layout_.BytesOf(keys), keys.size() * layout_.key_bytes()),
                              part(rows.data(), rows.data_bytes())};
    Require(writev(fd_, parts.data(), parts.size()) > 0 && ReceiveAll(fd_, reply, reply_bytes),
            "the bare server has gone");
  }

  const Layout layout_;
  const int fd_ = OpenBareSocket();
};

template <typename Work>
double Microseconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

void Run(const Job& job, const Layout& layout, Store& store, const int64_t* all_ids,
         double* times) {
  for (int64_t call = 0; call < job.calls; ++call) {
    const auto ids = absl::MakeSpan(all_ids + call * job.batch, job.batch);
    const Tensor keys = layout.KeysFor(ids);
    const Tensor expected = layout.RowsFor(ids);
    if (job.op == "insert") {
      times[call] = Microseconds([&] { store.Insert(keys, expected); });
      continue;
    }
    Tensor found;
    times[call] = Microseconds([&] { found = store.Find(keys); });
    Require(found == expected, "the store gave wrong rows");
  }
}

void Serve(const std::string& kind, const std::string& address, const Layout& layout) {
  Job job;
  std::vector<std::shared_ptr<Store>> stores;
  const auto connect = [&]() -> std::shared_ptr<Store> {
    if (kind == "redis") return std::make_shared<RedisStore>(address, layout, job);
    if (kind == "bare") return std::make_shared<BareStore>(PortOf(address), layout);
    if (kind == "shared" && !stores.empty()) return stores.front();
    return std::make_shared<TensoryardStore>(address, layout);
  };
  while (std::cin >> job.op >> job.threads >> job.calls >> job.batch >> job.keys_a_command) {
    std::vector<int64_t> ids(job.threads * job.calls * job.batch);
    std::cin.ignore().read(reinterpret_cast<char*>(ids.data()), std::ssize(ids) * sizeof(int64_t));
    while (std::ssize(stores) < job.threads) stores.push_back(connect());
    std::vector<double> times(job.threads * job.calls + 1);
    std::latch start(1);
    const auto run = [&](int64_t i) {
      start.wait();
      Run(job, layout, *stores[i], &ids[i * job.calls * job.batch], &times[i * job.calls]);
    };
    std::vector<std::jthread> others;
    for (int64_t i = 1; i < job.threads; ++i) others.emplace_back(run, i);
    times.back() = Microseconds([&] {
      start.count_down();
      run(0);
      others.clear();
    });
    std::cout.write(reinterpret_cast<char*>(times.data()), std::ssize(times) * sizeof(double));
    std::cout.flush();
  }
}

}  // namespace
}  // namespace tensoryard

int main(int argc, char** argv) {
  tensoryard::Require(argc == 5, "usage: cpp_driver STORE ADDRESS WIDTH HAS_STRINGS");
  // As tensoryard's client does for itself, so that no contestant pays for page faults.
  void* volatile block = std::malloc(16 << 20);
  std::free(block);
  tensoryard::Serve(argv[1], argv[2], {std::stoi(argv[3]), std::stoi(argv[4]) != 0});
}
