// Remembers the latest reports. Charts and rates come from the differences between them.
import { resourceKey } from "./view.js";

const KEPT_SAMPLES = 180;
const RATE_SAMPLES = 5;

let samples = []; // What the charts need of each report, oldest first.

export const sum = (values) => values.reduce((a, b) => a + b, 0);
const idOf = (resource) => JSON.stringify(resourceKey(resource));

export function remember(report) {
  // The counts of a daemon that has restarted begin again.
  samples = report.started === samples.at(-1)?.started ? samples.slice(1 - KEPT_SAMPLES) : [];
  const resources = [...report.maps.rows, ...report.tables.rows];
  samples.push({
    started: report.started,
    time: report.uptime,
    bounds: report.latency_bounds,
    ops: report.ops,
    used: report.memory_used,
    resident: report.resident,
    states: new Map(resources.map((each) => [idOf(each), each.state])),
  });
}

// What the ops that `wanted` picks did between two samples.
function activityBetween(before, after, wanted) {
  const buckets = Array(after.bounds.length + 1).fill(0);
  let errors = 0;
  for (const [name, op] of Object.entries(after.ops)) {
    if (!wanted(name, op)) continue;
    op.by_latency.forEach(
      (count, i) => (buckets[i] += count - (before.ops[name]?.by_latency[i] ?? 0)),
    );
    errors += op.errors - (before.ops[name]?.errors ?? 0);
  }
  const percentile = (share) => {
    let rank = sum(buckets) * share;
    for (const [i, count] of buckets.entries()) {
      const low = after.bounds[i - 1] ?? 0;
      if (count > 0 && rank <= count)
        return low + ((after.bounds[i] ?? low) - low) * (rank / count);
      rank -= count;
    }
    return null;
  };
  const seconds = after.time - before.time || 1;
  return {
    rate: sum(buckets) / seconds,
    errors: errors / seconds,
    p50: percentile(0.5),
    p99: percentile(0.99),
  };
}

const recentSample = () => samples.at(-1 - RATE_SAMPLES) ?? samples[0];

export const recentActivity = (op) =>
  activityBetween(recentSample(), samples.at(-1), (name) => name === op);

export const stateIn = (sample, resource) => sample.states.get(idOf(resource));

// How much a count in a resource's state has grown lately. Null if that is not known, as when the
// resource has been made anew.
export function recentGrowth(resource, count) {
  const growth = resource.state[count] - stateIn(recentSample(), resource)?.[count];
  return growth >= 0 ? growth : null;
}

// These two make a series for lineChart.
export const level = (name, color, read) => ({
  name,
  color,
  points: samples.map((each) => [each.time, read(each) ?? null]),
});

export function change(name, color, field, wanted) {
  const points = samples
    .slice(1)
    .map((after, i) => [after.time, activityBetween(samples[i], after, wanted)[field]]);
  return { name, color, points };
}
