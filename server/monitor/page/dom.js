// Builds elements, and brings the page's own up to date. Strings always become text nodes, so no
// name is ever taken for markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const note = (...content) => html("p", { class: "note" }, ...content);
export const bar = (value, max) => html("progress", { value, max });
export const bad = (text) => html("span", { class: "bad" }, text);
export const card = (title, ...content) =>
  html("div", { class: "card" }, html("h3", {}, title), ...content);

// Marks `node` as the one that stands for `key` in each report, wherever it moves in its list.
export const keyed = (key, node) => fill(node, { "data-key": JSON.stringify(key) }, []);

// A column whose title ends in "#" holds numbers. A row is {key, cells}.
export function table(titles, rows, ...footer) {
  if (rows.length === 0) return [];
  const row = (tag, cells) =>
    html(
      "tr",
      {},
      ...cells.map((cell, i) => html(tag, titles[i].endsWith("#") ? { class: "number" } : {}, cell)),
    );
  const head = titles.map((title) => title.replace("#", ""));
  const body = rows.map(({ key, cells }) => keyed(key, row("td", cells)));
  const scroller = html("div", { class: "table" }, html("table", {}, row("th", head), ...body));
  return footer.some(Boolean) ? [scroller, note(...footer)] : [scroller];
}

const keyOf = (node) => node?.dataset?.key;

// Makes the children of `parent` equal to `wanted`. It keeps every node that it can, and with them
// the reader's selection, focus and scroll positions.
export function update(parent, wanted) {
  const wantedKeys = new Set(wanted.map(keyOf));
  const kept = new Map();
  for (const node of [...parent.childNodes].filter(keyOf)) {
    if (wantedKeys.has(keyOf(node))) kept.set(keyOf(node), node);
    else node.remove();
  }
  wanted.forEach((fresh, i) => {
    const here = parent.childNodes[i] ?? null;
    const old = keyOf(fresh) ? kept.get(keyOf(fresh)) : keyOf(here) ? null : here;
    kept.delete(keyOf(fresh));
    const node = old?.nodeName === fresh.nodeName ? old : fresh;
    if (node !== here) parent.insertBefore(node, here);
    if (node !== fresh) copy(fresh, node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function copy(from, to) {
  if (to.nodeType === Node.TEXT_NODE) {
    if (to.data !== from.data) to.data = from.data;
    return;
  }
  for (const name of to.getAttributeNames()) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes)
    if (to.getAttribute(name) !== value) to.setAttribute(name, value);
  update(to, [...from.childNodes]);
}
