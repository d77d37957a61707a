// The client of a table: lookups, updates, optimizer steps, export and import.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "client/cpp/resource.h"

namespace tensoryard::client {

class Scope;

struct TableLayout {
  DType key_dtype = DType::kInt64;  // Or kInt32 or kString.
  DType value_dtype = DType::kFloat32;
  Shape value_shape = {};
  Shape key_shape = {};  // Empty unless keys are vectors.
  // The initializer, optimizer and bounds, as in docs/training.md: {{"optimizer", "adagrad"}}.
  // With {"sharded", true}, a cluster spreads the rows over its shards.
  Attrs settings = {};

  bool operator==(const TableLayout&) const = default;
};

// Keys and their values, with one entry of the first axis for each row.
struct Rows {
  Tensor keys;
  Tensor values;
};

// How the rows of a group of keys, called a bag, are combined into one row.
struct Pooling {
  enum class Combiner { kSum, kMean };

  Combiner combiner = Combiner::kSum;
  // Where each bag starts in a vector of keys. Without it, a bag is the keys' last axis.
  std::optional<Tensor> offsets = {};
  std::optional<Tensor> weights = {};  // float32, one for each key. A mean divides by their sum.
};

// Each query's best rows, from the best on.
struct TopRows {
  Tensor keys;    // Shaped Q + [k] + key_shape, for queries of shape Q + value_shape.
  Tensor scores;  // Shaped Q + [k].
};

struct StepOptions {
  std::optional<double> learning_rate = {};  // Overrides the table's learning rate.
  std::optional<Pooling> pooling = {};       // The pooling of the lookup behind the gradients.
  double rate_factor = 1;                    // Multiplies the learning rate, as a schedule does.
};

// A hash table from keys to rows. Container::OpenTable gives one.
//
// Keys come in a tensor of any shape K, and their rows have shape K + value_shape. Except for
// exports and Replace, which work in pages, each call is atomic and must fit the daemon's message
// limit. On a sharded table, a call is atomic only within each shard.
class Table : public Resource {
 public:
  // As it was when the table was opened. Describe has the present settings.
  const TableLayout& layout() const { return layout_; }

  // Changes settings, such as {{"max_rows", int64_t{1000}}}, while the table is in use.
  absl::Status Alter(const Attrs& settings, const CallOptions& options = {}) const;
  // Gives the table another name in its container, and returns it under that name.
  absl::StatusOr<Table> Rename(const std::string& name, const CallOptions& options = {}) const;

  // An absent key gets zeros or empty strings.
  absl::StatusOr<Tensor> Find(const Tensor& keys, const CallOptions& options = {}) const;
  // An absent key gets `default_value`: a scalar, one row, or a row for each key.
  absl::StatusOr<Tensor> FindOr(const Tensor& keys, const Tensor& default_value,
                                const CallOptions& options = {}) const;
  // Like Find, for evaluation and sweeps: the read does not delay a row's eviction or expiry.
  absl::StatusOr<Tensor> FindWithoutUse(const Tensor& keys, const CallOptions& options = {}) const;
  // One bool for each key.
  absl::StatusOr<Tensor> Contains(const Tensor& keys, const CallOptions& options = {}) const;
  // The last of equal keys wins.
  absl::Status Insert(const Tensor& keys, const Tensor& values,
                      const CallOptions& options = {}) const;
  // An absent key is no error.
  absl::Status Remove(const Tensor& keys, const CallOptions& options = {}) const;
  absl::StatusOr<int64_t> Size(const CallOptions& options = {}) const;

  // Has a table with `memory_bytes` start to bring these rows into memory, and does not wait.
  absl::Status Prefetch(const Tensor& keys, const CallOptions& options = {}) const;
  // The exact `k` best rows for each query, or all if there are fewer. `metric` is "dot", "cosine"
  // or "l2". Of equal scores, the lower key comes first.
  absl::StatusOr<TopRows> TopK(const Tensor& queries, int64_t k, const std::string& metric = "dot",
                               const CallOptions& options = {}) const;

