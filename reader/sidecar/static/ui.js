// What pages are drawn with. A string is always text, never markup.

import { DAY_MS, lines } from "./charts.js";
import { h } from "./dom.js";
import { format, isNumber } from "./values.js";

export { select, tabs } from "./controls.js";
export { element } from "./dom.js";
export { table } from "./table.js";
export { format, isNumber, percent } from "./values.js";

export const note = (text) => h("p", { class: "note" }, text);
export const warning = (text) => h("p", { class: "warning" }, text);
export const card = (title, ...content) => h("section", { class: "card" }, h("h2", { dir: "auto" }, title), content);
export const part = (title, ...content) => h("div", { class: "stack" }, h("h3", { dir: "auto" }, title), content);

/** A card that takes a whole row. */
export function wideCard(title, ...content) {
  const node = card(title, ...content);
  node.classList.add("wide");
  return node;
}

/** Parts side by side, as far as they fit. */
export const columns = (...parts) => h("div", { class: "columns" }, parts);

/** `pairs` are [label, value]. */
export function figures(pairs) {
  const figure = ([label, value]) => h("div", { class: format(value).length > 10 ? "long" : null }, h("dt", {}, label), h("dd", {}, format(value)));
  return h("dl", { class: "figures" }, pairs.map(figure));
}

/** `parts` are { label, value, tone }. */
export function bar(parts, total = parts.reduce((sum, it) => sum + Number(it.value), 0)) {
  const width = (it) => `${total > 0 ? (100 * Math.max(Number(it.value), 0)) / Number(total) : 0}%`;
  const described = parts.map((it) => `${it.label} ${format(it.value)}`).join(", ");
  const spans = parts.map((it) => h("span", { class: it.tone, style: { width: width(it) } }));
  return h("div", { class: "bar", role: "img", "aria-label": described, title: described }, spans);
}

export function legend(parts) {
  const entry = (it) => h("li", { class: it.tone }, it.label, "value" in it && h("b", {}, format(it.value)));
  return h("ul", { class: "legend" }, parts.map(entry));
}

export const breakdown = (parts) => [bar(parts), legend(parts)];

/**
 * `points` are { time, values }, oldest first, and end with the present. `values` is null where
 * a checkpoint cannot be read. `series` are { label, tone, value(values) }.
 * No line crosses an unreadable checkpoint, or a UTC day that has none.
 */
export function timeline(points, series) {
  if (points.length === 1) return [note("No checkpoint has been taken yet.")];
  const dayOf = (point) => Math.floor(point?.time / DAY_MS);
  const broken = points.flatMap((point, index) =>
    dayOf(point) - dayOf(points[index - 1]) > 1 ? [{ time: point.time - DAY_MS, values: null }, point] : [point],
  );
  const read = (it, { values }) => (values && isNumber(it.value(values)) ? it.value(values) : null);
  const drawn = series.map((it) => ({ ...it, values: broken.map((point) => read(it, point)) }));
  const [first, last] = [points[0].time, points.at(-1).time];
  const style = last - first > 4 * DAY_MS ? { dateStyle: "medium" } : last - first > DAY_MS ? { weekday: "short", hour: "numeric" } : { timeStyle: "medium" };
  const chart = lines(broken.map((it) => it.time), drawn, {
    spell: (time) => new Date(time).toLocaleString(),
    spellTick: (time) => (time === last ? "now" : new Date(time).toLocaleString(undefined, style)),
    ticks: [...[0, 0.25, 0.5, 0.75].map((share) => first + share * (last - first)), last],
  });
  return [chart, broken.some((it) => !it.values) && note("A line breaks where there is no readable checkpoint.")];
}
