// Tells what a file is from its first bytes.
#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace tensoryard {

enum class Compression { kNone, kGzip, kZlib, kZstd, kBzip2, kLz4 };

enum class FileKind {
  kText,
  kJsonLines,
  kParquet,
  kArrow,  // Arrow IPC, as a file (Feather 2) or a stream.
  kNpy,
  kZip,
  kSafetensors,
  kWord2VecBinary,
  kOther,  // Nothing here reads it.
};

struct FileIdentity {
  FileKind kind = FileKind::kText;
  // Completes "it is ...". For kOther it also says how to convert the file.
  std::string description;
};

// How many of a file's first bytes Identify wants.
inline constexpr int kIdentifyingBytes = 64 << 10;

Compression CompressionOf(absl::string_view start);
// For example "GZIP".
absl::string_view CompressionName(Compression compression);

// `start` is decompressed.
FileIdentity Identify(absl::string_view start);

// Describes a file of `torch.save`, which is a pickle or a zip archive with one.
extern const char kTorchDescription[];

}  // namespace tensoryard
