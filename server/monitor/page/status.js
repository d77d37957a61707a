// Polls the daemon, and draws what it says. Rates come from the differences between two reports.
import { histogram, html, lineChart } from "./charts.js";

const PERIOD_MS = 1000;
const KEPT_SAMPLES = 180;
const RATE_SAMPLES = 5;
const CHARTED_MAPS = 24;
const SLOT_COUNT = 1024;

const container = new URLSearchParams(location.search).get("container") ?? "";
let samples = []; // What the charts need of each report, oldest first.

const sum = (values) => values.reduce((a, b) => a + b, 0);
const whole = (value) => Math.round(value).toLocaleString("en");
const rough = (value) =>
  Math.abs(value) >= 1e9
    ? value.toPrecision(3)
    : Math.abs(value) >= 100
      ? whole(value)
      : `${+value.toPrecision(3)}`;

function scaled(value, units) {
  const [size, unit] = units.findLast(([least]) => value >= least) ?? units[0];
  return `${rough(value / size)} ${unit}`;
}
const bytes = (value) =>
  scaled(
    value,
    ["B", "KiB", "MiB", "GiB", "TiB"].map((unit, i) => [1024 ** i, unit]),
  );
const duration = (seconds) =>
  scaled(seconds, [
    [1e-6, "µs"],
    [1e-3, "ms"],
    [1, "s"],
    [60, "min"],
    [3600, "h"],
    [86400, "days"],
  ]);

const nameOf = (resource) => `${resource.container}/${resource.name}`;
const keyOf = (resource) => JSON.stringify([resource.container, resource.name, resource.kind]);
const note = (text) => html("p", { class: "note" }, text);
const card = (title, ...content) =>
  html("div", { class: "card" }, html("h3", {}, title), ...content);
const bar = (value, max) => html("progress", { value, max });

// A column whose title ends in "#" holds numbers.
function table(titles, rows, footer) {
  if (rows.length === 0) return [];
  const row = (tag, cells) =>
    html(
      "tr",
      {},
      ...cells.map((cell, i) =>
        html(tag, { class: titles[i].endsWith("#") ? "number" : "" }, cell),
      ),
    );
  const head = row(
    "th",
    titles.map((title) => title.replace("#", "")),
  );
  const body = html("table", {}, head, ...rows.map((cells) => row("td", cells)));
  return [html("div", { class: "table" }, body, footer ? note(footer) : "")];
}

