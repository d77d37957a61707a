#include "client/cli/formats/column_choice.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "tensor/status.h"

namespace tensoryard::cli {
namespace {

using Places = std::vector<size_t>;

Places Where(const Places& places, const auto& holds) {
  Places found;
  std::ranges::copy_if(places, std::back_inserter(found), holds);
  return found;
}

class Chooser {
 public:
  Chooser(const std::vector<ColumnFacts>& columns, const StringList& names,
          const ReadOptions& options)
      : columns_(columns), names_(names), options_(options), all_(columns.size()) {
    std::iota(all_.begin(), all_.end(), 0);
  }

  absl::StatusOr<ColumnChoice> Choose() const {
    if (options_.first_choice) return Match(*options_.first_choice);
    ColumnChoice choice = {names_, all_.size()};
    for (const std::string& given : options_.value_columns) {
      TY_ASSIGN_OR_RETURN(const Places places, Annotate(Find(given), "--value-columns"));
      choice.values.insert(choice.values.end(), places.begin(), places.end());
    }
    if (options_.key_column) {
      TY_ASSIGN_OR_RETURN(const Places places,
                          Annotate(Find(*options_.key_column), "--key-column"));
      if (places.size() != 1)
        return Invalid("--key-column must name one column, got %d", places.size());
      choice.key = places[0];
    } else if (!options_.has_keys_elsewhere()) {
      TY_ASSIGN_OR_RETURN(choice.key, FindKey({choice.values.begin(), choice.values.end()}));
      if (choice.key > 0) options_.note("took the keys from " + Label(*choice.key));
    }
    choice.has_whole_keys = choice.key && columns_[*choice.key].is_whole();
    choice.has_float_keys = choice.key && Is(*choice.key, ColumnFacts::kWholeFloat);
    if (choice.values.empty()) {
      TY_ASSIGN_OR_RETURN(choice.values, FindValues(choice.key));
    }
    NameValues(choice);
    return choice;
  }

 private:
  // Sets `value_names`. Unless the user has given an order, the values take that of the table's.
  void NameValues(ColumnChoice& choice) const {
    if (names_.empty() || choice.values.size() < 2) return;
    std::map<std::string, size_t> places;
    for (const size_t i : choice.values) {
      if (!IsUtf8(names_[i]) || !places.emplace(names_[i], i).second) return;
    }
    const StringList stored = options_.existing ? ColumnNamesOf(*options_.existing) : StringList();
    const auto is_here = [&](const std::string& name) { return places.contains(name); };
    if (options_.value_columns.empty() &&
        std::set(stored.begin(), stored.end()).size() == places.size() &&
        stored.size() == places.size() && std::ranges::all_of(stored, is_here)) {
      for (size_t i = 0; i < stored.size(); ++i) choice.values[i] = places[stored[i]];
    }
    for (const size_t i : choice.values) choice.value_names.push_back(names_[i]);
  }

  bool Is(size_t place, ColumnFacts::Kind kind) const { return columns_[place].kind == kind; }
  bool IsNumeric(size_t place) const {
    return !Is(place, ColumnFacts::kText) && !Is(place, ColumnFacts::kUnusable);
  }
  bool IsId(size_t place) const {
    return columns_[place].is_whole() && !names_.empty() && IsKeyName(names_[place]);
  }
  // Whether it is the index that pandas or R writes without a name.
  bool IsIndex(size_t place) const {
    if (names_.empty() || !columns_[place].is_whole()) return false;
    const std::string& name = names_[place];
    return (name.empty() && place == 0) || absl::StartsWith(name, "Unnamed: ") ||
           absl::StartsWith(name, "__index_level_");
  }

