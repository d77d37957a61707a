// The index of a *bundle*, which is the format of TensorFlow's checkpoints. A bundle with the
// prefix P is the file P.index, a LevelDB table that says where each tensor is, and data files such
// as P.data-00000-of-00002.
#pragma once

#include <map>
#include <string>

#include "kernels/file_root.h"
#include "tensor/tensor.h"
#include "tensorflow/bundle.pb.h"

namespace tensoryard::bundle {

using tensorflow::bundle::Entry;
using tensorflow::bundle::Slice;

std::string IndexPath(const std::string& prefix);
std::string DataPath(const std::string& prefix, int file, int file_count);

struct Index {
  static absl::StatusOr<Index> Read(const FileRoot& root, const std::string& prefix,
                                    const Allocator& allocator);
  absl::Status Write(const FileRoot& root, const std::string& prefix) const;

  // Adds a tensor's entry, or further slices of a tensor.
  absl::Status Add(const std::string& key, Entry entry);

  int file_count = 0;
  std::map<std::string, Entry> entries;
  std::vector<Reservation> memory;
};

}  // namespace tensoryard::bundle
