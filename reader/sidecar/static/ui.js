// What pages are drawn with. A string is always text, never markup.

const SVG_TAGS = new Set(["svg", "line", "circle", "rect", "title"]);
const DAY_MS = 86_400_000;

export function element(tag, { onclick, style, ...attributes } = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (style) Object.assign(node.style, style);
  node.onclick = onclick ?? null;
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

/** Makes `shown` look like `fresh` in place, which keeps focus, scrolling and transitions. */
export function update(shown, fresh) {
  const [old, wanted] = [[...shown.childNodes], [...fresh.childNodes]];
  old.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    const twin = old[index];
    if (!twin) shown.append(node);
    else if (twin.nodeName !== node.nodeName) twin.replaceWith(node);
    else if (node.nodeType === Node.ELEMENT_NODE) updateElement(twin, node);
    else if (twin.data !== node.data) twin.data = node.data;
  });
}

function updateElement(shown, fresh) {
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    // The content security policy allows styles only through the object model.
    if (name === "style") shown.style.cssText = value;
    else if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  shown.onclick = fresh.onclick;
  update(shown, fresh);
}

export const isNumber = (value) => typeof value === "number" || typeof value === "bigint";

export function format(value) {
  if (value == null) return "–";
  if (isNumber(value)) return value.toLocaleString(undefined, { maximumFractionDigits: 20 });
  return typeof value === "object" ? JSON.stringify(value, (_, it) => (typeof it === "bigint" ? `${it}` : it)) : `${value}`;
}

export const percent = (value) => (value == null ? "–" : `${format(value)}%`);
export const note = (text) => element("p", { class: "note" }, text);
export const warning = (text) => element("p", { class: "warning" }, text);
export const card = (title, ...content) => element("section", { class: "card" }, element("h2", { dir: "auto" }, title), content);
export const part = (title, ...content) => element("div", { class: "stack" }, element("h3", { dir: "auto" }, title), content);

/** `pairs` are [label, value]. */
export function figures(pairs) {
  const figure = ([label, value]) => element("div", {}, element("dt", {}, label), element("dd", {}, format(value)));
  return element("dl", { class: "figures" }, pairs.map(figure));
}

/** `parts` are { label, value, tone }. */
export function bar(parts, total = parts.reduce((sum, it) => sum + Number(it.value), 0)) {
  const width = (it) => `${total > 0 ? (100 * Math.max(Number(it.value), 0)) / Number(total) : 0}%`;
  const described = parts.map((it) => `${it.label} ${format(it.value)}`).join(", ");
  const spans = parts.map((it) => element("span", { class: it.tone, style: { width: width(it) } }));
  return element("div", { class: "bar", role: "img", "aria-label": described, title: described }, spans);
}

export function legend(parts) {
  const entry = (it) => element("li", { class: it.tone }, it.label, "value" in it && element("b", {}, format(it.value)));
  return element("ul", { class: "legend" }, parts.map(entry));
}

export const breakdown = (parts) => [bar(parts), legend(parts)];

/** A cell is a value or an element. */
export function table(columns, rows) {
  const kinds = columns.map((_, index) => ({ class: rows.some((row) => isNumber(row[index])) ? "number" : "" }));
  const cell = (value, index) => element("td", kinds[index], value instanceof Node ? value : element("bdi", {}, format(value)));
  const head = element("tr", {}, columns.map((name, index) => element("th", { scope: "col", ...kinds[index] }, name)));
  const body = rows.map((row) => element("tr", {}, row.map(cell)));
  return element("div", { class: "scroll" }, element("table", {}, element("thead", {}, head), element("tbody", {}, body)));
}

/** `choices` are [key, label]. */
export function tabs(choices, chosen, choose) {
  const tab = ([key, label]) => element("button", { type: "button", "aria-pressed": key === chosen, onclick: () => choose(key) }, label);
  return choices.length > 1 && element("div", { class: "tabs" }, choices.map(tab));
}

/**
 * `points` are { time, values }, oldest first, and end with the present. `values` is null where
 * a checkpoint cannot be read. `series` are { label, tone, value(values) }.
 * No line crosses an unreadable checkpoint, or a UTC day that has none.
 */
export function timeline(points, series) {
  const read = (it, point) => (point.values && isNumber(it.value(point.values)) ? Number(it.value(point.values)) : null);
  const all = series.flatMap((it) => points.map((point) => read(it, point) ?? 0));
  const [low, high] = [-roundUp(-Math.min(0, ...all)) || 0, roundUp(Math.max(2, ...all))];
  const [first, last] = [points[0].time, points.at(-1).time];
  const across = (time) => (last > first ? (100 * (time - first)) / (last - first) : 100);
  const x = (point) => `${across(point.time)}%`;
  const y = (value) => `${(100 * (high - value)) / (high - low)}%`;
  const steps = points.slice(1).map((point, index) => [points[index], point]);
  const isGap = ([from, to]) => !from.values || !to.values || Math.floor(to.time / DAY_MS) - Math.floor(from.time / DAY_MS) > 1;
  const [gaps, joined] = [steps.filter(isGap), steps.filter((step) => !isGap(step))];

  const shade = ([from, to]) =>
    element("rect", { class: "gap", x: x(from), width: `${across(to.time) - across(from.time)}%`, height: "100%" });
  const line = (it, [from, to]) =>
    read(it, from) !== null && read(it, to) !== null &&
    element("line", { class: `trend ${it.tone}`, x1: x(from), y1: y(read(it, from)), x2: x(to), y2: y(read(it, to)) });
  const dot = (it, point) => {
    if (read(it, point) === null) return null;
    const isNow = point === points.at(-1);
    const shape = { class: isNow ? `now ${it.tone}` : it.tone, cx: x(point), cy: y(read(it, point)), r: isNow ? 4 : points.length > 40 ? 1 : 2.5 };
    const when = new Date(point.time).toLocaleString();
    return element("circle", shape, element("title", {}, `${it.label}: ${format(it.value(point.values))}, ${when}`));
  };

  const levels = [high, (high + low) / 2, low];
  const plot = element(
    "svg",
    { role: "img", "aria-label": `${series.map((it) => it.label).join(", ")} over time` },
    gaps.map(shade),
    levels.map((level) => element("line", { class: "rule", x1: 0, x2: "100%", y1: y(level), y2: y(level) })),
    series.map((it) => [joined.map((step) => line(it, step)), points.map((point) => dot(it, point))]),
  );
  const spell = (time) => new Date(time).toLocaleString(undefined, last - first > DAY_MS ? { dateStyle: "medium" } : { timeStyle: "medium" });
  const axis = (kind, labels) => element("div", { class: kind }, labels.map((label) => element("span", {}, label)));
  return [
    element("div", { class: "chart" }, axis("up", levels.map(format)), plot, axis("along", [last > first ? spell(first) : "", "now"])),
    legend([...series.map(({ label, tone }) => ({ label, tone })), ...(gaps.length ? [{ label: "No checkpoint", tone: "grey" }] : [])]),
    points.length === 1 && note("No checkpoint has been taken yet."),
  ];
}

function roundUp(value) {
  const step = 2 * 10 ** Math.max(0, Math.floor(Math.log10(value / 2)));
  return Math.ceil(value / step) * step;
}