  absl::StatusOr<std::optional<size_t>> FindKey(const std::set<size_t>& values) const {
    const Places free = Where(all_, [&](size_t i) { return !values.contains(i); });
    const Places texts = Where(free, [&](size_t i) { return Is(i, ColumnFacts::kText); });
    const Places integers = Where(free, [&](size_t i) {
      return columns_[i].is_whole() && (columns_[i].is_distinct || i == 0 || IsId(i));
    });
    const Places named = Where(integers, [&](size_t i) { return !IsIndex(i); });
    const Places ids = Where(named, [&](size_t i) { return IsId(i); });
    const bool is_index_dull = std::ranges::all_of(
        integers, [&](size_t i) { return !IsIndex(i) || columns_[i].counts_rows; });
    const Places others = Where(all_, [&](size_t i) { return IsNumeric(i) && !IsIndex(i); });

    if (texts.empty() && integers.empty()) return std::nullopt;
    const bool has_word = std::ranges::any_of(
        texts, [&](size_t i) { return !columns_[i].is_category || (i == 0 && integers.empty()); });
    if (texts.size() == 1 && has_word &&
        (others.size() == 1 || (ids.empty() && (named.empty() || named[0] > texts[0]))))
      return texts[0];
    if (texts.empty() && ids.size() == 1 && is_index_dull &&
        std::ranges::none_of(named,
                             [&](size_t i) { return i < ids[0] && columns_[i].is_distinct; }))
      return ids[0];
    if (texts.empty() && ids.empty() && IsPlainKey(integers, !values.empty())) return integers[0];

    Places rivals = texts;
    for (const Places& more : {ids, named, integers}) {
      for (const size_t i : more) {
        if (rivals.size() < 4 && std::ranges::count(rivals, i) == 0) rivals.push_back(i);
      }
    }
    rivals.resize(std::min<size_t>(rivals.size(), 4));
    std::string readings;
    for (const size_t key : rivals) {
      if (const Places row = LikelyValues(key); !row.empty())
        absl::StrAppend(&readings, "\n  if it is ", Label(key), ", pass --key-column ",
                        Reference({key}), ValuesFlag(row));
    }
    const Places numbers = LikelyValues(std::nullopt);
    if (numbers.empty()) return Invalid("it has no column of numbers");
    if (!has_word)
      absl::StrAppend(&readings, "\n  if it has no keys, pass --row-numbers", ValuesFlag(numbers));
    return Invalid("it is not clear which column is the key:%s", readings);
  }

  // Whether the first of the `integers`, none of which is named like a key, is surely the key.
  bool IsPlainKey(const Places& integers, bool has_values) const {
    const size_t key = integers[0];
    const bool is_alone = integers.size() == 1;
    if (is_alone && (IsIndex(key) || has_values)) return true;
    if (IsIndex(key)) return false;
    const auto is_vector = [&](size_t i) { return Is(i, ColumnFacts::kVector); };
    if (is_alone && Is(key, ColumnFacts::kInteger) && std::ranges::any_of(all_, is_vector))
      return true;
    if (key != 0 || all_.size() == 1) return false;
    const auto stem = [&](size_t i) {
      return names_[i].substr(0, names_[i].find_last_not_of("0123456789") + 1);
    };
    if (!names_.empty() && stem(0) == stem(1)) return false;  // As in e0, e1, e2.
    const auto is_real = [&](size_t i) { return Is(i, ColumnFacts::kReal); };
    if (is_alone && Is(key, ColumnFacts::kInteger) && columns_[key].is_distinct &&
        std::ranges::any_of(all_, is_real))
      return true;
    // The user has spoken of keys, or the table's rows are one column narrower than the file's.
    return (options_.key_dtype && (is_alone || !columns_[key].counts_rows)) ||
           (options_.existing &&
            NumElements(options_.existing->value_shape) + 1 == std::ssize(all_));
  }

