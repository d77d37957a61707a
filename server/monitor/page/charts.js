// Draws the charts, as SVG.
import { html, note, svg } from "./dom.js";

// Each series is {name, color, points: [[seconds, value or null]]}. The last point is now.
export function lineChart(series, format) {
  const [width, height, left] = [360, 100, 62];
  const times = series[0].points.map(([time]) => time);
  const now = times.at(-1) ?? 0;
  const span = Math.max(now - (times[0] ?? 0), 10);
  const top = Math.max(...series.flatMap(({ points }) => points.map(([, value]) => value ?? 0)), 0);
  const x = (time) => width - ((now - time) / span) * (width - left);
  const y = (value) => height - (top > 0 ? (value / top) * (height - 8) : 0);
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height + 16}`, role: "img" });
  for (const value of top > 0 ? [0, top / 2, top] : [0]) {
    chart.append(
      svg("line", { class: "grid", x1: left, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    );
  }
  chart.append(
    svg("text", { x: left, y: height + 14 }, `${Math.round(span)} s ago`),
    svg("text", { x: width, y: height + 14, "text-anchor": "end" }, "now"),
  );
  const legend = html("div", { class: "legend" });
  for (const { name, color, points } of series) {
    const steps = points.map(([time, value], i) =>
      value === null
        ? ""
        : `${(points[i - 1]?.[1] ?? null) === null ? "M" : "L"}${x(time)},${y(value)}`,
    );
    chart.append(svg("path", { class: `series ${color}`, d: steps.join("") }));
    const last = points.at(-1)?.[1] ?? null;
    legend.append(html("span", { class: color }, `${name} ${last === null ? "–" : format(last)}`));
  }
  return [legend, chart];
}

// From evenly spaced quantiles, of which the infinite ones are null. The outermost are left out, so
// that one outlier does not flatten the rest.
export function histogram(quantiles, format) {
  const [width, height, count] = [260, 56, 20];
  const values = quantiles.slice(1, -1).filter((value) => value !== null);
  if (values.length === 0) return note("no finite values");
  const [low, high] = [values[0], values.at(-1)];
  // From 0 to `count`. Halving first keeps the widest range finite.
  const places = values.map((value) => ((value / 2 - low / 2) / (high / 2 - low / 2)) * count);
  // The weight below a bin's edge, taken to rise evenly between two quantiles.
  const edge = (i) => {
    if (i === 0 || i === count) return i === 0 ? 0 : places.length - 1;
    const above = places.findIndex((place) => place >= i);
    return above - (places[above] - i) / (places[above] - places[above - 1]);
  };
  const bins = Array.from({ length: count }, (_, i) =>
    low === high ? Number(i === count / 2) : edge(i + 1) - edge(i),
  );
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height + 16}`, role: "img" });
  bins.forEach((bin, i) => {
    const size = (bin / Math.max(...bins)) * height;
    const box = {
      x: (i * width) / count,
      y: height - size,
      width: width / count - 1,
      height: size,
    };
    chart.append(svg("rect", { class: "bin", ...box }));
  });
  chart.append(
    svg("text", { x: 0, y: height + 14 }, format(low)),
    svg("text", { x: width, y: height + 14, "text-anchor": "end" }, format(high)),
  );
  return chart;
}

// A tick for each of a feature's boundaries, of which the infinite ones are null.
export function boundaryChart(boundaries, format) {
  const [width, height] = [260, 28];
  const values = boundaries.filter((value) => value !== null);
  if (values.length === 0) return note("no finite boundaries");
  const [low, high] = [values[0], values.at(-1)];
  const x = (value) => (low === high ? 0.5 : (value / 2 - low / 2) / (high / 2 - low / 2)) * width;
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height + 16}`, role: "img" },
    svg("path", { class: "series c0", d: values.map((value) => `M${x(value)},0v${height}`).join("") }),
    svg("text", { x: 0, y: height + 14 }, format(low)),
    svg("text", { x: width, y: height + 14, "text-anchor": "end" }, format(high)),
  );
}
