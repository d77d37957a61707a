// How rows enter and leave the cache of a TieredRowStore.
#include <algorithm>
#include <utility>

#include "base/await.h"
#include "resources/table/rows/tiered_row_store.h"
#include "tensor/status.h"

namespace tensoryard {

// One load. Its steps run on the tier's threads:
//
// 1. Begin pins the keys that are cached. If the cache is full of dirty rows, it waits for a spill.
// 2. AdmitMissing gives the other keys pinned entries, marked kLoading. Any write of such a key has
//    to fill its entry first, so what the disk says holds as long as the mark is there.
// 3. ReadSome reads those keys, in runs that several threads take, and fills the entries that are
//    still marked. At first it passes over the keys that another load has taken, such as a
//    prefetch. It reads any of those that are left in a second round, so no load waits for another.
class TieredRowStore::Loading : public std::enable_shared_from_this<Loading> {
 public:
  using Done = Callback<absl::StatusOr<std::shared_ptr<Pinned>>>;

  static void Start(std::shared_ptr<TieredRowStore> store, Tensor keys, LoadOptions options,
                    Done done) {
    const auto loading = std::make_shared<Loading>(std::move(store), std::move(keys),
                                                   std::move(options), std::move(done));
    loading->store_.tier_.Schedule([loading] { loading->Begin(); });
  }

  Loading(std::shared_ptr<TieredRowStore> store, Tensor keys, LoadOptions options, Done done)
      : pinned_(std::make_shared<Pinned>(std::move(store))),
        store_(*pinned_->store),
        cache_(*store_.cache_),
        keys_(std::move(keys)),
        options_(std::move(options)),
        done_(std::move(done)) {}

 private:
  // A key that the disk is asked for.
  struct Miss {
    int64_t position;
    RowNumber row;

    bool operator==(const Miss& other) const { return row == other.row; }
  };

  // MultiGet's own batches have this many keys.
  static constexpr int64_t kKeysPerRun = 32;
  static constexpr int64_t kMostReaders = 16;

  void End(const absl::Status& status) {
    for (const RowNumber row : pinned_->rows) {
      if (status.ok() && options_.warms) store_.marks_.Warm(row);
    }
    // The caller may go on to destroy what the keys and the reservation are charged to.
    keys_ = Tensor();
    memory_ = Reservation();
    auto outcome =
        status.ok() ? absl::StatusOr<std::shared_ptr<Pinned>>(std::move(pinned_)) : status;
    pinned_ = nullptr;
    std::exchange(done_, nullptr)(std::move(outcome));
  }

  void Begin() {
    absl::StatusOr<Reservation> memory = options_.allocator.ForTemporaries().Reserve(
        cache_.key_format_.Count(keys_) * sizeof(RowNumber));
    if (!memory.ok()) return End(memory.status());
    pinned_->memory = *std::move(memory);
    if (store_.PinCached(keys_, *pinned_)) return End(absl::OkStatus());
    AwaitRoom(/*spills_left=*/16);
  }

  // Writes to hot rows can keep the cache clogged for good, so the wait has an end.
  void AwaitRoom(int spills_left) {
    if (spills_left == 0 || !store_.IsClogged()) return Read();
    store_.StartTrimming([self = shared_from_this(), spills_left](const absl::Status& spilled) {
      absl::Status status = CheckWanted(self->options_.cancellation.get());
      if (self->options_.adds) status.Update(spilled);
      if (!status.ok()) return self->End(status);
      self->store_.tier_.Schedule(
          [self, left = spilled.ok() ? spills_left - 1 : 0] { self->AwaitRoom(left); });
    });
  }

  void Read() {
    if (const absl::Status admitted = AdmitMissing(); !admitted.ok()) return End(admitted);
    if (store_.NeedsSpill()) store_.StartTrimming();
    std::ranges::sort(misses_, {},
                      [](const Miss& miss) { return std::pair(miss.position, miss.row); });
    misses_.erase(std::unique(misses_.begin(), misses_.end()), misses_.end());
    StartRound();
  }

  void StartRound() {
    next_miss_ = 0;
    // A read of a few keys still uses many threads, since the disk can serve those at once.
    run_length_ = std::clamp<int64_t>(std::ssize(misses_) / kMostReaders, 4, kKeysPerRun);
    const int64_t count = std::min(std::ssize(misses_) / run_length_ + 1, kMostReaders);
    readers_ = count;
    for (int64_t others = count - 1; others > 0; --others) ScheduleReadSome();
    ReadSome();
  }

