// Puts numbers and specs into words.

export const whole = (value) => Math.round(value).toLocaleString("en");
export const rough = (value) =>
  Math.abs(value) >= 1e9
    ? value.toPrecision(3)
    : Math.abs(value) >= 100
      ? whole(value)
      : `${+value.toPrecision(3)}`;

function scaled(value, units) {
  const [size, unit] = units.findLast(([least]) => value >= least) ?? units[0];
  return `${rough(value / size)} ${unit}`;
}
export const bytes = (value) =>
  scaled(
    value,
    ["B", "KiB", "MiB", "GiB", "TiB"].map((unit, i) => [1024 ** i, unit]),
  );
export const duration = (seconds) =>
  scaled(seconds, [
    [1e-6, "µs"],
    [1e-3, "ms"],
    [1, "s"],
    [60, "min"],
    [3600, "h"],
    [86400, "days"],
  ]);

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

// Says that a section with `rows` and a `total` leaves some out, if it does.
export const shownOf = ({ rows, total }, nouns) =>
  rows.length < total ? `${whole(rows.length)} of ${whole(total)} ${nouns}.` : "";

const typed = (dtype, shape) => (shape === "[]" ? dtype : dtype + shape);
const spaced = (name) => name.replaceAll("_", " ");
export const factsOf = (attrs) =>
  Object.entries(attrs).map(([name, value]) => {
    const isSize = /bytes$|^memory_limit$/.test(name) && typeof value === "number";
    return [spaced(name), isSize ? bytes(value) : `${value}`];
  });
const listed = (attrs) => factsOf(attrs).map((fact) => fact.join(" ")).join(", ");

// Each takes the parts of a spec that it has words for, and hands back the rest.
const sentences = {
  table: ({ type, key_dtype, key_shape, value_dtype, value_shape, initializer, optimizer, ...rest }) => [
    rest,
    `A ${type} table from ${typed(key_dtype, key_shape)} keys to ${typed(value_dtype, value_shape)} rows.`,
    initializer && `A new key gets a ${initializer} row.`,
    optimizer && `It trains with ${optimizer}.`,
  ],
  variable: ({ dtype, shape, ...rest }) => [rest, `A variable of ${typed(dtype, shape)}.`],
  ordered_map: (spec) => stagingMap("An ordered", spec),
  unordered_map: (spec) => stagingMap("An unordered", spec),
  quantile_stream: ({ features, epsilon, names, max_elements, ...rest }) => [
    rest,
    `A quantile stream of ${counted(features, "feature")}, whose ranks are off by at most ${epsilon}.`,
    names !== "[]" && `They are ${names}.`,
  ],
  dataset: ({ element, cardinality, expires, ...rest }) => [
    rest,
    `A dataset of ${cardinality >= 0 ? counted(cardinality, "element") : "elements"}, each ${element}.`,
    expires && "It expires when it is not used.",
  ],
  model: ({ keep, ...rest }) => [rest, `A model that keeps ${counted(keep, "version")}.`],
  replay_buffer: ({ capacity, names, dtypes, ...rest }) => [
    rest,
    `A replay buffer of up to ${counted(capacity, "item")}, with the components ${names} of ${dtypes}.`,
  ],
};

// In a staging map's spec, 0 turns a setting off.
function stagingMap(start, { names, dtypes, ...rest }) {
  const components = names === "[]" ? `components of ${dtypes}` : `the components ${names} of ${dtypes}`;
  const settings = Object.fromEntries(Object.entries(rest).filter(([, value]) => value !== 0));
  return [settings, `${start} staging map with ${components}.`];
}

export function specInWords({ kind, spec }) {
  const [rest, ...words] = sentences[kind]?.(spec) ?? [spec];
  return [...words, listed(rest) && `Settings: ${listed(rest)}.`].filter(Boolean).join(" ");
}
