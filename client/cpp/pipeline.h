// Builds dataset pipelines in C++.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensor/value.h"

namespace tensoryard::client {

// Describes a dataset as a source followed by stages, as in tf.data. Container::RegisterDataset
// sends it to the daemon, which checks the arguments. Immutable and cheap to copy: each stage
// method returns a new pipeline with that stage added.
//
// There are no stages that take a function, such as map. To use those, build the graph elsewhere
// and pass it to Container::RegisterGraph.
class Pipeline {
 public:
  static Pipeline Range(int64_t start, int64_t stop, int64_t step = 1);
  // The rows of equally long tensors, which must fit one message together.
  static Pipeline FromTensorSlices(const TensorList& components);
  // Paths are relative to the daemon's --dataset-root. `compression` is "GZIP", "ZLIB", "ZSTD" or
  // "".
  static Pipeline FromTfRecords(const StringList& paths, const std::string& compression = "");
  static Pipeline FromTextLines(const StringList& paths, const std::string& compression = "");
  // Every column is required.
  static Pipeline FromCsv(const StringList& paths, const DTypeList& columns, bool has_header,
                          char separator = ',', const std::string& compression = "");

  Pipeline Batch(int64_t size, bool drop_remainder = false) const;
  // With a seed, the order matches that of the Python client and of TensorFlow for the same seed.
  Pipeline Shuffle(int64_t buffer_size, std::optional<int32_t> seed = {}) const;
  // A `count` of -1 repeats forever.
  Pipeline Repeat(int64_t count = -1) const;
  Pipeline Take(int64_t count) const;
  Pipeline Skip(int64_t count) const;
  Pipeline Shard(int64_t num_shards, int64_t index) const;

  // Serialize the pipeline as a tensoryard.v1.graph.Graph, and the type of its elements as a
  // Structure, which is a single tensor, or a tuple or dict of tensors.
  std::string SerializeGraph() const;
  std::string SerializeElementSpec() const;

 private:
  friend class Container;

  struct Stage {
    std::string op;
    TensorList arguments;  // The op's inputs, other than the previous stage.
    DTypeList dtypes;
    ShapeList shapes;
  };

  explicit Pipeline(Stage source) : stages_{std::move(source)} {}
  Pipeline Then(const std::string& op, TensorList arguments) const;

  std::vector<Stage> stages_;
  StringList names_;  // Of the components, if the elements are dicts.
};

}  // namespace tensoryard::client