  absl::Status AdmitMissing() {
    std::vector<RowNumber>& rows = pinned_->rows;
    const int64_t missing = std::ranges::count(rows, kNoRow);
    const int64_t row_bytes = store_.spec().row_bytes() + store_.spec().optimizer_slot_bytes();
    TY_ASSIGN_OR_RETURN(const int64_t distinct, CountDistinct(missing, row_bytes));
    const int64_t entry_bytes = row_bytes + keys_.HeldBytes() / std::ssize(rows) + 64;
    TY_ASSIGN_OR_RETURN(memory_, options_.allocator.ForTemporaries().Reserve(
                                     distinct * entry_bytes + missing * sizeof(Miss)));
    for (int64_t begin = 0; begin < std::ssize(rows); begin += kRowsPerLock) {
      TY_RETURN_IF_ERROR(CheckWanted(options_.cancellation.get()));
      const auto run = absl::MakeSpan(rows).subspan(begin, kRowsPerLock);
      const int64_t entering = std::ranges::count(run, kNoRow);
      const WriterLock lock(store_.mu_);
      store_.Evict(entering * entry_bytes, 16 * entering);
      if (cache_.size() + entering > kMaxRows)
        return Error(absl::StatusCode::kResourceExhausted, "at most %d rows fit memory", kMaxRows);
      const uint64_t mark = store_.cold_.has_folder() ? RowMarks::kLoading : RowMarks::kAbsent;
      for (size_t i = 0; i < run.size(); ++i) {
        const std::byte* key = cache_.key_format_.At(keys_, begin + i);
        if (run[i] == kNoRow) store_.marks_[run[i] = store_.Admit(key, mark)] += RowMarks::kOnePin;
        if (store_.marks_.Has(run[i], RowMarks::kLoading))
          misses_.push_back({store_.PositionOf(key), run[i]});
      }
      store_.Measure();
    }
    return absl::OkStatus();
  }

  // An upper bound of how many different keys the `missing` ones are. A large pooled lookup repeats
  // its keys, and may have far more of them than there is memory for rows.
  absl::StatusOr<int64_t> CountDistinct(int64_t missing, int64_t row_bytes) const {
    if (missing * row_bytes <= 16 * kMaxInlineBytes) return missing;
    TY_ASSIGN_OR_RETURN(
        const DistinctKeys distinct,
        DistinctKeys::Of(cache_.key_format_, keys_, options_.allocator.ForTemporaries()));
    return std::min(missing, std::ssize(distinct.keys));
  }

  void ScheduleReadSome() {
    store_.tier_.Schedule([self = shared_from_this()] { self->ReadSome(); });
  }

  // Reads a few runs, and then goes to the back of the queue, so that other loads get their turns.
  void ReadSome() {
    constexpr int kRunsPerTurn = 4;
    for (int turn = 0; turn < kRunsPerTurn; ++turn) {
      const int64_t begin = next_miss_.fetch_add(run_length_);
      if (begin >= std::ssize(misses_)) {
        if (--readers_ == 0) EndRound();
        return;
      }
      const absl::Status status = ReadRun(absl::MakeSpan(misses_).subspan(begin, run_length_));
      if (status.ok()) continue;
      next_miss_ = std::ssize(misses_);
      const MutexLock lock(error_mu_);
      error_.Update(status);
    }
    ScheduleReadSome();
  }

  void EndRound() {
    std::erase_if(misses_, [this](const Miss& miss) {
      return !store_.marks_.Has(miss.row, RowMarks::kLoading);
    });
    if (misses_.empty() || !error_.ok()) return End(error_);
    is_second_round_ = true;
    StartRound();
  }

