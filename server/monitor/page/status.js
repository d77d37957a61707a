// Polls the daemon, and draws what it says.
import { daemonSections } from "./daemon_sections.js";
import { html, update } from "./dom.js";
import { remember } from "./history.js";
import { resourceSections } from "./resource_sections.js";
import { addressOf, view } from "./view.js";
import { bytes, duration } from "./words.js";

const PERIOD_MS = 1000;
const NEARLY_FULL = 0.9;
const REFUSAL_SHOWN_SECONDS = 60;
// A resource's own page has these, and the sections of its kind.
const SECTIONS_OF_A_RESOURCE = Object.keys(resourceSections)
  .filter((id) => id !== "resources")
  .concat("failures");

function problemsOf(report) {
  const budgets = [
    { name: "The memory limit", used: report.memory_used, limit: report.memory_limit },
    ...report.quotas.map((quota) => ({ name: `The quota of ${quota.pattern}`, ...quota })),
  ];
  const refusal = report.failures.find(
    (each) => each.code === "RESOURCE_EXHAUSTED" && each.seconds < REFUSAL_SHOWN_SECONDS,
  );
  const unleased = report.cluster?.problem;
  return [
    report.disk_problem,
    ...budgets
      .filter(({ used, limit }) => used >= NEARLY_FULL * limit)
      .map(({ name, used, limit }) => `${name} is nearly full: ${bytes(used)} of ${bytes(limit)}.`),
    refusal && `${refusal.op} was refused ${duration(refusal.seconds)} ago: ${refusal.message}`,
    unleased ? `This daemon has no lease: ${unleased}` : report.cluster?.notes.join(". "),
  ].filter(Boolean);
}

function draw(report) {
  const { container, name } = view();
  const scope = container && !name ? `, resources of ${container}` : "";
  const about = `${report.address}, version ${report.version}, up for ${duration(report.uptime)}`;
  update(document.getElementById("about"), [new Text(about + scope)]);
  for (const [id, build] of Object.entries({ ...daemonSections, ...resourceSections })) {
    const place = document.getElementById(id);
    update(place, !name || SECTIONS_OF_A_RESOURCE.includes(id) ? build(report) : []);
    (place.closest("section") ?? place).toggleAttribute("hidden", !place.hasChildNodes());
  }
}

let latestPoll = 0;

async function poll() {
  const number = ++latestPoll;
  let problems;
  try {
    // From the origin, since fetch refuses an address that holds a password.
    const address = new URL(`page/status.json${location.search}`, location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(10 * PERIOD_MS) });
    if (!response.ok) throw new Error(await response.text());
    const report = await response.json();
    if (number !== latestPoll) return; // The view has changed meanwhile.
    remember(report);
    draw(report);
    problems = problemsOf(report);
  } catch (error) {
    problems = [`The daemon gave no report, so this page may be out of date: ${error.message}`];
  }
  const banner = document.getElementById("problem");
  update(
    banner,
    problems.map((text) => html("p", {}, text)),
  );
  banner.hidden = problems.length === 0;
}

const form = document.getElementById("filter");
form.hidden = Boolean(view().name);
form.search.value = view().search ?? "";
form.order.value = view().order ?? "";
form.addEventListener("submit", (event) => event.preventDefault());
form.search.addEventListener("input", changeView);
form.order.addEventListener("change", changeView);

function changeView() {
  const fields = { container: view().container, search: form.search.value, order: form.order.value };
  history.replaceState(null, "", addressOf(fields));
  poll();
}

for (;;) {
  if (!document.hidden) await poll();
  await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
}
