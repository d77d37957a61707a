// The sections about the daemon as a whole. Each makes the children of the element with its name.
import { lineChart } from "./charts.js";
import { bad, bar, card, html, note, table } from "./dom.js";
import { change, level, recentActivity, sum } from "./history.js";
import { link, view } from "./view.js";
import { bytes, duration, rough, shownOf, whole } from "./words.js";

const SLOT_COUNT = 1024;
const SHOWN_OPS = 6;

export const daemonSections = {
  start(report) {
    if (report.containers.length > 0 || view().container) return [];
    const address = report.address.replace(/^(0\.0\.0\.0|\[::\])(?=:)/, location.hostname);
    const code = `import tensoryard
yard = tensoryard.connect(${JSON.stringify(address)})
yard.container("demo").variable("steps", 0)`;
    const facts = report.has_tokens
      ? "It has nothing that your token may read. With a token that may write in TENSORYARD_TOKEN, this"
      : "It is empty. This";
    return [
      card(
        `The daemon listens on ${address}`,
        note(`${facts} Python code makes a first resource:`),
        html("pre", {}, code),
      ),
    ];
  },

  tiles(report) {
    const tile = (title, figure, text) =>
      card(title, html("div", { class: "figure" }, figure), note(text));
    return [
      tile("Memory", bytes(report.memory_used), `of ${bytes(report.memory_limit)}`),
      tile(
        "Data folder",
        bytes(report.disk_used),
        report.disk_problem ? "refuses writes" : "takes writes",
      ),
      tile("Streams", whole(report.streams), "open now"),
      tile(
        "Waiting ops",
        whole(report.waiters),
        report.waiters ? `the oldest for ${duration(report.oldest_waiter)}` : "none now",
      ),
    ];
  },

  failures: (report) =>
    table(
      ["Op", "Resource", "Code", "Latest message", "From", "Times#", "Ago#"],
      report.failures.map((each) => ({
        key: [each.op, each.resource, each.code, each.message.replace(/\d/g, "")],
        cells: [
          each.op,
          each.resource,
          bad(each.code),
          each.message,
          each.sender,
          whole(each.count),
          duration(each.seconds),
        ],
      })),
    ),

  cluster({ cluster }) {
    if (!cluster) return [];
    const rows = cluster.shards.flatMap((shard) => {
      const plan = shard.planned_slots === shard.slots ? "" : ` → ${whole(shard.planned_slots)}`;
      const facts = [
        shard.name + (shard.drained ? " (drained)" : ""),
        whole(shard.slots) + plan,
        bar(shard.slots, SLOT_COUNT),
        whole(shard.term),
      ];
      return shard.daemons.map(({ address, role }, i) => ({
        key: address,
        cells: [
          ...facts.map((fact) => (i === 0 ? fact : "")),
          address + (address === cluster.address ? " (this one)" : ""),
          role.toLowerCase().replace("_", " "),
        ],
      }));
    });
    const moves =
      cluster.activity && `${whole(cluster.slots_to_move)} slots to move: ${cluster.activity}. `;
    return table(
      ["Shard", "Slots#", "", "Term#", "Daemon", "Role"],
      rows,
      `${moves}The rest of this page is of this daemon alone.`,
    );
  },

  charts() {
    const all = () => true;
    const prompt = (_, op) => !op.waits;
    return [
      card(
        "Ops a second",
        ...lineChart(
          [change("all", "c0", "rate", all), change("failed", "bad", "errors", all)],
          rough,
        ),
      ),
      card(
        "Latency of ops that never wait",
        ...lineChart(
          [change("median", "c0", "p50", prompt), change("p99", "c1", "p99", prompt)],
          duration,
        ),
      ),
      card(
        "Memory",
        ...lineChart(
          [
            level("counted", "c0", (each) => each.used),
            level("resident", "c2", (each) => each.resident),
          ],
          bytes,
        ),
      ),
    ];
  },

  // The busiest ops, and all that have failed.
  ops(report) {
    const ops = Object.entries(report.ops)
      .map(([name, op]) => ({
        name,
        total: sum(op.by_latency),
        failed: op.errors,
        ...recentActivity(name),
      }))
      .sort((a, b) => b.rate - a.rate || b.total - a.total)
      .filter((op, i) => i < SHOWN_OPS || op.failed > 0);
    const latency = (seconds) => (seconds === null ? "–" : duration(seconds));
    return table(
      ["Op", "A second#", "Median#", "p99#", "Since the start#", "Of those failed#"],
      ops.map((op) => ({
        key: op.name,
        cells: [
          op.name,
          rough(op.rate),
          latency(op.p50),
          latency(op.p99),
          whole(op.total),
          op.failed > 0 ? bad(whole(op.failed)) : "0",
        ],
      })),
    );
  },

  containers: (report) =>
    table(
      ["Name", "Durability", "Resources#", "Memory#", "Of the limit"],
      report.containers.map((each) => ({
        key: each.name,
        cells: [
          link({ container: each.name }, each.name),
          each.durability,
          whole(each.resources),
          bytes(each.bytes),
          bar(each.bytes, report.memory_limit),
        ],
      })),
      report.has_more_containers && "There are more. The search finds their resources.",
    ),

  quotas: (report) =>
    table(
      ["Containers", "Used#", "Quota#", ""],
      report.quotas.map((each) => ({
        key: each.pattern,
        cells: [each.pattern, bytes(each.used), bytes(each.limit), bar(each.used, each.limit)],
      })),
    ),

  snapshots: ({ snapshots }) =>
    table(
      ["Container", "Snapshot", "Taken", "Resources#", "On disk#"],
      snapshots.rows.map((each) => ({
        key: [each.container, each.name],
        cells: [
          link({ container: each.container }, each.container),
          each.name,
          new Date(each.time_micros / 1000).toLocaleString(),
          whole(each.resources),
          bytes(each.bytes),
        ],
      })),
      shownOf(snapshots, "snapshots"),
    ),

  workers: (report) =>
    table(
      ["Address"],
      report.workers.map((address) => ({ key: address, cells: [address] })),
    ),
};
