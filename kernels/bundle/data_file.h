// The elements of one entry in a bundle's data file. Numbers are their own bytes. Strings are all
// their lengths as varints, a checksum of the lengths, and then all their bytes.
#pragma once

#include "kernels/bundle/slices.h"

namespace tensoryard::bundle {

// Appends the elements of `tensor`, and sets the entry's size and checksum.
absl::Status WriteElements(const Tensor& tensor, FileRoot::NewFile& file, Entry& entry);

// Reads an entry that holds the part `stored` of a tensor, and copies the elements that are also in
// `wanted` to `result`, which has the shape of `wanted`. Strings point into the returned tensor.
absl::StatusOr<Tensor> ReadElements(InputFile& file, const Entry& entry, const Box& stored,
                                    const Box& wanted, Tensor& result, const Allocator& allocator);

}  // namespace tensoryard::bundle
