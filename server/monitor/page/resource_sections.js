// The sections about the resources in view. Each makes the children of the element with its name.
import { boundaryChart, histogram, lineChart } from "./charts.js";
import { bad, bar, card, html, keyed, note, table } from "./dom.js";
import { level, recentGrowth, stateIn } from "./history.js";
import { link, resourceKey, resourceLink, view } from "./view.js";
import { bytes, counted, duration, factsOf, rough, shownOf, specInWords, whole } from "./words.js";

const percent = (part, all) => (part === null || !all ? "–" : `${rough((100 * part) / all)}%`);

// A table with a row for each of a section's resources.
const resourceTable = (section, nouns, titles, cellsOf) =>
  table(
    ["Name", ...titles],
    section.rows.map((each) => ({
      key: resourceKey(each),
      cells: [resourceLink(each), ...cellsOf(each, each.state)],
    })),
    shownOf(section, nouns),
  );

function withFooter(cards, text) {
  return text ? [...cards, html("p", { class: "note footer" }, text)] : cards;
}

function mapCard(map) {
  const { state, spec } = map;
  const depth = (name, i) => level(name, `c${i}`, (sample) => stateIn(sample, map)?.[name]);
  const facts = [
    state.closed ? "closed" : "open",
    spec.capacity > 0 && `capacity ${whole(spec.capacity)}`,
    state.waiting > 0 && `${whole(state.waiting)} waiting`,
    state.in_short_groups > 0 && `${whole(state.in_short_groups)} in short groups`,
  ];
  const losses = ["failed", "expired", "stale"]
    .filter((name) => state[name] > 0)
    .map((name) => bad(`, ${whole(state[name])} ${name}`));
  return card(
    resourceLink(map),
    note(facts.filter(Boolean).join(", "), ...losses),
    ...lineChart(["ready", "leased", "incomplete"].map(depth), rough),
  );
}

function featureCard(stream, feature) {
  const isFlushed = feature.boundary_count > 0 && feature.quantiles.every((each) => each === null);
  const contents = isFlushed
    ? `flushed into ${counted(feature.boundary_count, "bucket")}`
    : counted(feature.count, "value");
  return card(
    feature.name,
    note(resourceLink(stream), `, ${contents}`),
    isFlushed ? boundaryChart(feature.boundaries, rough) : histogram(feature.quantiles, rough),
  );
}

function jobCells(job) {
  const total = job.length >= 0 ? ` of ${whole(job.length)}` : "";
  return [
    job.name,
    whole(job.epoch),
    whole(job.leased),
    job.failed > 0 ? bad(whole(job.failed)) : "0",
    whole(job.acknowledged) + total,
    job.is_finished ? "finished" : job.length > 0 ? bar(job.acknowledged, job.length) : "",
  ];
}

// Names the resources that have more parts than the page shows.
const leftOut = (resources, nouns, partsOf, totalOf) =>
  resources
    .map((each) => [each, shownOf({ rows: partsOf(each), total: totalOf(each) }, nouns)])
    .filter(([, text]) => text)
    .map(([{ container, name }, text]) => ` ${container}/${name}: ${text}`)
    .join("");

export const resourceSections = {
  details({ resources }) {
    const { container, name } = view();
    if (!name) return [];
    if (resources.total === 0) return [note(`There is no resource ${container}/${name}.`)];
    return resources.rows.map((each) => {
      const facts = factsOf({ size: each.size, bytes: each.bytes, ...each.state });
      const list = facts.flatMap(([fact, value]) => [html("dt", {}, fact), html("dd", {}, value)]);
      return card(resourceLink(each), html("p", {}, specInWords(each)), html("dl", {}, ...list));
    });
  },

  waiting: ({ waiting_ops }) =>
    table(
      ["Resource", "Op", "Waits for", "From", "Has waited#"],
      waiting_ops.rows.map((each) => ({
        key: [...resourceKey(each), each.op, each.sender],
        cells: [resourceLink(each), each.op, each.awaited, each.sender, duration(each.seconds)],
      })),
      shownOf(waiting_ops, "waiting ops"),
    ),

  tables: ({ tables }) =>
    resourceTable(
      tables,
      "tables",
      ["Rows#", "Memory#", "Hit rate#", "Lately#", "On disk#", "Lately from disk#"],
      (each, { hits, misses, disk_bytes }) => {
        const recentHits = recentGrowth(each, "hits");
        const recentKeys = recentHits + recentGrowth(each, "misses");
        const isTiered = disk_bytes !== undefined;
        return [
          whole(each.size),
          bytes(each.bytes),
          percent(hits, hits + misses),
          percent(recentHits, recentKeys),
          isTiered ? bytes(disk_bytes) : "",
          isTiered ? percent(recentGrowth(each, "disk_reads"), recentKeys) : "",
        ];
      },
    ),

  maps: ({ maps }) =>
    withFooter(
      maps.rows.map((map) => keyed(resourceKey(map), mapCard(map))),
      shownOf(maps, "staging maps"),
    ),

  models: ({ models }) =>
    resourceTable(
      models,
      "models",
      ["Latest version#", "Its tensors#", "Its size#", "Versions kept#", "Waiting#"],
      (each, state) => [
        whole(state.version),
        whole(state.tensors),
        bytes(state.version_bytes),
        whole(each.size),
        whole(state.waiting),
      ],
    ),

  replay: ({ replay_buffers }) =>
    resourceTable(
      replay_buffers,
      "replay buffers",
      ["Items#", "", "Ever added#", "Memory#", "Waiting#"],
      (each, state) => [
        `${whole(each.size)} of ${whole(each.spec.capacity)}`,
        bar(each.size, each.spec.capacity),
        whole(state.added),
        bytes(each.bytes),
        whole(state.waiting),
      ],
    ),

  features: ({ quantile_streams: streams }) =>
    withFooter(
      streams.rows.flatMap((stream) =>
        stream.features.map((feature, i) =>
          keyed([...resourceKey(stream), i], featureCard(stream, feature)),
        ),
      ),
      shownOf(streams, "quantile streams") +
        leftOut(streams.rows, "features", (each) => each.features, (each) => each.spec.features),
    ),

  jobs: ({ datasets }) =>
    table(
      ["Dataset", "Job", "Epoch#", "Leased#", "Failed#", "Acknowledged#", ""],
      datasets.rows.flatMap((dataset) =>
        dataset.jobs.map((job) => ({
          key: [...resourceKey(dataset), job.name],
          cells: [resourceLink(dataset), ...jobCells(job)],
        })),
      ),
      shownOf(datasets, "datasets") +
        leftOut(datasets.rows, "jobs", (each) => each.jobs, (each) => each.state.jobs),
    ),

  resources({ resources: { rows, total, page, page_count } }) {
    if (total === 0) return view().search ? [note("No resource matches the search.")] : [];
    const turn = (text, to) =>
      to >= 1 && to <= page_count ? link({ ...view(), page: to }, text) : "";
    return table(
      ["Name", "Kind", "Spec", "Size#", "Memory#"],
      rows.map((each) => ({
        key: resourceKey(each),
        cells: [
          resourceLink(each),
          each.kind,
          note(specInWords(each)),
          whole(each.size),
          bytes(each.bytes),
        ],
      })),
      turn("Previous", page - 1),
      ` ${counted(total, "resource")}${page_count > 1 ? `, page ${page} of ${page_count}` : ""} `,
      turn("Next", page + 1),
    );
  },
};
