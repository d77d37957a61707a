// How a dataset is stored.
#include <bit>

#include "resources/dataset/dataset.h"
#include "wire/message_weight.h"

namespace tensoryard {
namespace {

constexpr uint32_t kSpecType = 1;
constexpr uint32_t kConstantsType = 1;
constexpr uint32_t kDefinitionType = 2;
constexpr uint32_t kJobType = 3;
constexpr uint32_t kConfinedDefinitionType = 4;
constexpr uint32_t kJobWithAttemptsType = 5;
constexpr uint32_t kDispatchType = 6;

[[maybe_unused]] const bool kRegistered = Resource::RegisterKind(Dataset::kKind, Dataset::Decode);

void Append(const IndexSet& indices, std::vector<int64_t>& numbers) {
  numbers.push_back(std::ssize(indices.runs()));
  for (const auto& [first, end] : indices.runs()) numbers.insert(numbers.end(), {first, end});
}

IndexSet ReadIndices(NumberReader& reader) {
  IndexSet indices;
  for (int64_t left = reader.Next(0, INT64_MAX); left > 0 && reader.status().ok(); --left) {
    const int64_t first = reader.Next(0, IndexSet::kEnd);
    indices.Add(first, reader.Next(first, IndexSet::kEnd));
  }
  return indices;
}

Encoded Encode(const TensorList& constants) { return {kConstantsType, constants}; }

Encoded Encode(const Dataset::Definition& definition) {
  Encoded encoded = {kDefinitionType,
                     {Tensor::Vector<int64_t>({definition.expires ? 1 : 0, definition.cardinality,
                                               static_cast<int64_t>(definition.runner)}),
                      EncodeTexts({definition.element}), definition.graph, definition.metadata}};
  if (definition.folders.is_all()) return encoded;
  encoded.type = kConfinedDefinitionType;
  encoded.tensors.push_back(EncodeTexts(definition.folders.paths()));
  return encoded;
}

Encoded Encode(const dispatch::Change& change) {
  return {kDispatchType, {Tensor::Scalar<absl::string_view>(change.SerializeAsString())}};
}

absl::StatusOr<dispatch::Change> DecodeDispatch(const Encoded& encoded,
                                                const Allocator& allocator) {
  TY_RETURN_IF_ERROR(encoded.CheckCount(1));
  if (encoded.tensors[0].spec() != "string[]")
    return Invalid("a record of TensorFlow's is no text");
  dispatch::Change change;
  TY_RETURN_IF_ERROR(ParseWeighed("a record of TensorFlow's",
                                  encoded.tensors[0].values<absl::string_view>()[0], allocator,
                                  change)
                         .status());
  return change;
}

bool IsDefinition(const Encoded& encoded) {
  return encoded.type == kDefinitionType || encoded.type == kConfinedDefinitionType;
}

Encoded Encode(const JobChange& change) {
  std::vector<int64_t> numbers = {change.deletes ? 1 : 0, change.starts ? change.starts->epoch : -1,
                                  change.starts ? std::bit_cast<int64_t>(change.starts->seed) : 0,
                                  change.length.value_or(-1)};
  std::vector<std::string> texts = {change.job};
  for (const auto& [path, fingerprint] : change.files) {
    texts.push_back(path);
    numbers.push_back(std::bit_cast<int64_t>(fingerprint));
  }
  Append(change.acknowledged, numbers);
  if (change.reader_leases) {
    numbers.insert(numbers.end(), {change.reader, change.reader_leases->lease_duration.count()});
    for (const auto& [ticket, indices] : change.reader_leases->leases) {
      numbers.push_back(ticket);
      Append(indices, numbers);
    }
  }
  std::vector<int64_t> attempts = {change.reader_leases ? change.reader_leases->max_attempts : 0,
                                   change.requeues ? 1 : 0};
  Append(change.failed, attempts);
  for (const auto& [count, indices] : change.attempts) {
    attempts.push_back(count);
    Append(indices, attempts);
  }
  return {
      kJobWithAttemptsType,
      {Tensor::Vector<int64_t>(numbers), EncodeTexts(texts), Tensor::Vector<int64_t>(attempts)}};
}

absl::StatusOr<Dataset::Definition> DecodeDefinition(const Encoded& encoded) {
  const bool is_confined = encoded.type == kConfinedDefinitionType;
  TY_RETURN_IF_ERROR(encoded.CheckCount(is_confined ? 5 : 4));
  TY_ASSIGN_OR_RETURN(const Dims numbers, encoded.Numbers(0));
  TY_ASSIGN_OR_RETURN(const auto texts, encoded.Texts(1, 1));
  NumberReader reader(numbers);
  Dataset::Definition definition = {encoded.tensors[2], encoded.tensors[3], reader.Next(0, 1) == 1,
                                    reader.Next(-2, INT64_MAX)};
  if (reader.HasMore()) definition.runner = static_cast<Dataset::Runner>(reader.Next(0, 2));
  TY_RETURN_IF_ERROR(reader.status());
  if (texts.empty() || definition.graph.spec() != "string[]" ||
      definition.metadata.spec() != "string[]") {
    return Invalid("its definition is malformed");
  }
  definition.element = texts.front();
  if (is_confined) {
    TY_ASSIGN_OR_RETURN(auto paths, encoded.Texts(4, INT64_MAX));
    definition.folders = Folders(std::move(paths));
  }
  return definition;
}

absl::Status DecodeAttempts(const Encoded& encoded, JobChange& change) {
  TY_ASSIGN_OR_RETURN(const Dims numbers, encoded.Numbers(2, INT64_MAX));
  NumberReader reader(numbers);
  const int64_t max_attempts = reader.Next(0, Job::kMaxAttempts);
  if (change.reader_leases) change.reader_leases->max_attempts = max_attempts;
  change.requeues = reader.Next(0, 1) == 1;
  change.failed = ReadIndices(reader);
  while (reader.HasMore()) {
    IndexSet& indices = change.attempts[reader.Next(1, Job::kMaxAttempts)];
    indices = ReadIndices(reader);
  }
  return reader.status();
}

absl::StatusOr<JobChange> DecodeJobChange(const Encoded& encoded) {
  TY_ASSIGN_OR_RETURN(const Dims numbers, encoded.Numbers(0, INT64_MAX));
  TY_ASSIGN_OR_RETURN(const auto texts, encoded.Texts(1, INT64_MAX));
  if (texts.empty()) return Invalid("a record names no job");
  NumberReader reader(numbers);
  const auto any = [&] { return reader.Next(INT64_MIN, INT64_MAX); };
  JobChange change = {.job = texts.front(), .deletes = reader.Next(0, 1) == 1};
  const Pass pass = {reader.Next(-1, IndexSet::kEnd), std::bit_cast<uint64_t>(any())};
  if (pass.epoch >= 0) change.starts = pass;
  if (const int64_t length = reader.Next(-1, IndexSet::kEnd); length >= 0) change.length = length;
  for (size_t i = 1; i < texts.size(); ++i) change.files[texts[i]] = std::bit_cast<uint64_t>(any());
  change.acknowledged = ReadIndices(reader);
  if (reader.HasMore()) {
    change.reader = any();
    ReaderLeases& reader_leases = change.reader_leases.emplace(
        ReaderLeases{Micros(reader.Next(0, kLongestDuration.count()))});
    while (reader.HasMore()) {
      IndexSet& indices = reader_leases.leases[any()];
      indices = ReadIndices(reader);
    }
  }
  TY_RETURN_IF_ERROR(reader.status());
  if (encoded.type == kJobWithAttemptsType) TY_RETURN_IF_ERROR(DecodeAttempts(encoded, change));
  return change;
}

}  // namespace

Encoded Dataset::EncodeSpec() const { return {kSpecType}; }

absl::StatusOr<std::shared_ptr<Resource>> Dataset::Decode(const Handle& handle, const Encoded& spec,
                                                          const Allocator& allocator) {
  if (spec.type != kSpecType) return spec.UnknownType();
  return Create(handle, allocator);
}

Encoded Dataset::EncodeEffect(const Effect& effect) const {
  return std::visit([](const auto& what) { return Encode(what); },
                    static_cast<const Event&>(effect).what);
}

absl::Status Dataset::PlanEncoded(const Encoded& encoded, WritePlan& plan) {
  if (!plan.pending(*this).empty()) return plan.Postpone();
  Event::What what = encoded.tensors;
  if (IsDefinition(encoded)) {
    TY_ASSIGN_OR_RETURN(what, Named(DecodeDefinition(encoded)));
  } else if (encoded.type == kJobType || encoded.type == kJobWithAttemptsType) {
    TY_ASSIGN_OR_RETURN(what, Named(DecodeJobChange(encoded)));
  } else if (encoded.type == kDispatchType) {
    TY_ASSIGN_OR_RETURN(what, Named(DecodeDispatch(encoded, plan.allocator())));
  } else if (encoded.type != kConstantsType) {
    return Named(encoded.UnknownType());
  }
  return AddEvent(std::move(what), plan);
}

absl::Status Dataset::Confine(const Folders& folders, Encoded& effect) const {
  if (!IsDefinition(effect)) return absl::OkStatus();
  TY_ASSIGN_OR_RETURN(Definition definition, DecodeDefinition(effect));
  definition.folders = definition.folders.Within(folders);
  effect = Encode(definition);
  return absl::OkStatus();
}

Resource::PageReader Dataset::ReadPages() const {
  // A dataset's effects cannot be applied twice, so the dump must be of one instant. It shares
  // the tensors and copies the jobs as they are now.
  auto pages = std::make_shared<std::vector<Event::What>>();
  for (const Tensor& constant : constants_) pages->emplace_back(TensorList{constant});
  if (definition_) pages->emplace_back(*definition_);
  for (const auto& [name, job] : jobs_) {
    for (const int64_t epoch : job.cut_epochs)
      pages->emplace_back(JobChange{.job = name, .starts = Pass{epoch, job.pass.seed}});
    pages->emplace_back(JobChange{name, false, job.pass, job.length, job.files, job.acknowledged,
                                  false, job.failed, job.attempts});
    for (const auto& [reader, reader_leases] : job.readers) {
      pages->emplace_back(JobChange{.job = name, .reader = reader, .reader_leases = reader_leases});
    }
  }
  for (const auto& [id, record] : dispatch_records_)
    *std::get<dispatch::Change>(pages->emplace_back(dispatch::Change())).add_records() = record;
  return [pages, next = size_t{0}](
             int64_t, const Allocator&) mutable -> absl::StatusOr<std::optional<Encoded>> {
    if (next == pages->size()) return std::nullopt;
    return std::visit([](const auto& what) { return Encode(what); }, (*pages)[next++]);
  };
}

}  // namespace tensoryard