// What the ops that `wanted` picks did between two samples.
function activity(before, after, wanted) {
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

const level = (name, color, read) => ({
  name,
  color,
  points: samples.map((each) => [each.time, read(each) ?? null]),
});

function change(name, color, field, wanted) {
  const points = samples
    .slice(1)
    .map((after, i) => [after.time, activity(samples[i], after, wanted)[field]]);
  return { name, color, points };
}

const sections = {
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
      return shard.daemons.map(({ address, role }, i) => [
        ...facts.map((fact) => (i === 0 ? fact : "")),
        address + (address === cluster.address ? " (this one)" : ""),
        role.toLowerCase().replace("_", " "),
      ]);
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

  ops(report) {
    const before = samples.at(-1 - RATE_SAMPLES) ?? samples[0];
    const rows = Object.entries(report.ops)
      .map(([name, op]) => ({
        name,
        total: sum(op.by_latency),
        failed: op.errors,
        ...activity(before, samples.at(-1), (each) => each === name),
      }))
      .sort((a, b) => b.rate - a.rate || b.total - a.total);
    const latency = (seconds) => (seconds === null ? "–" : duration(seconds));
    return table(
      ["Busiest", "A second#", "Median#", "p99#", "Since the start#", "Of those failed#"],
      rows
        .slice(0, 6)
        .map((op) => [
          op.name,
          rough(op.rate),
          latency(op.p50),
          latency(op.p99),
          whole(op.total),
          whole(op.failed),
        ]),
    );
  },

  containers(report) {
    const link = (name) =>
      html("a", { href: `?${new URLSearchParams({ container: name })}` }, name);
    const rows = report.containers.map((each) => [
      link(each.name),
      each.durability,
      whole(each.resources),
      bytes(each.bytes),
      bar(each.bytes, report.memory_limit),
    ]);
    if (rows.length === 0) return [note("There is none that you may read.")];
    return table(
      ["Name", "Durability", "Resources#", "Memory#", "Of the limit"],
      rows,
      report.has_more_containers &&
        "There are more. Add ?container=NAME to the address for one of them.",
    );
  },

  quotas: (report) =>
    table(
      ["Containers", "Used#", "Quota#", ""],
      report.quotas.map((each) => [
        each.pattern,
        bytes(each.used),
        bytes(each.limit),
        bar(each.used, each.limit),
      ]),
    ),

  maps: (report) =>
    chartedMaps(report).map((map) => {
      const depth = (state, i) =>
        level(state, `c${i}`, (each) => each.maps.get(keyOf(map))?.[state]);
      const facts = `capacity ${map.spec.capacity || "unlimited"}, ${whole(map.state.waiting)} waiting, ${whole(map.state.failed)} failed`;
      return card(
        nameOf(map),
        note(facts),
        ...lineChart(["ready", "leased", "incomplete"].map(depth), rough),
      );
    }),

  features: (report) =>
    report.resources.flatMap((stream) =>
      (stream.features ?? []).map((feature) =>
        card(
          feature.name,
          note(`${nameOf(stream)}, ${whole(feature.count)} values`),
          histogram(feature.quantiles, rough),
        ),
      ),
    ),

  jobs(report) {
    const rows = report.resources.flatMap((dataset) =>
      (dataset.jobs ?? []).map((job) => {
        const length = job.length >= 0 ? job.length : dataset.size || null;
        const done = whole(job.acknowledged) + (length === null ? "" : ` of ${whole(length)}`);
        return [
          nameOf(dataset),
          job.name,
          whole(job.epoch),
          whole(job.leased),
          done,
          length ? bar(job.acknowledged, length) : "",
        ];
      }),
    );
    return table(["Dataset", "Job", "Epoch#", "Leased#", "Acknowledged#", ""], rows);
  },

  resources(report) {
    const spec = (each) =>
      note(
        Object.entries(each.spec)
          .map((pair) => pair.join(" "))
          .join(", "),
      );
    const rows = report.resources.map((each) => [
      nameOf(each),
      each.kind,
      spec(each),
      whole(each.size),
      bytes(each.bytes),
    ]);
    return table(
      ["Name", "Kind", "Spec", "Size#", "Memory#"],
      rows,
      report.has_more_resources && "There are more. Choose a container, or use tensoryard ls.",
    );
  },
};

const chartedMaps = (report) =>
  report.resources.filter((each) => each.kind.endsWith("_map")).slice(0, CHARTED_MAPS);

function draw(report) {
  if (report.uptime < samples.at(-1)?.time) samples = []; // The daemon has restarted.
  samples = samples.slice(1 - KEPT_SAMPLES);
  samples.push({
    time: report.uptime,
    bounds: report.latency_bounds,
    ops: report.ops,
    used: report.memory_used,
    resident: report.resident,
    maps: new Map(chartedMaps(report).map((map) => [keyOf(map), map.state])),
  });
  const scope = container ? `, resources of ${container}` : "";
  document.getElementById("about").textContent =
    `version ${report.version}, up for ${duration(report.uptime)}${scope}`;
  const selection = getSelection();
  for (const [id, build] of Object.entries(sections)) {
    const place = document.getElementById(id);
    // Redrawing would take away what the reader is copying, or has the keyboard on.
    const isInUse =
      (!selection.isCollapsed && selection.containsNode(place, true)) ||
      place.contains(document.activeElement);
    if (isInUse) continue;
    place.replaceChildren(...build(report));
    place.closest("section")?.toggleAttribute("hidden", !place.hasChildNodes());
  }
}

async function poll() {
  let problem = "";
  try {
    // From the origin, since fetch refuses an address that holds a password.
    const address = new URL(
      `page/status.json?${new URLSearchParams({ container })}`,
      location.origin + location.pathname,
    );
    const response = await fetch(address, { signal: AbortSignal.timeout(10 * PERIOD_MS) });
    if (!response.ok) throw new Error(await response.text());
    const report = await response.json();
    draw(report);
    const unleased = report.cluster?.problem;
    problem =
      report.disk_problem ||
      (unleased ? `This daemon has no lease: ${unleased}` : report.cluster?.notes.join(". ")) ||
      "";
  } catch (error) {
    problem = `The daemon gave no report, so this page may be out of date: ${error.message}`;
  }
  Object.assign(document.getElementById("problem"), { textContent: problem, hidden: !problem });
}

for (;;) {
  if (!document.hidden) await poll();
  await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
}
