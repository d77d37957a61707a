// The digest command: a hash of tables and variables that does not depend on the order of rows.
#include <string>
#include <utility>
#include <vector>

#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "tensor/status.h"
#include "xxhash.h"

namespace tensoryard::cli {
namespace {

// Users compare digests across daemons and versions, so the way they are computed must never
// change.
using Digest = absl::uint128;

Digest Extend(Digest digest, absl::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(
      bytes.data(), bytes.size(), absl::Uint128Low64(digest) ^ absl::Uint128High64(digest));
  return absl::MakeUint128(hash.high64, hash.low64);
}

// Extends `digest` with part number `i` of a tensor that is split into `count` equal parts.
Digest Extend(Digest digest, const Tensor& tensor, int64_t i, int64_t count) {
  if (tensor.dtype() != DType::kString) {
    const size_t bytes = tensor.data_bytes() / count;
    return Extend(digest, {reinterpret_cast<const char*>(tensor.data()) + i * bytes, bytes});
  }
  const int64_t width = tensor.size() / count;
  for (const absl::string_view text :
       tensor.values<absl::string_view>().subspan(i * width, width)) {
    digest = Extend(digest, text);
  }
  return digest;
}

std::string Hex(Digest digest) {
  return absl::StrFormat("%016x%016x", absl::Uint128High64(digest), absl::Uint128Low64(digest));
}

// Also sets `info.size` to the number of rows or elements that were read.
absl::StatusOr<Digest> DigestOf(const client::Container& container, ResourceInfo& info) {
  if (info.handle.kind == "variable") {
    TY_ASSIGN_OR_RETURN(const client::Variable variable, container.OpenVariable(info.handle.name));
    TY_ASSIGN_OR_RETURN(const Tensor value, variable.Read());
    info.size = value.size();
    return Extend(Extend(0, value.spec()), value, 0, 1);
  }
  TY_ASSIGN_OR_RETURN(const client::Table table, container.OpenTable(info.handle.name));
  const TableLayout& layout = table.layout();
  Digest sum = Extend(0, SpecString(layout.key_dtype, layout.key_shape) +
                             SpecString(layout.value_dtype, layout.value_shape));
  // A static table cannot be read before it is filled.
  if (std::exchange(info.size, 0) == 0) return sum;
  TY_RETURN_IF_ERROR(table.ExportPages([&](const client::Rows& page) {
    const int64_t count = page.keys.shape()[0];
    for (int64_t i = 0; i < count; ++i)
      sum += Extend(Extend(0, page.keys, i, count), page.values, i, count);
    info.size += count;
    return absl::OkStatus();
  }));
  return sum;
}

}  // namespace

absl::Status PrintDigest(const Context& context, const std::string& name) {
  const bool is_one =
      context.container.empty() ? name.find('/') != std::string::npos : !name.empty();
  const std::string& whole = name.empty() ? context.container : name;
  const client::Container container =
      context.client.container(is_one ? context.Resolve(name).container : whole);
  std::vector<ResourceInfo> infos;
  if (is_one) {
    TY_ASSIGN_OR_RETURN(infos.emplace_back(), context.client.Describe(context.Resolve(name)));
    if (!IsMirrored(infos[0].handle)) {
      return Invalid("only tables and variables have a digest, got %s", infos[0].handle.ToString());
    }
  } else {
    TY_ASSIGN_OR_RETURN(infos, container.ListResources());
    std::erase_if(infos, [&](const ResourceInfo& info) {
      return !IsMirrored(info.handle) || !context.WantsKindOf(info.handle);
    });
    if (infos.empty())
      return Error(absl::StatusCode::kNotFound, "container %s has no tables or variables%s",
                   Quote(container.name()),
                   context.kind.empty() ? "" : " of the kind " + Quote(context.kind));
  }
  Digest total = 0;
  Json parts = Json::array();
  for (ResourceInfo& info : infos) {
    TY_ASSIGN_OR_RETURN(const Digest digest, DigestOf(container, info));
    const Handle& handle = info.handle;
    total = is_one ? digest
                   : Extend(total, absl::StrCat(handle.kind, " ", Hex(digest), " ", handle.name));
    parts.push_back({{"name", handle.name},
                     {"kind", handle.kind},
                     {"size", info.size},
                     {"digest", Hex(digest)}});
  }
  Print(context, {{"digest", Hex(total)}, {"resources", parts}}, {{Hex(total)}});
  return absl::OkStatus();
}

}  // namespace tensoryard::cli
