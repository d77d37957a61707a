// Finds the arrays in NumPy's .npy and .npz files.
#include <unistd.h>
#include <zip.h>

#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "client/cli/formats/stored_arrays.h"
#include "files/file_reader.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

constexpr int64_t kMaxNpyHeaderBytes = 16 << 10;  // NumPy itself reads at most 10,000.

// The text after `'name':` in the header, which is a Python dict.
absl::string_view HeaderEntry(absl::string_view header, absl::string_view name) {
  const size_t at = header.find(absl::StrCat("'", name, "':"));
  return at == header.npos ? ""
                           : absl::StripLeadingAsciiWhitespace(header.substr(at + name.size() + 3));
}

// `descr` starts with a type such as '<f4'.
absl::StatusOr<DType> ParseDescr(absl::string_view descr, bool is_in_archive, StoredArray& array) {
  if (!absl::ConsumePrefix(&descr, "'")) {
    return Invalid(
        "it is a structured array; convert it in Python with: "
        "pandas.DataFrame(numpy.load(FILE)).to_parquet(\"rows.parquet\")");
  }
  descr = descr.substr(0, descr.find('\''));
  if (descr == "|O") {
    return Invalid(
        "it holds pickled objects; convert it in Python with: x = numpy.load(FILE, "
        "allow_pickle=True); %s",
        is_in_archive
            ? "numpy.savez(\"rows.npz\", **{k: x[k].tolist() if x[k].dtype == object else x[k] for "
              "k in x})"
            : "x = x.tolist(); numpy.savez(\"rows.npz\", **({\"keys\": list(x), \"values\": "
              "list(x.values())} if isinstance(x, dict) else {\"values\": x}))");
  }
  uint32_t size = 0;
  if (descr.size() > 2 && absl::SimpleAtoi(descr.substr(2), &size)) {
    array.is_big_endian = descr[0] == '>';
    array.is_utf32 = descr[1] == 'U';
    if ((array.is_utf32 || descr[1] == 'S') && size > 0) {
      array.text_bytes = int64_t{size} * (array.is_utf32 ? 4 : 1);
      return DType::kString;
    }
    if (descr.substr(1) == "b1") return DType::kBool;
    for (const absl::string_view kind : {"int", "uint", "float", "complex"}) {
      const absl::StatusOr<DType> dtype = DTypeFromName(absl::StrCat(kind, int64_t{8} * size));
      if (kind[0] == descr[1] && dtype.ok()) return dtype;
    }
  }
  return Invalid("its dtype %s is not supported", Quote(descr));
}

// `start` is the start of an .npy file of `size` bytes.
absl::StatusOr<StoredArray> ParseNpy(absl::string_view start, int64_t size, bool is_in_archive) {
  const absl::Status malformed = Invalid("its NumPy header is malformed or cut short");
  if (start.size() < 12 || !absl::StartsWith(start, "\x93NUMPY")) return malformed;
  const size_t length_bytes = start[6] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &start[8], length_bytes);
  const absl::string_view header = start.substr(8 + length_bytes, length);
  StoredArray array;
  array.offset = static_cast<int64_t>(8 + length_bytes + length);
  array.dtype = ParseDescr(HeaderEntry(header, "descr"), is_in_archive, array);
  array.is_column_major = absl::StartsWith(HeaderEntry(header, "fortran_order"), "True");
  absl::string_view sizes = HeaderEntry(header, "shape");
  if (header.size() != length || !absl::ConsumePrefix(&sizes, "(")) return malformed;
  for (const absl::string_view axis : absl::StrSplit(sizes.substr(0, sizes.find(')')),
                                                     absl::ByAnyChar(", L"), absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(axis, &array.shape.emplace_back())) return malformed;
  }
  TY_RETURN_IF_ERROR(CheckShape(array.shape));
  if (!array.dtype.ok()) return array;
  const int64_t bytes =
      SaturatingProduct(NumElements(array.shape),
                        array.text_bytes > 0 ? array.text_bytes : ElementSize(*array.dtype));
  if (bytes == size - array.offset) return array;
  return Error(
      absl::StatusCode::kDataLoss, "%s takes %d bytes, but it has %d: %s",
      SpecString(*array.dtype, array.shape), bytes, size - array.offset,
      bytes > size - array.offset ? "it is cut short" : "more than one array was saved to it");
}