  absl::StatusOr<Places> FindValues(std::optional<size_t> key) const {
    const Places rest = Where(all_, [&](size_t i) { return i != key && !IsIndex(i); });
    const Places numbers = Where(rest, [&](size_t i) { return IsNumeric(i); });
    const Places vectors = Where(rest, [&](size_t i) { return Is(i, ColumnFacts::kVector); });
    if (numbers.empty())
      return Invalid("it has no column of numbers%s", key ? " beside the key" : "");
    const bool has_id = std::ranges::any_of(rest, [&](size_t i) { return IsId(i); });
    if (rest.size() == 1 || (rest == numbers && vectors.empty() && !has_id)) {
      if (rest.size() + (key ? 1 : 0) < all_.size())
        options_.note("left out the index, which has no name");
      return rest;
    }
    std::vector<Places> rows = {LikelyValues(key)};
    for (size_t i = 1; i < vectors.size() && i < 3; ++i) rows.push_back({vectors[i]});
    if (rows[0] != numbers) rows.push_back(numbers);
    std::string readings;
    for (const Places& row : rows)
      absl::StrAppend(&readings, "\n  for ", Label(row[0]),
                      row.size() > 1 ? absl::StrCat(" and ", row.size() - 1, " more") : "",
                      ", pass", ValuesFlag(row));
    return Invalid("it is not clear which columns make the row:%s", readings);
  }

  // The columns that a hint offers as the row.
  Places LikelyValues(std::optional<size_t> key) const {
    const Places numbers = Where(all_, [&](size_t i) { return i != key && IsNumeric(i); });
    const Places vectors = Where(numbers, [&](size_t i) { return Is(i, ColumnFacts::kVector); });
    if (!vectors.empty()) return {vectors[0]};
    const Places likely = Where(numbers, [&](size_t i) {
      return !IsIndex(i) && !IsId(i) && !(key && i == 0 && columns_[i].counts_rows);
    });
    return likely.empty() ? numbers : likely;
  }

  std::string Label(size_t place) const {
    return absl::StrCat(
        "column ", place + 1,
        names_.empty() || names_[place].empty() ? "" : " (" + Quote(names_[place]) + ")");
  }

  std::string ValuesFlag(const Places& places) const {
    return options_.value_columns.empty() ? " --value-columns " + Reference(places) : "";
  }

  // Returns text that Find takes for the ascending `places`.
  std::string Reference(const Places& places) const {
    StringList ranges;
    for (size_t first = 0, last = 0; first < places.size(); first = ++last) {
      while (last + 1 < places.size() && places[last + 1] == places[last] + 1) ++last;
      const std::string range =
          absl::StrCat(places[first] + 1, last > first ? absl::StrCat("-", places[last] + 1) : "");
      ranges.push_back(Find(range).ok() ? range : "place:" + range);
    }
    return absl::StrJoin(ranges, ",");
  }

  // `given` is a name, the start of names and "*", a place counted from 1, or a range of places.
  absl::StatusOr<Places> Find(absl::string_view given) const {
    const bool is_name = absl::ConsumePrefix(&given, "name:");
    const bool is_place = !is_name && absl::ConsumePrefix(&given, "place:");
    const auto named = [&](absl::string_view pattern) {
      return Where(all_, [&](size_t i) {
        return !is_place && !names_.empty() && MatchesPattern(pattern, names_[i]);
      });
    };
    const Places by_name = named(given);
    const size_t dash = given.find('-');
    const absl::string_view from = given.substr(0, dash);
    const absl::string_view to = dash == given.npos ? from : given.substr(dash + 1);
    size_t first = 0;
    size_t last = all_.size();
    if (!is_name && absl::SimpleAtoi(from, &first) && (to.empty() || absl::SimpleAtoi(to, &last))) {
      const Places starts = named(from);
      if (!starts.empty() && starts != Places{first - 1}) {
        return Invalid(
            "%s is also the name of column %d; write place:%s to count from 1, or name:%s", from,
            starts[0] + 1, given, from);
      }
      if (first >= 1 && first <= last && last <= all_.size())
        return Where(all_, [&](size_t i) { return i + 1 >= first && i < last; });
    }
    if (by_name.size() == 1 || (!by_name.empty() && absl::EndsWith(given, "*"))) return by_name;
    const auto quote = [](std::string* out, const std::string& name) { *out += Quote(name); };
    return Invalid("%s is not one of its columns, which are 1 to %d%s%s%s", Quote(given),
                   all_.size(), names_.empty() ? "" : ": ",
                   absl::StrJoin(absl::MakeConstSpan(names_).subspan(0, 12), ", ", quote),
                   names_.size() > 12 ? ", ..." : "");
  }

