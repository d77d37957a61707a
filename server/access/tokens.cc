#include "server/access/tokens.h"

#include <gnutls/crypto.h>
#include <gnutls/gnutls.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/log.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard {
namespace {

constexpr size_t kMaxNameBytes = 64;
constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 1024;

bool IsMadeOf(absl::string_view text, absl::string_view punctuation) {
  return std::ranges::all_of(
      text, [&](char c) { return absl::ascii_isalnum(c) || absl::StrContains(punctuation, c); });
}

bool LooksRandom(absl::string_view text) {
  return text.size() >= kMinTokenBytes && std::ranges::count_if(text, absl::ascii_isdigit) > 0 &&
         (IsMadeOf(text, "") || std::ranges::count_if(text, absl::ascii_isupper) > 2);
}

}  // namespace

absl::StatusOr<Tokens> Tokens::Parse(const std::vector<std::string>& contents) {
  const absl::string_view text = absl::StripPrefix(contents.front(), "\xEF\xBB\xBF");
  if (absl::StrContains(text, '\0'))
    return Invalid("expected UTF-8 text, got UTF-16 or binary data");
  const absl::string_view line_end = absl::StrContains(text, '\n') ? "\n" : "\r";
  Tokens tokens;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, line_end)) {
    TY_RETURN_IF_ERROR(Annotate(tokens.Add(line), absl::StrCat("line ", ++number)));
  }
  if (tokens.entries_.empty()) LogWarning("the token file has no token, so nobody is let in");
  return tokens;
}

absl::Status Tokens::Add(absl::string_view line) {
  const std::vector<absl::string_view> fields = absl::StrSplit(
      line.substr(0, line.find('#')), absl::ByAnyChar(" \t\r,;|\"'"), absl::SkipEmpty());
  if (fields.empty()) return absl::OkStatus();
  // Treating the # of "files:c#" as the start of a comment would grant the wrong folder, "c".
  if (absl::StartsWithIgnoreCase(fields.back(), "files:") &&
      absl::StartsWith(line.substr(fields.back().end() - line.begin()), "#")) {
    return Invalid("put a space before a comment, or write \\043 for a # in a folder's name");
  }
  if (fields.size() < 3) {
    return Invalid(
        "expected a name, a token and its rights, got %d field%s; a comment starts with #",
        fields.size(), fields.size() == 1 ? "" : "s");
  }
  const absl::string_view name = fields[0];
  const absl::string_view token = fields[1];
  if (name.size() > kMaxNameBytes || !IsMadeOf(name, "._-@")) {
    return Invalid("a name must be at most %d letters, digits and \"._-@\"", kMaxNameBytes);
  }
  if (token.size() < kMinTokenBytes || token.size() > kMaxTokenBytes ||
      !IsMadeOf(token, "._-~+/=")) {
    return Invalid(
        "the token, which comes second, must be %d to %d letters, digits and \"._-~+/=\"; a "
        "comment starts with #",
        kMinTokenBytes, kMaxTokenBytes);
  }
  // Catch swapped fields. The secret would appear in error messages as the name, and the guessable
  // name would serve as the token.
  if (LooksRandom(name) && !LooksRandom(token))
    return Invalid("the first field looks like the token; the name comes first");
  Rights rights;
  for (size_t i = 2; i < fields.size(); ++i)
    TY_RETURN_IF_ERROR(Annotate(rights.Add(fields[i]), absl::StrCat("field ", i + 1)));
  const Digest digest = DigestOf(token);
  auto access = std::make_shared<const Access>(std::string(name), "the token of " + Quote(name),
                                               std::move(rights));
  if (entries_.try_emplace(digest[0], Entry{digest, std::move(access)}).second) {
    return absl::OkStatus();
  }
  return Invalid("an earlier line has the same token; put all its rights on one");
}

Tokens::Digest Tokens::DigestOf(absl::string_view token) {
  Digest digest;
  // Hashing fails only if GnuTLS is unusable. All tokens would then look alike, so abort.
  if (gnutls_hash_fast(GNUTLS_DIG_SHA256, token.data(), token.size(), digest.data()) != 0)
    std::abort();
  return digest;
}

AccessPtr Tokens::Find(absl::string_view token) const {
  const Digest digest = DigestOf(token);
  const auto found = entries_.find(digest[0]);
  const bool is_known =
      found != entries_.end() && gnutls_memcmp(&found->second.digest, &digest, sizeof(digest)) == 0;
  return is_known ? found->second.access : nullptr;
}

}  // namespace tensoryard