using Zip = std::shared_ptr<zip_t>;

// Reads one member of a zip archive, and checks its checksum at the end.
class ZipMember {
 public:
  ZipMember(const Zip& zip, int64_t index)
      : zip_(zip), member_(zip_fopen_index(zip.get(), index, 0), zip_fclose) {}

  // Returns the next bytes, at most `count`.
  absl::StatusOr<absl::string_view> Read(size_t count) {
    if (member_ == nullptr) return absl::DataLossError(zip_strerror(zip_.get()));
    buffer_.resize(count);
    const int64_t done = zip_fread(member_.get(), buffer_.data(), count);
    if (done < 0) return absl::DataLossError(zip_file_strerror(member_.get()));
    return absl::string_view(buffer_.data(), done);
  }

 private:
  const Zip zip_;
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> member_;
  std::string buffer_;
};

}  // namespace

absl::StatusOr<StoredArrays> ReadNpyHeader(const std::shared_ptr<InputFile>& file) {
  std::string start(std::min(kMaxNpyHeaderBytes, file->size()), 0);
  TY_RETURN_IF_ERROR(file->ReadAllAt(0, std::ssize(start), start.data()));
  TY_ASSIGN_OR_RETURN(StoredArray array, ParseNpy(start, file->size(), false));
  array.open = [file] { return file; };
  return StoredArrays{{{"values", std::move(array)}}};
}

absl::StatusOr<StoredArrays> ReadNpzHeaders(const std::shared_ptr<InputFile>& file) {
  const int descriptor = dup(file->descriptor());
  const Zip zip(zip_fdopen(descriptor, 0, nullptr), zip_discard);
  if (zip == nullptr) {
    close(descriptor);
    return absl::DataLossError("it starts like a zip archive, but is damaged or cut short");
  }
  StoredArrays stored;
  for (int64_t i = 0; i < zip_get_num_entries(zip.get(), 0); ++i) {
    zip_stat_t facts;
    if (zip_stat_index(zip.get(), i, 0, &facts) != 0)
      return absl::DataLossError(zip_strerror(zip.get()));
    absl::string_view name = facts.name;
    if (absl::EndsWith(name, "/data.pkl")) return Invalid("it is %s", kTorchDescription);
    if (name == "xl/workbook.xml") return Invalid("it is an Excel workbook; save it as CSV");
    if (!absl::ConsumeSuffix(&name, ".npy")) continue;
    ZipMember member(zip, i);
    TY_ASSIGN_OR_RETURN(const absl::string_view start,
                        Annotate(member.Read(kMaxNpyHeaderBytes), Quote(name)));
    StoredArray& array = stored.arrays[std::string(name)];
    TY_ASSIGN_OR_RETURN(
        array,
        Annotate(ParseNpy(start, static_cast<int64_t>(facts.size & INT64_MAX), true), Quote(name)));
    array.open = [zip, i, file] {
      ZipMember whole(zip, i);
      return CopyToTemporaryFile(file->path(), [&] { return whole.Read(1 << 20); });
    };
  }
  if (stored.arrays.contains("format") && stored.arrays.contains("data") &&
      stored.arrays.contains("shape")) {
    return Invalid(
        "it is a SciPy sparse matrix; convert it in Python with: "
        "numpy.save(\"rows.npy\", scipy.sparse.load_npz(FILE).toarray())");
  }
  if (stored.arrays.empty())
    return Invalid("it is a zip archive without NumPy arrays; unpack it with: unzip FILE");
  return stored;
}

}  // namespace tensoryard::cli