  // Finds the first file's columns in this one: by name if both have names, and otherwise by place.
  absl::StatusOr<ColumnChoice> Match(const ColumnChoice& first) const {
    ColumnChoice choice = first;
    choice.names = names_;
    choice.width = all_.size();
    const bool is_by_name = !names_.empty() && !first.names.empty() && names_ != first.names;
    // pandas stores its index in some parts only.
    const auto is_index = [](const std::string& name) {
      return absl::StartsWith(name, "__index_level_");
    };
    const size_t more_indices =
        std::ranges::count_if(names_, is_index) - std::ranges::count_if(first.names, is_index);
    if (first.width + (is_by_name ? more_indices : 0) != choice.width &&
        (!is_by_name || options_.value_columns.empty()))
      return Invalid("it has %d columns, but the first file has %d", choice.width, first.width);
    if (!is_by_name) return choice;
    absl::flat_hash_map<std::string, Places> places;
    for (const size_t i : all_) places[names_[i]].push_back(i);
    const auto move = [&](size_t& place) {
      const Places& found = places[first.names[place]];
      if (found.size() != 1)
        return Invalid("it must have one column %s, as the first file does, but has %d",
                       Quote(first.names[place]), found.size());
      place = found[0];
      return absl::OkStatus();
    };
    if (choice.key) TY_RETURN_IF_ERROR(move(*choice.key));
    for (size_t& place : choice.values) TY_RETURN_IF_ERROR(move(place));
    return choice;
  }

  const std::vector<ColumnFacts>& columns_;
  const StringList& names_;
  const ReadOptions& options_;
  Places all_;
};

}  // namespace

void ColumnFacts::Observe(std::vector<int64_t> numbers) {
  counts_rows = !numbers.empty() && (numbers[0] == 0 || numbers[0] == 1);
  for (size_t i = 1; counts_rows && i < numbers.size(); ++i)
    counts_rows = numbers[i] == numbers[i - 1] + 1;
  std::ranges::sort(numbers);
  is_distinct = std::ranges::adjacent_find(numbers) == numbers.end();
}

void ColumnFacts::Observe(std::vector<absl::string_view> texts) {
  std::ranges::sort(texts);
  const int64_t different = std::ranges::unique(texts).begin() - texts.begin();
  is_category = texts.size() >= 8 && 2 * different <= std::ssize(texts);
}

absl::StatusOr<ColumnChoice> ChooseColumns(const std::vector<ColumnFacts>& columns,
                                           const StringList& names, const ReadOptions& options) {
  return Chooser(columns, names, options).Choose();
}

bool IsKeyName(absl::string_view name) {
  // A column "tokens" holds counts, and a tensor "ids" holds keys.
  if (absl::EndsWith(name, "ids") || absl::EndsWith(name, "keys")) name.remove_suffix(1);
  if (absl::EndsWith(name, "Id") || absl::EndsWith(name, "ID")) return true;
  // Only the last word counts, as in item_id.
  const std::string word = absl::AsciiStrToLower(name.substr(name.find_last_of("_ .-") + 1));
  const bool is_whole_name = name.size() == word.size();
  return word == "id" || word == "key" || word == "idx" ||
         (is_whole_name && (word == "index" || word == "uid" || word == "word" || word == "token" ||
                            word == "term" || word == "name" || word == "vocab"));
}

std::string ShellWord(absl::string_view text) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_.-/", c);
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  return absl::StrCat("'", absl::StrReplaceAll(Printable(text), {{"'", "'\\''"}}), "'");
}

}  // namespace tensoryard::cli