  // Like Find, but an absent key gets a new row from the table's initializer.
  absl::StatusOr<Tensor> Lookup(const Tensor& keys, const CallOptions& options = {}) const;
  // Like Lookup and Find, but these return one pooled row for each bag.
  absl::StatusOr<Tensor> LookupPooled(const Tensor& keys, const Pooling& pooling,
                                      const CallOptions& options = {}) const;
  absl::StatusOr<Tensor> FindPooled(const Tensor& keys, const Pooling& pooling,
                                    const CallOptions& options = {}) const;
  // Sums the gradients of equal keys, and has the table's optimizer take one step on each row.
  absl::Status ApplyGradients(const Tensor& keys, const Tensor& gradients,
                              const StepOptions& step = {}, const CallOptions& options = {}) const;

  // These return the calls above as ops, to send several in one round trip with Client::Execute.
  Op FindOp(const Tensor& keys) const;
  Op InsertOp(const Tensor& keys, const Tensor& values) const;
  Op RemoveOp(const Tensor& keys) const;
  Op LookupOp(const Tensor& keys, const std::optional<Pooling>& pooling = {}) const;
  Op FindPooledOp(const Tensor& keys, const Pooling& pooling) const;
  Op ApplyGradientsOp(const Tensor& keys, const Tensor& gradients,
                      const StepOptions& step = {}) const;

  // Passes all the rows to `consume`, half a megabyte at a time, and stops if `consume` fails. A
  // row that exists throughout the export is passed exactly once, and never half updated. ABORTED
  // if an import replaces the rows meanwhile.
  absl::Status ExportPages(const std::function<absl::Status(const Rows&)>& consume,
                           const CallOptions& options = {}) const;
  // Like ExportPages, and also passes the rows' optimizer slots as a float32 matrix.
  absl::Status ExportPagesWithSlots(
      const std::function<absl::Status(const Rows&, const Tensor& slots)>& consume,
      const CallOptions& options = {}) const;
  absl::StatusOr<Rows> Export(const CallOptions& options = {}) const;

  // Replaces all the rows in one step, however many. See TableImport.
  absl::Status Replace(const Rows& rows, const CallOptions& options = {}) const;

 private:
  friend class Container;
  friend class TableImport;

  Table(std::shared_ptr<Connection> connection, Handle handle, TableLayout layout)
      : Resource(std::move(connection), std::move(handle)), layout_(std::move(layout)) {}

  // Opens the table, and fetches its layout from the daemon.
  static absl::StatusOr<Table> Open(std::shared_ptr<Connection> connection, const Handle& handle,
                                    const CallOptions& options);
  absl::Status Scan(const std::string& op,
                    const std::function<absl::Status(const Outputs&)>& consume,
                    const CallOptions& options) const;

  TableLayout layout_;
};

// Replaces a table's rows, or creates the table, from any number of pages. The rows go into a
// hidden draft, which Commit swaps in atomically. Destroying the import before Commit changes
// nothing. Use it from one thread at a time. Container::ImportTable gives one.
class TableImport {
 public:
  // Appends any number of rows. The last of equal keys wins. `slots` holds their optimizer slots,
  // as ExportPagesWithSlots gives them. Without it, the optimizer starts afresh on these rows.
  absl::Status Append(const Rows& rows, const std::optional<Tensor>& slots = {});
  // Takes back rows that have been appended. The keys must fit one message.
  absl::Status Remove(const Tensor& keys);
  // The number of rows in the draft so far.
  absl::StatusOr<int64_t> Size() const;
  absl::StatusOr<Table> Commit();
  // The draft, for the op ReplaceResources, which commits several together.
  const Handle& draft() const { return draft_; }

 private:
  friend class Container;
  friend class Table;

  static absl::StatusOr<TableImport> Start(std::shared_ptr<Connection> connection,
                                           const Handle& table, const TableLayout& layout,
                                           const CallOptions& options);
  TableImport() = default;

  std::shared_ptr<Connection> connection_;
  std::shared_ptr<Scope> scope_;
  Handle draft_;
  TableLayout layout_;
  CallOptions options_;
};

}  // namespace tensoryard::client