  absl::Status ReadRun(absl::Span<const Miss> run) {
    TY_RETURN_IF_ERROR(CheckWanted(options_.cancellation.get()));
    std::vector<std::pair<std::string, RowNumber>> wanted;
    {
      const ReaderLock lock(store_.mu_);  // Packing may move the strings of a pinned key.
      for (const auto [position, row] : run) {
        const uint64_t mark = store_.marks_[row].fetch_or(RowMarks::kTaken);
        if ((mark & RowMarks::kLoading) == 0 ||
            ((mark & RowMarks::kTaken) != 0 && !is_second_round_))
          continue;
        store_.codec_.EncodeKey(position, cache_.keys_.At(row), wanted.emplace_back("", row).first);
      }
    }
    if (wanted.empty()) return absl::OkStatus();
    std::ranges::sort(wanted);
    std::vector<absl::string_view> keys;
    keys.reserve(wanted.size());
    for (const auto& [key, row] : wanted) keys.emplace_back(key);
    std::vector<std::string> contents(keys.size());
    TY_RETURN_IF_ERROR(store_.cold_.Read(
        keys, [&](size_t i, absl::string_view found) { contents[i] = std::string(found); }));

    std::vector<absl::string_view> values(store_.spec().row_bytes() / sizeof(absl::string_view) +
                                          1);
    const WriterLock lock(store_.mu_);
    for (size_t i = 0; i < wanted.size(); ++i) {
      TY_RETURN_IF_ERROR(
          Fill(wanted[i].second, contents[i], reinterpret_cast<std::byte*>(values.data())));
    }
    store_.Measure();
    store_.disk_reads_ += std::ssize(keys);
    return absl::OkStatus();
  }

  // `contents` is empty if the disk lacks the key. `values` has room for a row.
  absl::Status Fill(RowNumber row, absl::string_view contents, std::byte* values) {
    RowMarks& marks = store_.marks_;
    if (!marks.Has(row, RowMarks::kLoading)) return absl::OkStatus();
    if (!contents.empty()) {
      StoredUsage usage;
      Column* const slots = cache_.optimizer_slots_.get();
      TY_RETURN_IF_ERROR(store_.codec_.DecodeRow(
          contents, values, slots != nullptr ? slots->MutableAt(row) : nullptr, usage));
      cache_.values_.Store(row, values);
      usage = store_.periods_.Renewed(usage);
      if (cache_.usage_) cache_.usage_->Set(row, usage.used_at, usage.rank);
      if (cache_.write_times_) cache_.SetWrittenAt(row, usage.written_at);
      marks.SetDiskTextBytes(row, store_.TextBytesOf(row));
    }
    marks[row] ^= RowMarks::kLoading | (contents.empty() ? RowMarks::kAbsent : RowMarks::kOnDisk);
    return absl::OkStatus();
  }

