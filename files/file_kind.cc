#include "files/file_kind.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "files/number_text.h"

namespace tensoryard {

const char kTorchDescription[] =
    "a pickle from torch.save; save its tensors as safetensors, or convert it in Python with: "
    "flat = lambda k, v: [p for n in v for p in flat(f\"{k}{n}.\", v[n])] if isinstance(v, dict) "
    "else "
    "[(k[:-1] or \"values\", v if not torch.is_tensor(v) else v.detach().float() if v.dtype == "
    "torch.bfloat16 else v.detach())]; "
    "numpy.savez(\"rows.npz\", **dict(flat(\"\", torch.load(FILE, \"cpu\"))))";

namespace {

using namespace std::string_view_literals;

struct Magic {
  std::string_view bytes;
  FileKind kind;
  const char* description;
};

constexpr char kPickle[] =
    "a Python pickle; convert it in Python with: x = pandas.read_pickle(FILE); "
    "pandas.DataFrame({\"key\": list(x), \"value\": list(x.values())} if isinstance(x, dict) else "
    "x).to_parquet(\"rows.parquet\")";

constexpr Magic kMagics[] = {
    {"PAR1\x15", FileKind::kParquet, "a Parquet file"},
    {"ARROW1\0\0"sv, FileKind::kArrow, "an Arrow file"},
    {"\xff\xff\xff\xff", FileKind::kArrow, "an Arrow stream"},
    {"\x93NUMPY", FileKind::kNpy, "a NumPy file"},
    {"PK\x03\x04", FileKind::kZip, "a zip archive"},
    {"\x80\x02\x8a\x0a\x6c\xfc", FileKind::kOther, kTorchDescription},
    {"\x80\x02", FileKind::kOther, kPickle},
    {"\x80\x03", FileKind::kOther, kPickle},
    {"\x80\x04", FileKind::kOther, kPickle},
    {"\x80\x05", FileKind::kOther, kPickle},
    {"\xff\xfe", FileKind::kOther, "UTF-16; save it as UTF-8"},
    {"\xfe\xff", FileKind::kOther, "UTF-16; save it as UTF-8"},
    {"\xfd"
     "7zXZ",
     FileKind::kOther, "compressed with xz; unpack it with: xz -dk FILE"},
    {"\x89HDF", FileKind::kOther,
     "an HDF5 file; convert it in Python with: numpy.save(\"rows.npy\", h5py.File(FILE)[NAME][:])"},
    {"\xd0\xcf\x11\xe0", FileKind::kOther, "an Excel workbook; save it as CSV"},
    {"\xba\x16\x4f\x2f", FileKind::kOther,
     "a fastText model; use its .vec file, or convert it in Python with: "
     "gensim.models.fasttext.load_facebook_vectors(FILE).save_word2vec_format(\"rows.vec\")"},
    {"FEA1\0"sv, FileKind::kOther,
     "a Feather 1 file; convert it in Python with: "
     "pandas.read_feather(FILE).to_parquet(\"rows.parquet\")"},
    {"ORC\x0a", FileKind::kOther,
     "an ORC file; convert it in Python with: pandas.read_orc(FILE).to_parquet(\"rows.parquet\")"},
    {"Obj\x01", FileKind::kOther,
     "an Avro file; convert it in Python with: "
     "polars.read_avro(FILE).write_parquet(\"rows.parquet\")"},
    {"version https://git-lfs", FileKind::kOther,
     "a Git LFS pointer; fetch the real file with: git lfs pull"},
};

// word2vec's binary format starts like its text: a line with two counts, a word and a space.
bool IsWord2VecBinary(absl::string_view start) {
  const std::pair<absl::string_view, absl::string_view> lines =
      absl::StrSplit(start, absl::MaxSplits('\n', 1));
  const std::pair<absl::string_view, absl::string_view> counts = absl::StrSplit(lines.first, ' ');
  uint64_t rows = 0;
  uint32_t width = 0;
  const size_t space = lines.second.find(' ');
  if (!absl::SimpleAtoi(counts.first, &rows) || !absl::SimpleAtoi(counts.second, &width) ||
      space == start.npos) {
    return false;
  }
  const absl::string_view line =
      absl::StripTrailingAsciiWhitespace(lines.second.substr(0, lines.second.find('\n')));
  const auto is_text = [](char c) { return absl::ascii_isprint(c) || absl::ascii_isspace(c); };
  return !LooksLikeNumber(line.substr(line.find_last_of(" \t") + 1)) &&
         !std::ranges::all_of(lines.second.substr(space, size_t{4} * width + 1), is_text);
}

// Whether `text` starts with an object that has a quoted key, and not with a word such as "{".
bool StartsWithObject(absl::string_view text) {
  if (!absl::ConsumePrefix(&text, "{")) return false;
  text = absl::StripLeadingAsciiWhitespace(text);
  const size_t end = text.find('"', 1);
  return absl::StartsWith(text, "\"") && end != text.npos &&
         absl::StartsWith(absl::StripLeadingAsciiWhitespace(text.substr(end + 1)), ":");
}

}  // namespace

Compression CompressionOf(absl::string_view start) {
  if (absl::StartsWith(start, "\x1f\x8b\x08")) return Compression::kGzip;
  if (absl::StartsWith(start, "\x78\x9c") || absl::StartsWith(start, "\x78\x01"))
    return Compression::kZlib;
  if (absl::StartsWith(start, "\x28\xb5\x2f\xfd")) return Compression::kZstd;
  if (absl::StartsWith(start, "\x04\x22\x4d\x18")) return Compression::kLz4;
  const bool is_bzip2 = absl::StartsWith(start, "BZh") && start.find("1AY&SY") == 4;
  return is_bzip2 ? Compression::kBzip2 : Compression::kNone;
}

absl::string_view CompressionName(Compression compression) {
  return std::array{"", "GZIP", "ZLIB", "ZSTD", "BZIP2", "LZ4"}.at(static_cast<int>(compression));
}

FileIdentity Identify(absl::string_view start) {
  if (start.size() > 8 && start.substr(4, 5) == absl::string_view("\0\0\0\0{", 5))
    return {FileKind::kSafetensors, "a safetensors file"};
  for (const Magic& magic : kMagics) {
    if (std::string_view(start.data(), start.size()).starts_with(magic.bytes))
      return {magic.kind, magic.description};
  }
  if (start.size() > 262 && start.substr(257, 5) == "ustar" && start[99] == '\0')
    return {FileKind::kOther, "a tar archive; unpack it with: tar -xf FILE"};
  if (IsWord2VecBinary(start)) return {FileKind::kWord2VecBinary, "a binary word2vec file"};
  // A key or a line may hold a stray NUL, but a binary file has many control characters.
  const auto is_control = [](char c) {
    return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c) && c != '\x1b';
  };
  const int64_t controls = std::ranges::count_if(start, is_control);
  if (controls > 4 && controls > std::ssize(start) / 32 &&
      std::ranges::count(start, '\0') > std::ssize(start) / 1024) {
    return {FileKind::kOther, "a binary file of unknown format"};
  }
  absl::ConsumePrefix(&start, "\xef\xbb\xbf");
  start = absl::StripLeadingAsciiWhitespace(start);
  if (StartsWithObject(start)) return {FileKind::kJsonLines, "a JSON Lines file"};
  return {FileKind::kText, "text"};
}

}  // namespace tensoryard
