#include "kernels/retry_state.h"

#include <algorithm>
#include <utility>

namespace tensoryard {
namespace {

// The most that one request journals of its reads' outputs. The rest are kept in memory only.
constexpr int64_t kMaxKeptReadBytes = 64 << 10;

}  // namespace

void RetryState::EnterLedger(Callback<absl::Status> done) {
  ledger_.Begin(id_, [this, done = std::move(done)](absl::StatusOr<Receipt> earlier) {
    is_in_ledger_ = earlier.ok();
    if (!earlier.ok()) return done(earlier.status());
    earlier_ = *std::move(earlier);
    done(absl::OkStatus());
  });
}

void RetryState::LeaveLedger() {
  if (!std::exchange(is_in_ledger_, false)) return;
  if (!large_reads_.empty()) {
    // A read that no write has followed is not kept, since a retry may run it again.
    Receipt receipt = {id_, ledger_.OpsDone(id_)};
    for (Receipt::Result& read : std::exchange(large_reads_, {})) {
      if (read.op < receipt.ops_done) receipt.results.push_back(std::move(read));
    }
    if (!receipt.results.empty()) ledger_.Add(receipt);
  }
  ledger_.End(id_);
}

void RetryState::NoteEpoch(uint64_t epoch) {
  if (std::exchange(epoch_, epoch) != epoch) LeaveLedger();
}

const Outputs* RetryState::EarlierResult(uint32_t number) const {
  const auto kept = std::ranges::lower_bound(earlier_.results, number, {}, &Receipt::Result::op);
  return kept != earlier_.results.end() && kept->op == number ? &kept->outputs : nullptr;
}

void RetryState::KeepResult(const OpDef& def, uint32_t number, const Outputs& outputs) {
  if (id_.client.empty() || number + 1 < earlier_.ops_done) return;
  if (def.writes && !unlogged_results_.empty() && ledger_.OpsDone(id_) > number)
    unlogged_results_.clear();  // This op's receipt has carried them to the journal.
  if (outputs.empty()) return;
  if (def.runs_as_read()) {
    if (KeptBytes(outputs) > kMaxKeptReadBytes - kept_read_bytes_)
      return large_reads_.push_back({number, outputs});
    kept_read_bytes_ += KeptBytes(outputs);
  }
  unlogged_results_.push_back({number, outputs});
}

}  // namespace tensoryard