  std::shared_ptr<Pinned> pinned_;  // Keeps `store_` alive until End.
  TieredRowStore& store_;
  MemoryRowStore& cache_;
  Tensor keys_;
  const LoadOptions options_;
  Done done_;
  Reservation memory_;
  std::vector<Miss> misses_;
  bool is_second_round_ = false;
  int64_t run_length_ = 0;
  std::atomic<int64_t> next_miss_ = 0;
  std::atomic<int64_t> readers_ = 0;
  Mutex error_mu_;
  absl::Status error_;  // The last reader needs no lock for it.
};

TieredRowStore::Pinned::~Pinned() {
  for (const RowNumber row : rows) {
    if (row != kNoRow) store->marks_[row] -= RowMarks::kOnePin;
  }
  if (!rows.empty() && store->cached_bytes_ > store->cache_limit()) store->StartTrimming();
}

bool TieredRowStore::PinCached(const Tensor& keys, Pinned& pinned) const {
  const int64_t count = cache_->key_format_.Count(keys);
  const Tensor flat = *keys.Reshape({count, spec().key_width()});
  bool has_all = true;
  pinned.rows.reserve(count);
  for (int64_t begin = 0; begin < count; begin += kRowsPerLock) {
    const ReaderLock lock(mu_);
    const std::vector<RowNumber> rows =
        cache_->Locate(flat.Rows(begin, std::min(begin + kRowsPerLock, count)));
    for (const RowNumber row : rows) {
      if (row != kNoRow) marks_.column().Prefetch(row);
    }
    for (const RowNumber row : rows)
      has_all &=
          row != kNoRow && (marks_[row].fetch_add(RowMarks::kOnePin) & RowMarks::kLoading) == 0;
    pinned.rows.insert(pinned.rows.end(), rows.begin(), rows.end());
  }
  return has_all;
}

thread_local std::weak_ptr<TieredRowStore::Pinned> TieredRowStore::latest_pin_;

std::shared_ptr<void> TieredRowStore::TryPin(const Tensor& keys) const {
  auto pinned = std::make_shared<Pinned>(self());
  if (!PinCached(keys, *pinned)) return nullptr;
  pinned->keys = keys;
  latest_pin_ = pinned;
  return pinned;
}

absl::StatusOr<std::shared_ptr<TieredRowStore::Pinned>> TieredRowStore::PinAll(
    const Tensor& keys, LoadOptions options) const {
  if (auto latest = std::exchange(latest_pin_, {}).lock();
      latest != nullptr && latest->store.get() == this && latest->keys.data() == keys.data() &&
      latest->keys.size() == keys.size())
    return latest;
  if (auto pinned = std::make_shared<Pinned>(self()); PinCached(keys, *pinned)) return pinned;
  return Await<absl::StatusOr<std::shared_ptr<Pinned>>>(
      [&](const auto& done) { Loading::Start(self(), keys, std::move(options), done); });
}

void TieredRowStore::StartLoad(Tensor keys, LoadOptions options,
                               Resource::LoadCallback done) const {
  Loading::Start(self(), std::move(keys), std::move(options), std::move(done));
}

bool TieredRowStore::TryPrefetch(const Tensor& keys, const Allocator& allocator) const {
  const int64_t bytes =
      cache_->key_format_.Count(keys) * (spec().row_bytes() + spec().optimizer_slot_bytes()) +
      keys.HeldBytes() + 4096;
  // The keys outlive their request.
  absl::StatusOr<Tensor> copy = keys.Clone(allocator.ForTemporaries());
  if (!copy.ok()) return false;
  if (prefetching_bytes_.fetch_add(bytes) > cache_limit() / 4) {
    prefetching_bytes_ -= bytes;
    return false;
  }
  // Whoever needs the rows meets any error again.
  StartLoad(*std::move(copy), {.warms = true, .allocator = {.budget = &budget_}},
            [store = self(), bytes](const auto&) { store->prefetching_bytes_ -= bytes; });
  return true;
}

RowNumber TieredRowStore::Admit(const std::byte* key, uint64_t mark) {
  const int64_t size = cache_->size();
  const RowNumber row = cache_->FindOrAddRow(key);
  if (cache_->size() == size) return row;
  marks_[row] = mark;
  marks_.SetDiskTextBytes(row, 0);
  return row;
}

int64_t TieredRowStore::cache_limit() const {
  constexpr int64_t kLeastBytes = 1 << 20;
  return std::min(memory_bytes_.load(), std::max(cache_bytes_ + budget_.Headroom(), kLeastBytes));
}

void TieredRowStore::SetMemoryBytes(int64_t bytes) {
  if (bytes < memory_bytes_.exchange(bytes)) excused_bytes_ = cached_bytes_ + cached_bytes_ / 16;
}

// This is the CLOCK algorithm, with a count of uses in place of its one bit.
bool TieredRowStore::Evict(int64_t bytes, int64_t most_rows) {
  int64_t excess = cached_bytes_ + bytes - cache_limit();
  // A scan from before this store was made would miss the rows that leave.
  if (excess <= 0 || cache_->scans_.AreUnderWay()) return false;
  const RowNumbers& numbers = cache_->numbers_;
  bool has_progress = false;
  for (most_rows = std::min(most_rows, 4 * numbers.end()); excess > 0 && most_rows > 0;
       --most_rows) {
    if (++eviction_hand_ >= numbers.end()) eviction_hand_ = 0;
    const auto row = static_cast<RowNumber>(eviction_hand_);
    if (!numbers.IsLive(row) || marks_.Has(row, RowMarks::kPins)) continue;
    if (marks_.Has(row, RowMarks::kHeat)) {
      marks_[row] -= RowMarks::kOneHeat;
    } else if (!marks_.Has(row, RowMarks::kUnsaved)) {
      excess -= cache_->BytesOf(row) + marks_.column().row_bytes();
      cache_->RemoveRow(row);
      cache_->id_ = id_ ^ 2;  // Ends any export of the cache that has paused for too long.
    } else {
      continue;
    }
    has_progress = true;
  }
  Measure();
  return has_progress;
}

void TieredRowStore::Measure() {
  cached_rows_ = cache_->size();
  cached_bytes_ = cache_->load().bytes + cache_->size() * marks_.column().row_bytes();
  hole_bytes_ = cache_->HasHoles(0.125) ? cache_->numbers_.holes() * cache_->fixed_row_bytes() : 0;
  cache_->memory_.Resize(cache_bytes_ = cache_->bytes());
}

}  // namespace tensoryard
